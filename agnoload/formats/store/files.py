"""Telling a store from other folders, and opening its files with their checks."""

import hashlib
import os
from contextlib import suppress
from typing import Any

from agnoload.files.arrays import FileArray
from agnoload.files.locations import Location, PathLike, locate
from agnoload.files.open_files import DataFile
from agnoload.files.remote.url import Url
from agnoload.formats.store.manifest import (
    FILE_NAME,
    FORMAT,
    HEADER_BYTES,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    ArrayFile,
    Manifest,
    damaged,
    npy_header,
)

_NO_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def is_store(path: PathLike | Location) -> bool:
    """Whether this folder is a store, sound or damaged, rather than some other data."""
    folder = locate(path)
    try:
        with (folder / MANIFEST).open("rb") as file:
            if FORMAT.encode() in file.read(4096):
                return True
        return any(FILE_NAME.fullmatch(child.name) for child in folder.iterdir())
    except _NO_FILE:
        return False


def read_manifest(folder: Location) -> bytes:
    try:
        with (folder / MANIFEST).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            return file.read(min(size, MAX_MANIFEST_BYTES) + 1)
    except _NO_FILE:
        if not folder.exists():
            raise FileNotFoundError(f"There is no store at {folder}: no such folder.") from None
        raise ValueError(
            f"{folder} is not a store, or not a finished one: it has no {MANIFEST}. "
            "If writing it was interrupted, run the same job again."
        ) from None


class StoreFiles:
    """The files that one manifest names, each opened when it is first needed.

    It pickles as its location, and is refused on the other side if the store was replaced.
    """

    def __init__(self, folder: Location, expected: str | None = None) -> None:
        self.folder, self.is_remote = folder, isinstance(folder, Url)
        if isinstance(folder, Url):
            with suppress(OSError):  # One listing, where it is allowed, saves a request a file.
                folder.iterdir()
        self._text = read_manifest(folder)
        self.manifest = Manifest.from_bytes(self._text, folder)
        self._opened: dict[str, FileArray] = {}
        version = hashlib.sha256(self._text)
        if isinstance(folder, Url):
            # Offsets are not fetched: they follow from the lengths.
            values = [array for shard in self.manifest.shards for array in shard.values.values()]
            for array in [*self.manifest.lengths.values(), *values]:
                version.update(str(self.open(array).file.version).encode())
        self._version = version.hexdigest()
        if expected not in (None, self._version):
            raise self._replaced()

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreFiles, (self.folder, self._version)

    def open(self, array: ArrayFile) -> FileArray:
        if (opened := self._opened.get(array.file)) is None:
            self.check_size(array)
            file = DataFile(self.folder / array.file, is_index=".lengths." in array.file)
            header = npy_header(array.numpy_dtype, array.shape)
            # The manifest says all that a header does, so none is worth a request.
            if not self.is_remote and file.read(0, HEADER_BYTES) != header:
                wanted = f"{array.dtype}{list(array.shape)}"
                raise damaged(self.folder, f"the header of {array.file} does not say {wanted}")
            opened = FileArray(file, array.numpy_dtype, array.shape, HEADER_BYTES)
            self._opened[array.file] = opened
        return opened

    def check_size(self, array: ArrayFile) -> None:
        try:
            size = (self.folder / array.file).stat().st_size
        except FileNotFoundError:
            raise self.missing(array.file) from None
        if size != array.size:
            raise damaged(self.folder, f"{array.file} has {size:,} bytes instead of {array.size:,}")

    def missing(self, name: object) -> ValueError:
        """The error for a file that is gone, which is what a new store does to the old one's."""
        if isinstance(self.folder, Url):
            self.folder.refresh()
        if read_manifest(self.folder) != self._text:
            return self._replaced()
        return damaged(self.folder, f"{name} is missing")

    def _replaced(self) -> ValueError:
        return ValueError(
            f"The store {self.folder} was replaced by another one after it was opened. "
            "Open it again and make a new plan, or write new data to a new folder."
        )
