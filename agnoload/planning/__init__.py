"""Lengths to steps. Nothing here reads a file, a clock, the environment or a global RNG."""
