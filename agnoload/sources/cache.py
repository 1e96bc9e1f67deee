"""What is worked out once from a data set and kept: lengths, record offsets, Arrow copies.

An entry is named by a hash of all that it depends on, appears whole or not at all, and never
changes. So any number of hosts can share one folder, even where file locks do not work.
"""

import functools
import hashlib
import itertools
import json
import logging
import os
import shutil
import struct
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from agnoload.files.access import Access, default_cache_folder
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.locks import locked
from agnoload.files.open_files import DataFile, checksum_of_ends
from agnoload.files.remote.errors import RemoteError
from agnoload.files.remote.url import Url
from agnoload.files.writing import write_atomically

T = TypeVar("T")
L = TypeVar("L", bound=Location)
Arrays = Mapping[str, NDArray[Any]]

logger = logging.getLogger("agnoload")

# How often a host renews its claim to write a remote entry, and when a claim lapses.
HEARTBEAT_SECONDS = 15.0
SILENT_SECONDS = 90.0
_DAMAGED = "The cache entry %s is damaged, so it is being made again."
_VERSION = 1
_MAGIC = b"AGNOARR1"
_HEADER = struct.Struct("<8sII")  # Magic, CRC32 of all that follows the header, size of the JSON.


def cache_folder(
    cache_dir: PathLike | Location | None, storage_options: Mapping[str, Any] | None = None
) -> Location:
    """`cache_dir`, else $AGNOLOAD_CACHE, else the place where this system keeps caches."""
    chosen = cache_dir or os.environ.get("AGNOLOAD_CACHE") or default_cache_folder()
    return locate(chosen, Access(storage_options=storage_options))


def local_folder(folder: Location) -> Path:
    """The cache folder itself, or for one at a URL, the local one that stands in for it."""
    return folder if isinstance(folder, Path) else folder.access.cache_folder


def digest(*parts: object) -> str:
    """A name for values that JSON can hold."""
    return hashlib.sha256(json.dumps([_VERSION, *parts]).encode()).hexdigest()[:32]


def entry(folder: L, kind: str, *depends_on: object) -> L:
    """Where something is kept. The underscore hides it from a search of a folder for data."""
    return cast(L, folder / f"_{digest(*depends_on)}.{kind}")


def fingerprint(paths: Iterable[Location]) -> str:
    """A name for these files as they are now, which costs two small reads a local file."""
    marks: list[object] = []
    for path in paths:
        if not isinstance(path, Path):
            marks.append((str(path), *path.stat()))
            continue
        status = path.stat()
        # The ends are for file systems with coarse clocks; `cp -p` cannot set the ctime.
        ends = checksum_of_ends(path, status.st_size)
        times = status.st_mtime_ns, status.st_ctime_ns
        marks.append((os.path.realpath(path), status.st_size, times, ends))
    return digest(marks)


def load_or_write(
    path: Location, load: Callable[[Path], T], write: Callable[[BinaryIO], None]
) -> T:
    """Load an entry, writing it first if it is missing, or damaged so that `load` refuses it.

    `load` gets a local file. Of a remote entry, each host keeps a copy.
    """
    if isinstance(path, Url):
        copy = entry(local_folder(path), path.suffix[1:], str(path))
        return load_or_write(copy, load, functools.partial(_fetch_or_share, path, load, write))
    with suppress(FileNotFoundError, ValueError):
        return load(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _turn_among_processes(path):
        with suppress(FileNotFoundError):
            try:
                return load(path)
            except ValueError:
                logger.warning(_DAMAGED, path)
                path.unlink()
        with write_atomically(path, replace=False) as file:
            write(file)
        return load(path)


def _fetch_or_share(
    url: Url, load: Callable[[Path], object], write: Callable[[BinaryIO], None], file: BinaryIO
) -> None:
    """Fill a file with a remote entry. If there is no intact one, write and upload it."""
    with _turn_among_hosts(url):
        if url.is_file():
            shutil.copyfileobj(url.open("rb"), file, 2**20)
            file.flush()
            with suppress(ValueError):
                load(Path(file.name))
                return
            logger.warning(_DAMAGED, url)
            file.seek(0)
            file.truncate()
        write(file)
        file.flush()
        try:
            url.upload(Path(file.name))
        except OSError as error:
            logger.warning("Other hosts will have to scan the data too. %s", error)


@contextmanager
def _turn_among_processes(path: Path) -> Iterator[None]:
    """Wait for whoever is writing this entry. This only saves work, so it may fail."""
    lock = path.with_suffix(".lock")
    with suppress(OSError):
        lock.touch()
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(lock, wait=False))
        except BlockingIOError:
            logger.warning("Waiting for another process, which is writing %s.", path)
            stack.enter_context(locked(lock, wait=True))
        yield


def _turn_among_hosts(url: Url) -> AbstractContextManager[None]:
    """Wait until the object exists, or this process is the one to make it during the block.

    A host claims the work by creating a lock object, and rewrites that while it works. If a claim
    falls silent, the next host claims the next number. Claims only save work: two hosts that both
    do it write the same bytes.
    """
    for attempt in itertools.count():
        if _exists(url):
            break
        claim = url.with_name(f"{url.name}.{attempt}.lock")
        try:
            claim.upload(uuid.uuid4().bytes, replace=False)
            return _kept_alive(claim)
        except FileExistsError:
            _wait(url, claim)
        except OSError:  # The bucket is read-only for this host, which then works for itself.
            break
    return nullcontext()


def _exists(url: Url) -> bool:
    url.refresh()
    return url.is_file()


def _wait(url: Url, claim: Url) -> None:
    """Until the object exists, or its claim is dropped or falls silent."""
    logger.warning("Waiting for another host, which is writing %s.", url)
    version, heard, pause = "", time.monotonic(), 0.1
    with suppress(FileNotFoundError):
        while not _exists(url) and time.monotonic() - heard < SILENT_SECONDS:
            if claim.stat().version != version:
                version, heard = claim.stat().version, time.monotonic()
            time.sleep(pause := min(2 * pause, 5))


@contextmanager
def _kept_alive(claim: Url) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                claim.upload(uuid.uuid4().bytes)

    thread = threading.Thread(target=beat, name="agnoload-claim", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            claim.unlink()


class CachedArrays(Arrays):
    """Named integer vectors in one checksummed, memory-mapped file. It pickles as its path."""

    def __init__(self, path: Path) -> None:
        self._file = DataFile(path)
        self._layout: dict[str, tuple[str, int, int]] = {}
        data = self._file.bytes()
        try:
            magic, checksum, size = _HEADER.unpack_from(data.data)
            if magic != _MAGIC or checksum != zlib.crc32(data[_HEADER.size :].data):
                raise ValueError("wrong checksum")
            offset = _HEADER.size + size
            for name, dtype, count in json.loads(data[_HEADER.size : offset].tobytes()):
                if dtype not in ("<i4", "<i8") or type(count) is not int or count < 0:
                    raise ValueError("not an integer vector")
                offset += -offset % 8
                self._layout[name] = dtype, count, offset
                offset += count * np.dtype(dtype).itemsize
            if offset != len(data):
                raise ValueError("wrong size")
        except (ValueError, TypeError, RecursionError, struct.error) as error:
            raise ValueError(f"The cache entry {path} is damaged ({error}). Delete it.") from None

    def __getitem__(self, name: str) -> NDArray[Any]:
        dtype, count, offset = self._layout[name]
        self._file.check_unchanged()
        return self._file.array(dtype, count, offset=offset)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout)

    def __len__(self) -> int:
        return len(self._layout)


def write_arrays(file: BinaryIO, arrays: Arrays) -> None:
    """Write int32 and int64 vectors as `CachedArrays` reads them."""
    layout = json.dumps([(name, array.dtype.str, len(array)) for name, array in arrays.items()])
    pieces = [memoryview(layout.encode())]
    for array in arrays.values():
        offset = _HEADER.size + sum(piece.nbytes for piece in pieces)
        pieces += [memoryview(bytes(-offset % 8)), np.ascontiguousarray(array).data]
    checksum = functools.reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, 0)
    file.writelines([_HEADER.pack(_MAGIC, checksum, len(layout)), *pieces])


def cached_arrays(path: Location, measure: Callable[[], Arrays]) -> Arrays:
    """The arrays kept at `path`. If no process has kept them yet, `measure` is called for them.

    Where the cache cannot be written, they are measured and returned with a warning.
    """
    measure = functools.cache(measure)
    try:
        return load_or_write(path, CachedArrays, lambda file: write_arrays(file, measure()))
    except OSError as error:
        if isinstance(error, RemoteError) and isinstance(path, Path):
            raise  # A scan of remote data has failed, after all its retries.
        arrays = measure()  # If it was the data that could not be read, this says so.
        logger.warning(
            "Cannot write to the cache in %s (%s), so the next run will scan the data again. "
            "Set AGNOLOAD_CACHE or cache_dir= to a writable folder with free space.",
            path.parent,
            error.strerror or error,
        )
        return arrays
