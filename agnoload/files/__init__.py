"""Bytes from a disk or a bucket. Nothing here knows of formats or plans."""
