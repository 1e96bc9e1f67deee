"""Copies of ArrayRecord files in the cache, as TFRecords.

The array-record library takes several microseconds for each record, which for a sentence is far
longer than all else that a batch needs. The copies only save time, so nothing depends on them.
"""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from agnoload.files.open_files import DataFile
from agnoload.formats.records import arrayrecord, tfrecord
from agnoload.sources.cache import entry, load_or_write
from agnoload.sources.workers import run_jobs

logger = logging.getLogger("agnoload")

_SUFFIX = "records"
_Job = tuple[DataFile, Path, int]  # A file, the place of its copy, and the bytes that it may take.


class _TooLargeError(Exception):
    """A copy has outgrown its share of the limit."""


def copy_paths(folder: Path, fingerprint: str, count: int) -> list[Path]:
    return [entry(folder, _SUFFIX, fingerprint, number) for number in range(count)]


def make_copies(files: Sequence[DataFile], paths: Sequence[Path], limit: int) -> None:
    """Copy all the files, unless the copies in their folder would then take over `limit` bytes."""
    folder, sizes = paths[0].parent, [file.size for file in files]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = set(folder.glob(f"_*.{_SUFFIX}")) - set(paths)
        room = limit - sum(path.stat().st_size for path in others)
        room, total = min(room, shutil.disk_usage(folder).free // 2), sum(sizes)
        if total <= room:
            jobs = [(f, path, room * f.size // total) for f, path in zip(files, paths, strict=True)]
            run_jobs(_copy, jobs, sizes=sizes, label="Copying records", unit="B")
    except (OSError, _TooLargeError) as error:
        logger.info("No copy of %s is kept in %s: %r.", files[0].path, folder, error)
        for path in paths:
            with suppress(OSError):
                path.unlink()


def _copy(job: _Job) -> None:
    file, path, limit = job

    def write(copy: BinaryIO) -> None:
        size = 0
        for record in arrayrecord.iter_records(file):
            size += copy.write(tfrecord.framed(record))
            if size > limit:
                raise _TooLargeError

    load_or_write(path, Path.stat, write)
