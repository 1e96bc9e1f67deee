"""`tf.Example` and `tf.SequenceExample`, decoded by protobuf alone, without TensorFlow."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from agnoload.core.extras import needs_extra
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


def is_example(record: bytes) -> bool:
    try:
        return bool(decode_example(record))
    except ValueError:
        return False


def iter_examples(path: PathLike | Location) -> Iterator[Example]:
    """What `open_source` would give for a TFRecord file, in order. It may be compressed."""
    decode = keep_raw
    for number, record in enumerate(iter_records(path)):
        if number == 0 and is_example(record):
            decode = decode_example
        try:
            yield decode(record)
        except ValueError as error:
            raise undecodable(f"Record {number} of {path}", error) from None


def undecodable(where: str, error: Exception) -> ValueError:
    return ValueError(
        f"{where} cannot be decoded: {error}. Leave out files that hold other kinds of record, "
        "or write this one again."
    )
