"""Publishing a store: its files go in first, and one rename of the manifest makes them count."""

import errno
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from agnoload.core.fields import Role
from agnoload.files.locations import Location
from agnoload.files.locks import locked
from agnoload.files.remote.url import Url
from agnoload.files.writing import move_into_place, sync_folder, write_atomically
from agnoload.formats.store.arrays import ShardWriter, make_manifest
from agnoload.formats.store.files import is_store
from agnoload.formats.store.manifest import FILE_NAME, MANIFEST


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


def check_folder(path: Location, *, overwrite: bool) -> None:
    if not isinstance(path, Path):
        path.refresh()
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and a store is a folder. Choose another path.")
    # The manifest is looked for last, since another writer may publish one at any moment.
    names = [child.name for child in path.iterdir()] if path.exists() else []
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


def publish(
    path: Location, writer: ShardWriter, *, overwrite: bool, roles: Mapping[str, Role] | None = None
) -> None:
    """Make the writer's shard the store at `path`. Until then, an older store stays whole."""
    shard = writer.finish()
    manifest, lengths = make_manifest(
        [shard], writer.aligned, writer.folder, lambda name: writer.files[name].open("rb"), roles
    )
    files = writer.files | lengths
    if isinstance(path, Path):
        _publish_locally(path, files, manifest.to_bytes(), overwrite=overwrite)
    else:
        _upload(path, files, manifest.to_bytes(), overwrite=overwrite)


def _publish_locally(
    path: Path, files: Mapping[str, Path], manifest: bytes, *, overwrite: bool
) -> None:
    with locked(path, wait=True):
        check_folder(path, overwrite=overwrite)
        for name, file in files.items():
            move_into_place(file, path / name)
        sync_folder(path)
        with write_atomically(path / MANIFEST) as draft:
            draft.write(manifest)
        sync_folder(path.parent)
        _remove_arrays(list(path.iterdir()), keep=files)


def _upload(path: Url, files: Mapping[str, Path], manifest: bytes, *, overwrite: bool) -> None:
    """A bucket has no locks, so of several writers the one that creates the manifest wins."""
    check_folder(path, overwrite=overwrite)
    before = list(path.iterdir())
    for name, file in files.items():
        (path / name).upload(file)
    try:
        (path / MANIFEST).upload(manifest, replace=overwrite)
    except FileExistsError:
        path.refresh()
        if (path / MANIFEST).read_bytes() != manifest:  # Else a retry met its own first try.
            check_target(path, [], holds_store=True, overwrite=False)
    _remove_arrays(before, keep=files)


def _remove_arrays(found: Iterable[Location], *, keep: Container[str]) -> None:
    """Remove the files of an older store, and those that an interrupted writer moved in."""
    for file in found:
        if FILE_NAME.fullmatch(file.name) and file.name not in keep:
            with suppress(OSError):  # Windows keeps a file that a reader has mapped.
                file.unlink()
