"""Data of any format as sources, which have `len()`, `[i]` and `lengths`.

`source` says what a source offers, and `opening` has `open_source`. A path goes through:

1. `dispatch`, which tells paths from dicts, data sets and sequences;
2. `finding`, which lists the files (`listing`, `folders`, `splits`) and tells their format
   (`sniffing`, `kinds`);
3. `file_sources`, which calls that format's reader: `store`, `arrow`, `records`, `jsonl`, or
   `megatron` and `flat`, which share `token_file`.

Other sources wrap those. `concatenation` joins them, `selection` chooses and pairs features,
`scanned` applies a transform and measures lengths, and `separators` adds `bos` and `eos`.
"""
