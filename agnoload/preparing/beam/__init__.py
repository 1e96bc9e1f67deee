"""Preparing text on Apache Beam."""
