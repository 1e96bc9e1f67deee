"""Files that can only be read in order are copied, once, into a form that can be read at random."""

import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from agnoload.files.checksums import SUFFIX, Checksums, sums_of_stream
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.remote.copies import converted_copy
from agnoload.files.remote.errors import RemoteError
from agnoload.files.remote.url import Url
from agnoload.files.writing import write_atomically
from agnoload.sources.cache import entry, fingerprint, load_or_write, local_folder

T = TypeVar("T")

logger = logging.getLogger("agnoload")

_COPIED = "Parquet, JSON arrays and compressed files"


def cached_copy(
    file: DataFile,
    folder: Location,
    suffix: str,
    depends_on: object,
    load: Callable[[DataFile], T],
    write: Callable[[BinaryIO], None],
) -> T:
    """Load the copy of `file` in the cache, writing it first if need be."""
    path = entry(local_folder(folder), suffix, fingerprint([file.same_path()]), depends_on)
    # The copy of a remote file is kept with its blocks, so that it is evicted as they are.
    url = file.path
    place = converted_copy(url, path.stem[1:]) if isinstance(url, Url) else nullcontext(path)

    def count(size: int) -> None:
        if isinstance(file.path, Url):  # The copy of a remote file counts towards cache_limit.
            file.path.access.count(str(path), size)

    def announce_and_write(kept: Path, copy: BinaryIO) -> None:
        file.check_fits(_COPIED)
        _announce(path.parent)
        kept.with_suffix(SUFFIX).unlink(missing_ok=True)
        write(copy)
        file.same_path()
        count(copy.tell())
        file.check_fits(_COPIED)

    try:
        with place as kept:
            loaded = load_or_write(
                kept, lambda at: load(_with_checksums(at, file)), partial(announce_and_write, kept)
            )
            count(kept.stat().st_size)
        return loaded
    except OSError as error:
        if isinstance(error, RemoteError) or str(error.filename) == str(file.path):
            raise  # It is the data that cannot be read.
        raise OSError(
            error.errno,
            f"Cannot keep a copy of {file.path} in {path.parent}: {error.strerror}. "
            "Set AGNOLOAD_CACHE or cache_dir= to a writable folder with free space.",
        ) from error


def _with_checksums(path: Path, original: DataFile) -> DataFile:
    """A copy that is verified as it is read. The first to open it writes its checksums."""
    copy, beside = DataFile(path), path.with_suffix(SUFFIX)
    copy.original = original
    if not original.is_remote:
        original.bytes()  # Mapping a file notes what its ends hold.
    if not beside.exists():
        with (
            suppress(OSError),
            write_atomically(beside, replace=False) as sums,
            copy.open() as file,
        ):
            sums.write(sums_of_stream(file))
    with suppress(FileNotFoundError):  # The cache may be another user's.
        copy.checksums = Checksums(DataFile(beside).as_sums, partial(_discard, path))
        copy.checksums.load(False)  # Its map outlasts a clearing of the cache.
    return copy


def _discard(path: Path, cause: str) -> ValueError:
    with suppress(OSError):
        path.unlink()
    advice = "Delete it" if path.exists() else "It has been deleted"
    return ValueError(
        f"The copy {path} in the cache is damaged: {cause}. {advice}, so that it is made again "
        "when you resume the run."
    )


@cache
def _announce(folder: Location) -> None:
    logger.warning(
        "%s are slow to read at random, so a plain copy is being made, once, in %s.",
        _COPIED,
        folder,
    )
