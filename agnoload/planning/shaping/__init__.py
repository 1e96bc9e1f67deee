"""Fitting padded shapes to a histogram of lengths. A *box* is one width for each feature."""
