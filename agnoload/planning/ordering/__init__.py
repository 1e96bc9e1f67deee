"""From a plan's fitted tables to one step. This code runs at every step."""
