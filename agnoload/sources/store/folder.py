"""Publishing a store: its files go in first, and one rename of the manifest makes them count."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agnoload.files.writing import SCRATCH_PREFIX as SCRATCH_PREFIX
from agnoload.files.writing import locked as locked
from agnoload.files.writing import move_into_place, write_atomically
from agnoload.files.writing import sync_folder as sync_folder
from agnoload.sources.store.arrays import ShardWriter, make_manifest
from agnoload.sources.store.manifest import FILE_NAME, MANIFEST
from agnoload.sources.store.reader import is_store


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


def write_durably(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def publish(path: Path, writer: ShardWriter, *, overwrite: bool) -> None:
    """Make the writer's shard the store at `path`. Until then, an older store stays whole."""
    shard = writer.finish()
    manifest, lengths = make_manifest(
        [shard], writer.aligned, writer.folder, lambda name: writer.files[name].open("rb")
    )
    files = writer.files | lengths
    with locked(path, wait=True):
        check_folder(path, overwrite=overwrite)
        for name, file in files.items():
            move_into_place(file, path / name)
        sync_folder(path)
        with write_atomically(path / MANIFEST) as draft:
            draft.write(manifest.to_bytes())
        sync_folder(path.parent)
        for name in os.listdir(path):
            if FILE_NAME.fullmatch(name) and name not in files:
                with suppress(OSError):  # Windows keeps a file that a reader has mapped.
                    os.unlink(path / name)
