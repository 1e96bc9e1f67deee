"""Flat files of token ids, as nanoGPT, llm.c and OLMo write them, read where they are."""

import io
import math
import re
import struct
from collections.abc import Sequence

import numpy as np

from agnoload.core.ragged import DType, Ints
from agnoload.core.source import LONGEST, Lengths
from agnoload.files.arrays import FileArray
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.formats.arrays import TokenFile
from agnoload.formats.format import Files, Opened, Options, order_of
from agnoload.formats.index import IndexedFiles
from agnoload.sources.cache import Arrays, digest, entry, fingerprint
from agnoload.sources.join import join
from agnoload.sources.selection import selected
from agnoload.sources.workers import map_files, progress

_SCAN_BYTES = 2**23

# llm.c's header is 256 int32: a magic number, a version, the number of tokens, and zeros.
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_HEADER_BYTES = 1024
HEAD_BYTES = 2**14
_LARGEST_VOCABULARY = 2**22


class FlatRows(TokenFile):
    """A file whose examples are equally long: the rows of an array, or else all of it as one."""

    def __init__(self, tokens: FileArray, count: int) -> None:
        super().__init__(tokens)
        self._count, self._length = count, len(tokens) // max(count, 1)
        if self._length > LONGEST:
            raise _too_long(tokens, self._length)

    def __len__(self) -> int:
        return self._count

    def find_lengths(self) -> Lengths:
        return {"tokens": np.full(self._count, self._length, np.int32)}

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        return self.tokens, ids * self._length, np.full(len(ids), self._length)


class FlatDocuments(TokenFile):
    """A file whose documents a scan has found. It has this number among `files`."""

    def __init__(self, tokens: FileArray, files: IndexedFiles, number: int) -> None:
        super().__init__(tokens)
        self._files, self._number = files, number

    def __len__(self) -> int:
        return self._files.counts[self._number]

    def find_lengths(self) -> Lengths:
        return {"tokens": self._files.of_file(self._number, "lengths")}

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        bounds = self._files.of_file(self._number, "bounds")
        starts = bounds.take(ids)
        return self.tokens, starts, bounds[1:].take(ids) - starts


def open_flat(contents: Files, options: Options) -> Opened:
    files, split_at = [DataFile(path) for path in contents], options.split_at
    is_first = options.split_side == "before"

    def tokens_of(file: DataFile) -> tuple[FileArray, int]:
        return token_array(file, file.read(0, HEAD_BYTES), contents[file.path].format, options)

    found = map_files(tokens_of, files, remote=files[0].is_remote)
    arrays = [array for array, _ in found]

    def name() -> str:
        layouts = [(array.dtype.str, array.offset) for array in arrays]
        return digest(
            fingerprint(contents), layouts, [split_at, "before"] if is_first else split_at
        )

    parts: list[TokenFile]
    if split_at is None:
        parts = [FlatRows(array, rows) for array, rows in found]
    else:
        path = entry(options.cache, "index", "documents", name())
        indexed = IndexedFiles(files, path, lambda: _scan(arrays, split_at, is_first))
        parts = [FlatDocuments(array, indexed, number) for number, array in enumerate(arrays)]
    return Opened(selected(join(parts), options.names), name, order_of(contents, parts))


def _scan(arrays: Sequence[FileArray], split_at: int, is_first: bool) -> list[Arrays]:
    """Find the documents of each file. Remote blocks are fetched side by side."""
    steps = {array: _SCAN_BYTES // array.dtype.itemsize for array in arrays}
    blocks = [(array, at) for array in arrays for at in range(0, len(array), steps[array])]
    with progress("Finding documents", sum(array.file.size for array in arrays), "B") as advance:

        def ends_in(block: tuple[FileArray, int]) -> Ints:
            array, at = block
            data = array.file.read(array.offset + at * array.dtype.itemsize, _SCAN_BYTES)
            advance(len(data))
            return (
                at + (not is_first) + np.flatnonzero(np.frombuffer(data, array.dtype) == split_at)
            )

        found = map_files(ends_in, blocks, remote=arrays[0].file.is_remote)
    if not any(map(len, found)):
        raise ValueError(
            f"split_at={split_at} is not among the ids of {arrays[0].file.path}"
            f"{' or the other files' * (len(arrays) > 1)}. Check the id and the dtype, or leave "
            "split_at= out to read each file as one document."
        )
    edges = {array: [np.zeros(1, np.int64)] for array in arrays}
    for (array, _), ends in zip(blocks, found, strict=True):
        edges[array].append(ends[ends > 0])
    return [_documents(array, np.concatenate(edges[array])) for array in arrays]


def _documents(array: FileArray, edges: Ints) -> Arrays:
    """The documents between these edges. The last one ends with its file."""
    bounds = np.append(edges[edges < len(array)], len(array))
    lengths = np.diff(bounds)
    if lengths.max(initial=0) > LONGEST:
        raise _too_long(array, int(lengths.max()))
    return {"lengths": lengths.astype(np.int32), "bounds": bounds}


def _too_long(array: FileArray, length: int) -> ValueError:
    return ValueError(
        f"{array.file.path} holds a document of {length:,} tokens, and the limit is {LONGEST:,}. "
        "Pass split_at= with the id that ends each document, and for chunk, concatenate=True."
    )


def token_array(
    file: DataFile, head: bytes, format: str, options: Options
) -> tuple[FileArray, int]:
    """Find the ids in a file that starts with `head`, and into how many rows they fall."""
    path = file.path
    if format in ("npy", "llm.c"):
        dtype, shape, offset = (_npy_header if format == "npy" else _llm_c_header)(head, path)
        if options.dtype is not None and options.dtype != dtype:
            raise ValueError(
                f"dtype='{options.dtype}' was given, but the header of {path} says {dtype}. "
                "Leave dtype= out."
            )
        if (needed := offset + math.prod(shape) * dtype.itemsize) != file.size:
            raise ValueError(
                f"{path} has {file.size:,} bytes, but its header describes {needed:,}. It is "
                "truncated or corrupt: copy it or write it again."
            )
    else:
        assert options.dtype is not None  # Without it, the file was refused when it was found.
        dtype, shape, offset = options.dtype, (file.size // options.dtype.itemsize,), 0
        _check_dtype(file, head, dtype)
    if len(shape) == 2 and options.split_at is not None:
        raise ValueError(f"{path} has rows, and each is an example. Leave split_at= out.")
    if (options.split_at or 0) > np.iinfo(dtype).max:
        raise ValueError(
            f"split_at={options.split_at} is too large for the {dtype} ids of {path}. "
            "Check the id, and the dtype."
        )
    rows = shape[0] if len(shape) == 2 else min(shape[0], 1)
    return FileArray(file, dtype, (math.prod(shape),), offset), rows


def _npy_header(head: bytes, path: Location) -> tuple[DType, tuple[int, ...], int]:
    stream, formats = io.BytesIO(head), np.lib.format
    try:
        is_first = formats.read_magic(stream) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, is_by_column, dtype = read(stream)
    except Exception as error:  # NumPy passes on whatever Python's parser raises.
        raise ValueError(
            f"{path} is a NumPy file with a corrupt header ({str(error)[:200]}). Copy it again."
        ) from None
    is_rows = len(shape) == 2 and shape[0] >= 0 and shape[1] > 0 and not is_by_column
    if dtype.kind in "iu" and (is_rows or (len(shape) == 1 and shape[0] >= 0)):
        return dtype, shape, stream.tell()
    raise ValueError(
        f"{path} is a NumPy array of {dtype}{list(shape)}, and not token ids laid out as [tokens] "
        "or [rows, tokens]. To make an example of each row, pass numpy.load(path, mmap_mode='r')."
    )


def _llm_c_header(head: bytes, path: Location) -> tuple[DType, tuple[int, ...], int]:
    magic, version, count = struct.unpack("<III", head[:12].ljust(12, b"\0"))
    if (magic, version) not in _LLM_C_DTYPES:
        raise ValueError(
            f"{path} is an llm.c file of version {version}, which is not one that llm.c writes "
            "for training tokens. Copy it or write it again."
        )
    return np.dtype(_LLM_C_DTYPES[magic, version]), (count,), _LLM_C_HEADER_BYTES


def _check_dtype(file: DataFile, head: bytes, dtype: DType) -> None:
    """A file without a header cannot confirm its dtype, but a wrong one often shows."""
    if file.size % dtype.itemsize:
        raise ValueError(
            f"{file.path} has {file.size:,} bytes, which is no whole number of {dtype} ids. "
            "Check dtype=. If that is right, the file is truncated: copy it again."
        )
    if dtype.itemsize == 1 or len(head) < 64:
        return
    if not re.search("[\0-\x08\ufffd]", head.decode(errors="replace")[:-1]):
        raise ValueError(
            f"{file.path} is plain text, and not {dtype} ids. Tokenise it with `agnoload "
            "prepare`, or leave it out."
        )
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if np.mean((ids >= _LARGEST_VOCABULARY) | (ids < 0)) > 0.5:
        sign = "most ids are negative or larger than any vocabulary"
    elif ids[1::2].max() < 4 <= np.median(ids[::2]):
        sign = "every second id is about 0, as the halves of wider ids would be"
    else:
        return
    raise ValueError(
        f"dtype='{dtype}' looks wrong for {file.path}: {sign}. Pass the dtype that it was written "
        "in. If this one is right, give the file a header, by "
        "numpy.save(new, numpy.fromfile(old, dtype))."
    )
