"""Damage a file in many ways and read it, under a memory cap. Run by test_fuzz.py."""

import json
import logging
import os
import random
import resource
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import psutil

from agnoload import Plan, bucket, open_source
from agnoload.files.open_files import DataFile
from agnoload.formats.records import tfrecord
from agnoload.formats.records.tf_example import iter_examples
from agnoload.sources.cache import CachedArrays, cache_folder

PLAN = bucket(range(40), max_tokens=200, max_shapes=3).rebudget(at_step=2, max_tokens=100)
END = 7
OPTIONS = {"flat": {"dtype": "uint16", "split_at": END}, "headed": {"split_at": END}}
RESEALED = ("cache", "tfrecord")
EXTREMES = [0, 1, 2**27, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]


def damaged(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 5])):
        at = dice.randrange(min(len(data), dice.choice([48, 400, len(data)])) + 1)
        match dice.randrange(6):
            case 0:
                del data[at:]
            case 1:
                data[at:at] = dice.randbytes(dice.randrange(1, 13))
            case 2:
                data[at : at + 8] = struct.pack("<Q", dice.choice(EXTREMES))
            case 3:
                data[at : at + 4] = struct.pack("<I", dice.choice(EXTREMES) % 2**32)
            case _:
                data[at : at + 1] = dice.choice([dice.randbytes(1), b"9", b"-", b"["])
    return data


def resealed(data, kind):
    """With checksums that fit the damage, so that the code behind them is reached too."""
    if kind == "cache" and len(data) >= 16:
        struct.pack_into("<I", data, 8, zlib.crc32(data[16:]))
    at = 0
    while kind == "tfrecord" and at + 12 <= len(data):
        struct.pack_into("<I", data, at + 8, tfrecord.masked_crc(bytes(data[at : at + 8])))
        end = at + 12 + struct.unpack_from("<Q", data, at)[0]
        if end + 4 <= len(data):
            struct.pack_into("<I", data, end, tfrecord.masked_crc(bytes(data[at + 12 : end])))
        at = end + 4
    return data


def read(path, kind):
    if kind == "cache":
        return [array.sum() for array in CachedArrays(path).values()]
    if kind == "plan":
        return list(Plan.load(path))
    if kind == "state":
        try:
            return list(PLAN.resume(json.loads(path.read_bytes()))[0])
        except ValueError as error:  # A state comes as a value, so no error can name its file.
            raise ValueError(f"{path}: {error}") from error
    if kind == "stream":
        return list(iter_examples(path))
    if kind == "arrow ranges":  # The reader for buckets, which takes a local file too.
        from agnoload.formats.arrow.remote import NeedsWholeFileError, RemoteArrowFile

        try:
            return list(RemoteArrowFile(DataFile(path), None, cache_folder(None)))
        except NeedsWholeFileError as cause:
            raise ValueError(f"{path}: {cause}") from None
    source = open_source(path, **OPTIONS.get(kind, {}))
    examples = list(source)
    for name, lengths in source.lengths.items():
        assert lengths.tolist() == [len(example[name]) for example in examples]
    return examples


def plain(examples):
    return [{name: np.asarray(value).tolist() for name, value in e.items()} for e in examples]


def check(examples, path, kind, sound):
    """What was accepted is what the bytes say, going by a reader that shares no code with ours.

    Where the damage was not resealed, checksums allow nothing but the `sound` examples.
    """
    data = path.read_bytes()
    if kind in ("indexed", "legacy", "flat", "headed"):
        ids = [example["tokens"] for example in examples] or [np.zeros(0, np.uint8)]
        stored = np.concatenate(ids) + ids[0].dtype.type(kind == "legacy")
        if kind == "headed" and data.startswith(b"\x93NUMPY"):
            assert stored.tolist() == np.load(path).ravel().tolist()
        elif kind in ("headed", "flat"):
            assert stored.tobytes() == data[1024 * (kind == "headed") :]
        else:
            assert stored.tobytes() == path.with_suffix(".bin").read_bytes()
        if kind in OPTIONS:
            assert all(END not in some[:-1] for some in ids) and all(i[-1] == END for i in ids[:-1])
    elif kind == "json":
        text = data.decode(json.detect_encoding(data))
        lines = [text] if text.startswith("[") else text.split("\n")
        records = [json.loads(line, strict=False) for line in lines if line.strip()]
        assert plain(examples) == plain(records[0] if text.startswith("[") else records)
    elif kind == "arrow ranges":
        from pyarrow import ipc

        assert plain(examples) == ipc.open_stream(data).read_all().to_pylist()
    elif kind == "parquet":
        from pyarrow import parquet

        assert plain(examples) == parquet.ParquetFile(path).read(use_threads=False).to_pylist()
    elif sound is not None and kind in ("tfrecord", "stream", "array_record", "compressed"):
        assert plain(examples) == plain(sound[: len(examples)])
    elif sound is not None and kind == "cache":
        assert examples == sound


def main(kind, path, rounds):
    original, dice, refused = path.read_bytes(), random.Random(0), 0
    logging.disable()
    os.fsync = lambda descriptor: None
    sound = read(path, kind)
    check(sound, path, kind, sound)
    cap = psutil.Process().memory_info().vms + tfrecord.MAX_RECORD_BYTES + 2**27
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for number in range(rounds):
        data = damaged(original, dice)
        path.unlink()
        path.write_bytes(resealed(data, kind) if number % 2 else data)
        try:
            examples = read(path, kind)
        except ValueError as error:
            if type(error) is not ValueError or str(path.parent) not in str(error):
                raise
            refused += 1
        else:
            check(examples, path, kind, None if number % 2 and kind in RESEALED else sound)
    print(refused)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
