"""Where the ids of a flat file are, and of which dtype: from its header, or from the user."""

import io
import math
import re
import struct
from typing import Any

import numpy as np

from agnoload.files.arrays import FileArray
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.formats.format import FlatOptions

# llm.c's header is 256 int32: a magic number, a version, the number of tokens, and zeros.
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_HEADER_BYTES = 1024
_HEAD_BYTES = 2**14
_LARGEST_VOCABULARY = 2**22


def token_array(file: DataFile, format: str, options: FlatOptions) -> tuple[FileArray, int]:
    """Find the ids in a file, and into how many rows they fall."""
    head, path = file.read(0, _HEAD_BYTES), file.path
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


def _npy_header(head: bytes, path: Location) -> tuple[np.dtype[Any], tuple[int, ...], int]:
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


def _llm_c_header(head: bytes, path: Location) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    magic, version, count = struct.unpack("<III", head[:12].ljust(12, b"\0"))
    if (magic, version) not in _LLM_C_DTYPES:
        raise ValueError(
            f"{path} is an llm.c file of version {version}, which is not one that llm.c writes "
            "for training tokens. Copy it or write it again."
        )
    return np.dtype(_LLM_C_DTYPES[magic, version]), (count,), _LLM_C_HEADER_BYTES


def _check_dtype(file: DataFile, head: bytes, dtype: np.dtype[Any]) -> None:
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
