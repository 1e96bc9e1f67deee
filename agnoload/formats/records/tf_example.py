"""`tf.Example` and `tf.SequenceExample`, decoded without TensorFlow.

Protobuf decodes any one record. NumPy decodes the numbers of many together, which is 5 to 8 times
as fast. On the wire, a field is one byte for its tag, a varint for its size, and then its content.
An example is these fields within one another:

    features { entry { name, feature { int64_list or float_list { packed values } } } ... }

That is how every usual writer lays it out. Protobuf allows other layouts, such as values that are
not packed. For those, and for damage, `decode_columns` returns None and leaves it to protobuf.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agnoload.core.extras import needs_extra
from agnoload.core.ragged import Array, Column, DType, Ints, Ragged, offsets_of, windows
from agnoload.core.source import Example
from agnoload.files.locations import Location, PathLike
from agnoload.formats.records.tfrecord import iter_records

# An Example is a SequenceExample with no lists, so one schema reads both. On the wire a map is a
# repeated pair, and a oneof is its members.
_SCHEMA = {
    "Bytes": [("value", "REPEATED", "BYTES")],
    "Floats": [("value", "REPEATED", "FLOAT")],
    "Ints": [("value", "REPEATED", "INT64")],
    "Feature": [
        ("bytes", "OPTIONAL", "Bytes"),
        ("floats", "OPTIONAL", "Floats"),
        ("ints", "OPTIONAL", "Ints"),
    ],
    "Steps": [("step", "REPEATED", "Feature")],
    "NamedFeature": [("name", "OPTIONAL", "STRING"), ("feature", "OPTIONAL", "Feature")],
    "NamedSteps": [("name", "OPTIONAL", "STRING"), ("steps", "OPTIONAL", "Steps")],
    "Features": [("entry", "REPEATED", "NamedFeature")],
    "Lists": [("entry", "REPEATED", "NamedSteps")],
    "Example": [("features", "OPTIONAL", "Features"), ("lists", "OPTIONAL", "Lists")],
}

Bytes = NDArray[np.uint8]

_FIELD_1, _FIELD_2, _FLOAT_LIST, _INT64_LIST = 0x0A, 0x12, 0x12, 0x1A
_SIZE_BYTES, _INT64_BYTES = 5, 10  # The most bytes in a varint of each kind.
_MOST_FEATURES = 256  # Each takes a round of NumPy calls, so protobuf is quicker with more.


@cache
def _protobuf() -> tuple[Any, type[Exception]]:
    with needs_extra("records"):
        from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for number, (field, label, kind) in enumerate(fields, 1):
            typed: Any = {"type": f"TYPE_{kind}"}
            if kind in _SCHEMA:
                typed = {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
            described.field.add(name=field, number=number, label=f"LABEL_{label}", **typed)
    pool = descriptor_pool.DescriptorPool()  # A private one cannot clash with TensorFlow's.
    pool.Add(file)
    example = message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
    return example, message.DecodeError


def _value(feature: Any) -> Any:
    if feature.HasField("bytes"):
        strings = feature.bytes.value
        return strings[0] if len(strings) == 1 else strings[:]
    # Slicing makes a list in one call, which is much quicker than iterating.
    if feature.HasField("floats"):
        return np.array(feature.floats.value[:], np.float32)
    return np.array(feature.ints.value[:], np.int64)


def _stacked(steps: list[Any]) -> Any:
    if not steps:
        return np.zeros(0, np.int64)
    if all(isinstance(step, np.ndarray) and len(step) == len(steps[0]) for step in steps):
        return np.concatenate(steps) if len(steps[0]) == 1 else np.stack(steps)
    return steps


def decode_example(record: bytes) -> Example:
    """Numbers as arrays, one string as bytes, and several strings as a list. Names are sorted."""
    message, decode_error = _protobuf()
    try:
        parsed = message.FromString(record)
    except decode_error:
        raise ValueError("it is not a tf.Example") from None
    example = {entry.name: _value(entry.feature) for entry in parsed.features.entry}
    for entry in parsed.lists.entry:
        example[entry.name] = _stacked([_value(step) for step in entry.steps.step])
    return {name: example[name] for name in sorted(example)}


def keep_raw(record: bytes) -> Example:
    return {"record": record}


def decoder_for(first: bytes) -> Callable[[bytes], Example]:
    """The first record says whether all are tf.Examples or plain bytes."""
    try:
        return decode_example if decode_example(first) else keep_raw
    except ValueError:
        return keep_raw


def iter_examples(path: PathLike | Location) -> Iterator[Example]:
    """What `open_source` would give for a TFRecord file, in order. It may be compressed."""
    for number, record in enumerate(iter_records(path)):
        if number == 0:
            decode = decoder_for(record)
        try:
            yield decode(record)
        except ValueError as error:
            raise undecodable(f"Record {number} of {path}", error) from None


def undecodable(where: str, error: Exception) -> ValueError:
    return ValueError(
        f"{where} cannot be decoded: {error}. Leave out files that hold other kinds of record, "
        "or write this one again."
    )


class Wanted(NamedTuple):
    """A feature to decode. Floats are float32 on the wire, and all else is int64."""

    dtype: DType
    length: int | None = None  # The number of values, if it is fixed.
    is_sequence: bool = True


class _UnusualError(Exception):
    """The records are not laid out in the usual way."""


def decode_columns(records: Ragged, wanted: Mapping[str, Wanted]) -> dict[str, Column] | None:
    r"""Some numeric features of serialised examples, which are the runs of bytes in `records`.

    >>> data = np.frombuffer(b"\n\x0e\n\x0c\n\x01x\x12\x07\x1a\x05\n\x03\x07\xac\x02", np.uint8)
    >>> decode_columns(Ragged.of([data]), {"x": Wanted(np.dtype("int64"))})["x"].flatten()
    array([  7, 300], dtype=int32)
    """
    data, count = records.values, len(records.starts)
    if not len(data):
        return None
    try:
        entries, ends = _entries(data, records.starts, records.starts + records.lengths)
        names, name_ends = _content(data, entries, _FIELD_1)
        features, feature_ends = _content(data, name_ends, _FIELD_2)
        _require(feature_ends == ends)
        columns = {}
        for name, kind in wanted.items():
            at = _entries_named(name.encode(), data, names, name_ends, count)
            columns[name] = _column(data, features[at], ends[at], kind)
    except _UnusualError:
        return None
    return columns


def _require(holds: NDArray[np.bool_] | bool) -> None:
    if np.count_nonzero(holds) != np.size(holds):
        raise _UnusualError


def _content(data: Bytes, fields: Ints, tag: int) -> tuple[Ints, Ints]:
    """Where the content of each of these fields begins and ends. The caller checks the ends."""
    _require(data.take(fields, mode="clip") == tag)
    sizes, begins = data.take(fields + 1, mode="clip").astype(np.int64), fields + 2
    longer = np.flatnonzero(sizes > 127)
    for shift in range(7, 7 * _SIZE_BYTES, 7):
        if not len(longer):
            break
        byte = data.take(begins[longer], mode="clip").astype(np.int64)
        sizes[longer] += (byte - 1) << shift  # The 1 is the bit that announced this byte.
        begins[longer] += 1
        longer = longer[byte > 127]
    _require(not len(longer))
    return begins, begins + sizes


def _entries(data: Bytes, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """The bounds of the first entry of every record, then of the second, and so on."""
    at, ends = _content(data, starts, _FIELD_1)
    _require(ends == stops)
    bounds: list[tuple[Ints, Ints]] = []
    while np.count_nonzero(at != stops) or not bounds:
        _require((at < stops) & (len(bounds) < _MOST_FEATURES))
        begins, at = _content(data, at, _FIELD_1)
        bounds.append((begins, at))
    return np.concatenate([each[0] for each in bounds]), np.concatenate([e[1] for e in bounds])


def _entries_named(name: bytes, data: Bytes, begins: Ints, ends: Ints, count: int) -> Ints:
    """For each of `count` records, which entry has this name. Writers give them in any order."""
    _require(0 < len(name) <= len(data))
    found = np.flatnonzero(ends - begins == len(name))
    texts = windows(data, len(name))[begins[found]]
    found = found[texts == name]
    by_record = np.full(count, -1)
    by_record[found % count] = found
    _require((by_record >= 0) & (len(found) == count))
    return by_record


def _column(data: Bytes, features: Ints, stops: Ints, kind: Wanted) -> Column:
    is_float = kind.dtype.kind == "f"
    begins, ends = _content(data, features, _FLOAT_LIST if is_float else _INT64_LIST)
    _require(ends == stops)
    filled = np.flatnonzero(begins < stops)  # An empty list has no field for its values.
    begins[filled], ends[filled] = _content(data, begins[filled], _FIELD_1)
    _require(ends == stops)
    packed, edges = Ragged(data, begins, ends - begins).flatten(), offsets_of(ends - begins)
    if is_float:
        _require(edges % 4 == 0)
        values, offsets = packed.view("<f4"), edges // 4
    else:
        _require(data[ends[ends > begins] - 1] < 128)
        values, lasts = _varints(packed)
        offsets = lasts.searchsorted(edges)
    # Tokens stay int32, since a batch would only narrow them again.
    if not (kind.is_sequence and kind.dtype == np.int64):
        values = values.astype(kind.dtype, copy=False)
    lengths = offsets[1:] - offsets[:-1]
    _require(kind.length is None or lengths == kind.length)
    return Ragged(values, offsets[:-1], lengths) if kind.is_sequence else values


def _varints(packed: Bytes) -> tuple[Array, Ints]:
    """Decode varints that stand end to end, and give the place of each one's last byte.

    Each byte holds 7 bits, the lowest first, and its top bit says that another byte follows.

    >>> _varints(np.array([7, 0xAC, 0x02], np.uint8))
    (array([  7, 300], dtype=int32), array([0, 2]))
    """
    lasts = np.flatnonzero(packed < 128)
    # Each word ends with a varint's last byte, and so holds all of one of up to four bytes.
    padded = np.concatenate([np.zeros(3, np.uint8), packed])
    words = np.ndarray(len(packed), "<i4", padded, 0, (1,)).copy().take(lasts)
    sizes = np.ediff1d(lasts.astype(np.int32), to_begin=lasts[:1].astype(np.int32) + 1)
    words = words & 0x007F007F | words >> 1 & 0x3F803F80
    values = (words & 0x3FFF | words >> 2 & 0x0FFFC000) >> 28 - 7 * np.minimum(sizes, 4)
    longer = np.flatnonzero(sizes > 4)  # Negative numbers, such as -100, take ten bytes.
    if len(longer):
        values = values.astype(np.int64)
        for back in range(4, _INT64_BYTES):
            values[longer] = values[longer] << 7 | packed[lasts[longer] - back] & 127
            longer = longer[sizes[longer] > back + 1]
        _require(not len(longer))
    return values, lasts
