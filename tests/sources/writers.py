"""Files for the tests to read, from each format's real writer where one installs."""

import json
import struct

import numpy as np

from agnoload.core.source import Span

DTYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def sequences(count, seed=0, dtype=np.int64, longest=20):
    """Random token sequences, some of them empty."""
    random = np.random.default_rng(seed)
    return [random.integers(1, 100, n).astype(dtype) for n in random.integers(0, longest, count)]


def pairs(count, seed=0):
    sides = zip(sequences(count, seed), sequences(count, seed + 1000), strict=True)
    return [{"inputs": inputs, "targets": targets} for inputs, targets in sides]


def serialise(example):
    import tensorflow as tf

    def feature(value):
        if isinstance(value, bytes):
            return {"bytes_list": {"value": [value]}}
        kind = "float_list" if value.dtype.kind == "f" else "int64_list"
        return {kind: {"value": value.tolist()}}

    if isinstance(example, bytes):
        return example
    features = {name: tf.train.Feature(**feature(value)) for name, value in example.items()}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write_tfrecord(path, examples, compression=""):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for example in examples:
            writer.write(serialise(example))
    return path


def write_array_record(path, examples, options="group_size:1"):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), options)
    for example in examples:
        writer.write(serialise(example))
    writer.close()
    return path


def write_indexed(prefix, tokens, flavour="megatron", code=None):
    """Neither project installs beside the other frameworks, so this follows their writers."""
    dtype = tokens[0].dtype
    sizes = np.array([len(sequence) for sequence in tokens], "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * dtype.itemsize
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code or DTYPE_CODES[dtype.name], len(sizes))
    tables = sizes.tobytes() + offsets.tobytes()
    if flavour == "fairseq":
        index += tables
    else:
        documents = np.arange(len(sizes) + 1, dtype="<i8")
        index += struct.pack("<Q", len(documents)) + tables + documents.tobytes()
        index += bytes(len(sizes) if flavour == "multimodal" else 0)
    prefix.with_name(f"{prefix.name}.idx").write_bytes(index)
    prefix.with_name(f"{prefix.name}.bin").write_bytes(np.concatenate(tokens).tobytes())
    return prefix


def table_of(examples):
    import pyarrow as pa

    return pa.table({name: [example[name] for example in examples] for name in examples[0]})


def write_parquet(path, examples, **options):
    from pyarrow import parquet

    table = table_of(examples) if isinstance(examples, list) else examples
    parquet.write_table(table, path, **{"row_group_size": 7, **options})
    return path


def write_arrow(path, examples, stream=False, compression=None):
    from pyarrow import ipc

    table = table_of(examples) if isinstance(examples, list) else examples
    options = ipc.IpcWriteOptions(compression=compression)
    with (ipc.new_stream if stream else ipc.new_file)(
        str(path), table.schema, options=options
    ) as w:
        w.write_table(table, max_chunksize=7)
    return path


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0xFF
    path.write_bytes(data)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def plain(examples):
    """Examples as Python lists, which `==` compares."""
    return [
        {name: value.tolist() if hasattr(value, "tolist") else value for name, value in e.items()}
        for e in examples
    ]


def unpacked(column):
    return [
        each.tolist() for each in (column if isinstance(column, np.ndarray) else column.split())
    ]


def read_columns(source, ids, names):
    return source.read(ids, dict.fromkeys(names))


def prefetch(source, ids):
    source.prefetch(ids, dict.fromkeys(source.fields))


def check_holds(source, examples):
    """Every way to read the source gives these examples, and the lengths are theirs."""
    expected = plain(examples)
    assert len(source) == len(expected)
    assert plain(source) == expected
    ids = np.random.default_rng(0).integers(0, len(expected), 2 * len(expected))
    assert plain(source[i] for i in ids) == [expected[i] for i in ids]
    prefetch(source, ids)
    names = [name for name, value in examples[0].items() if getattr(value, "ndim", 0)]
    lengths = {name: [len(example[name]) for example in examples] for name in names}
    assert {name: found.tolist() for name, found in source.lengths.items()} == lengths
    assert plain(source.__getitems__(ids.tolist())) == [expected[i] for i in ids]
    for name, column in read_columns(source, ids, names).items():
        assert unpacked(column) == [expected[i][name] for i in ids]
    check_ranges(source, expected, ids, names)


def check_ranges(source, expected, ids, names):
    """Random ranges of the examples, different ones for each feature, hold the right tokens."""
    random, starts, lengths = np.random.default_rng(1), {}, {}
    for name in names:
        whole = np.array([len(expected[i][name]) for i in ids])
        starts[name] = random.integers(0, whole + 1)
        lengths[name] = random.integers(0, whole - starts[name] + 3)
    asked = {name: Span(starts[name], lengths[name]) for name in names}
    for name, column in source.fetch(ids, asked).items():
        assert column.whole.tolist() == [len(expected[i][name]) for i in ids]
        spans = zip(ids, starts[name], lengths[name], strict=True)
        assert unpacked(column) == [expected[i][name][at : at + n] for i, at, n in spans]


def write_legacy_indexed(prefix, tokens, flavour="fairseq"):
    """A TNTIDX pair. fairseq stores each id plus 1, and Megatron adds its documents."""
    dtype, count = tokens[0].dtype, len(tokens)
    sizes = np.array([len(sequence) for sequence in tokens], "<i8")
    starts = np.concatenate([[0], np.cumsum(sizes)]).astype("<i8")
    steps = np.arange(count + 1, dtype="<i8").tobytes()
    fields = [1, DTYPE_CODES[dtype.name], dtype.itemsize, count, count]
    tables = steps + starts.tobytes() + sizes.tobytes()
    if flavour == "megatron":
        fields, tables = [*fields, count + 1], tables + steps
    index = b"TNTIDX\0\0" + np.array(fields, "<u8").tobytes() + tables
    ids = np.concatenate(tokens) + dtype.type(flavour == "fairseq")
    prefix.with_name(f"{prefix.name}.idx").write_bytes(index)
    prefix.with_name(f"{prefix.name}.bin").write_bytes(ids.tobytes())
    return prefix


def write_flat(path, ids, flavour="nanoGPT"):
    """An array of ids with no header, with NumPy's, or with llm.c's."""
    with open(path, "wb") as file:
        if flavour == "npy":
            np.save(file, ids)
            return path
        if flavour == "llm.c":
            header = np.zeros(256, "<i4")
            header[:3] = *((20240520, 1) if ids.itemsize == 2 else (20240801, 7)), len(ids)
            file.write(header.tobytes())
        file.write(ids.tobytes())
    return path


def write_json_lines(path, examples):
    path.write_text("".join(json.dumps(example) + "\n" for example in plain(examples)))
    return path


def same_batches(found, expected):
    assert len(found) == len(expected) > 0
    for batch, other in zip(found, expected, strict=True):
        assert batch.keys() == other.keys()
        for key, value in batch.items():
            np.testing.assert_array_equal(value, other[key], key, strict=True)
