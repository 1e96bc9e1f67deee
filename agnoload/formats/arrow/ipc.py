"""Opening Arrow files and streams, and the errors for damage in them and in Parquet."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from agnoload.files.open_files import DataFile

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def corrupt_file(path: object, reason: object) -> ValueError:
    return ValueError(f"{path} is truncated or corrupt: {reason}. Copy it or write it again.")


def unfinished_stream(path: object) -> ValueError:
    return ValueError(
        f"{path} is an Arrow stream with no end marker. Either it is truncated, so copy it again, "
        "or its writer was never closed. To read the rows that are there, pass "
        "pyarrow.ipc.open_stream(path).read_all() to open_source."
    )


@contextmanager
def naming_damage(path: object, place: str = "") -> Iterator[None]:
    """Turn what pyarrow raises about a file's content into an error that names the file."""
    try:
        yield
    except MemoryError:
        raise ValueError(
            f"{path} takes more memory to decode than there is. Either it is corrupt, so copy it "
            "again, or its row groups or batches are too large, so write it with smaller ones."
        ) from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # The system's fault, not the file's.
            raise
        raise corrupt_file(path, f"{str(error).strip().rstrip('.')} {place}".strip()) from None


def open_batches(file: DataFile) -> tuple[Any, Iterator[Any]]:
    """The schema and the record batches of an Arrow file or stream, as views of its map."""
    data = file.bytes()
    if data[:6].tobytes() == b"ARROW1":
        reader = pa.ipc.open_file(pa.py_buffer(data))
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    if not _is_finished(pa.py_buffer(data)):  # Arrow would read what there is, and say nothing.
        raise unfinished_stream(file.path)
    reader = pa.ipc.open_stream(pa.py_buffer(data))
    return reader.schema, iter(reader)


def _is_finished(stream: Any) -> bool:
    if stream[:4].to_pybytes() == _END_OF_STREAM[:4]:
        return bool(stream[-8:].to_pybytes() == _END_OF_STREAM)
    # Before Arrow 0.15 the end marker was four zeros, in which the data of a batch may end too.
    reader = pa.BufferReader(stream)
    while (size := stream[reader.tell() :][:4].to_pybytes()) not in (b"", bytes(4)):
        pa.ipc.read_message(reader)
    return bool(size)


def map_table(file: DataFile) -> Any:
    with naming_damage(file.path):
        schema, batches = open_batches(file)
        table = pa.Table.from_batches(batches, schema)
        table.validate()
    return table
