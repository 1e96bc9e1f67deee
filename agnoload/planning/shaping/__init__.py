"""Fits a few padded shapes to a histogram of lengths, for `bucket`.

Saved states depend on the same input giving the same shapes: no result here may ever change.

The words of this package:

- A *size* is an example's length in every feature, and a *kind* is a row of the histogram.
- A *width* is the length to which one feature is padded.
- A *box* is one width for each feature. It holds every size that is no longer in any of them.
- A *group* is the examples that are padded to one box, and so share steps.
- A *slot* is one position in a padded row, whether a token or padding fills it.
"""
