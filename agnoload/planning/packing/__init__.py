"""Decides which lengths share a packed row, once for a whole data set.

The packers see a histogram and never single examples, so their work does not grow with the data.
They use whole numbers only, and the same input gives the same rows on any machine. Saved states
depend on that: no result here may ever change.

The words of this package:

- A *size* is an example's length in every feature.
- A *pool* is a set of examples that can stand in for each other. At first each size is a pool.
- A *segment* is the place of one example in a row.
- A *pattern* names a pool for each segment of a row. Many rows may follow one pattern.
- A *cohort* is a fixed number of examples of about the same size, which is packed as one example.
- *Room* is what is still free in a row, in each feature.
- *Bulk* is one number for a size or a room: its shares of the row length, added over features.
"""
