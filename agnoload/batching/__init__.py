"""Fills the steps of a plan with the data of a source. Start reading at `batches.py`."""
