"""Sources that are made of Python objects, or of other sources. They know no file format.

`examples` reads any sequence and applies a transform, `join` puts sources end to end, `selection`
chooses, renames and pairs features, and `separators` adds `bos` and `eos`.
"""
