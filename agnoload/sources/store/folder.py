"""Publishing a store: its files go in first, and one rename of the manifest makes them count."""

import errno
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agnoload.sources.store.arrays import ShardWriter, join_shards
from agnoload.sources.store.manifest import FILE_NAME, MANIFEST
from agnoload.sources.store.reader import is_store

SCRATCH_PREFIX = ".unfinished-"


def check_target(path: object, names: list[str], *, holds_store: bool, overwrite: bool) -> None:
    """Refuse to write into a folder with these entries if that could lose anything."""
    if holds_store:
        if not overwrite:
            raise FileExistsError(
                f"{path} already holds a store. Choose another folder, or pass overwrite=True "
                "(--overwrite on the command line) to replace it."
            )
        return
    foreign = [n for n in names if not (n.startswith((".", "lost+found")) or FILE_NAME.match(n))]
    if foreign:
        raise FileExistsError(
            f"{path} is not a store and holds other files, such as {min(foreign)!r}. "
            "Choose a new or empty folder."
        )


def check_folder(path: Path, *, overwrite: bool) -> None:
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and a store is a folder. Choose another path.")
    # The manifest is looked for last, since another writer may publish one at any moment.
    names = os.listdir(path) if path.exists() else []
    check_target(path, names, holds_store=is_store(path), overwrite=overwrite)


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Lock a folder until the block or the process ends.

    Yields False where the file system has no locks. Unless it is to `wait`, raises
    BlockingIOError if another process has the lock.
    """
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except BlockingIOError:
            raise
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)


@contextmanager
def explain_full_disk(path: object, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            error.errno,
            f"There is no room to write the store {path} ({os.strerror(error.errno)}). Nothing "
            f"that was stored there is lost. Free some space or choose another disk, {advice}.",
        ) from error


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """A hidden folder inside `path`, so on the same disk, that is gone after the block."""
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    # Locks may not reach across hosts, so only this host's leftovers can be known to be dead.
    prefix = f"{SCRATCH_PREFIX}{socket.gethostname()[:100]}@"
    for name in os.listdir(path):
        if name.startswith(prefix):
            with suppress(OSError), locked(path / name, wait=False) as held:
                if held and os.listdir(path / name):  # An empty one is about to be locked.
                    shutil.rmtree(path / name)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=path))
    try:
        with locked(folder, wait=True):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                path.rmdir()


def write_durably(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    with suppress(OSError):  # Some file systems cannot, and then there is nothing more to do.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(path: Path, writer: ShardWriter, *, overwrite: bool) -> None:
    """Make the writer's shard the store at `path`. Until then, an older store stays whole."""
    shard = writer.finish()
    manifest, lengths = join_shards(
        [shard], writer.aligned, writer.folder, lambda name: writer.files[name].open("rb")
    )
    write_durably(writer.folder / MANIFEST, manifest.to_bytes())
    files = writer.files | lengths
    with locked(path, wait=True):
        check_folder(path, overwrite=overwrite)
        for name, file in files.items():
            os.replace(file, path / name)
        sync_folder(path)
        os.replace(writer.folder / MANIFEST, path / MANIFEST)
        sync_folder(path)
        sync_folder(path.parent)
        for name in os.listdir(path):
            if FILE_NAME.fullmatch(name) and name not in files:
                with suppress(OSError):  # Windows keeps a file that a reader has mapped.
                    os.unlink(path / name)
