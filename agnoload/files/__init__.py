"""Bytes from a disk or cloud storage. Nothing here knows of formats or plans."""
