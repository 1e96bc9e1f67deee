"""The files that hold text, and the readers of their formats."""
