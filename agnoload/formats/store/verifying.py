"""Checking every byte of a store against the hashes in its files' names."""

import hashlib
import json
from collections.abc import Callable, Iterator

from agnoload.files.locations import Location
from agnoload.formats.store.arrays import BLOCK_BYTES
from agnoload.formats.store.files import read_manifest
from agnoload.formats.store.manifest import (
    FILE_NAME,
    HEADER_BYTES,
    MANIFEST,
    ArrayFile,
    Manifest,
    npy_header,
)


class StoreCheck:
    """The files of a store that are to be read. If its manifest is damaged, all that are there."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._manifest_problem = folder, ""
        self._arrays: dict[str, ArrayFile | None] = {}
        text = read_manifest(folder)
        try:
            manifest = Manifest.from_bytes(text, folder)
        except ValueError as error:
            self._manifest_problem = f"cannot be used. {error}"
            files = [file for file in folder.iterdir() if FILE_NAME.fullmatch(file.name)]
            self._arrays = dict.fromkeys(sorted(file.name for file in files))
            self.has_checksum, self.size = False, sum(file.stat().st_size for file in files)
            return
        entry, expected = json.loads(text), json.loads(manifest.to_bytes())
        self.has_checksum = "checksum" in entry
        if not self.has_checksum and expected["checksum"] in entry.values():
            self._manifest_problem = "has its checksum under a damaged key."
        self._arrays = {array.file: array for array in manifest.arrays}
        self.size = sum(array.size for array in set(manifest.arrays))

    @property
    def num_files(self) -> int:
        return len(self._arrays) + 1

    def problems(self, advance: Callable[[int], object]) -> Iterator[str]:
        """A sentence for each damaged file. `advance` is told of the bytes as they are read."""
        if self._manifest_problem:
            yield f"{self._folder / MANIFEST} {self._manifest_problem}"
        for name, array in self._arrays.items():
            if problem := _problem_of(self._folder / name, array, advance):
                yield f"{self._folder / name} {problem}."


def _problem_of(path: Location, array: ArrayFile | None, advance: Callable[[int], object]) -> str:
    digest, size, header = hashlib.sha256(), 0, b""
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                header = header or block[:HEADER_BYTES]
                digest.update(block)
                size += len(block)
                advance(len(block))
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if array and size != array.size:
        return f"has {size:,} bytes instead of {array.size:,}"
    if digest.hexdigest()[:20] != path.name.split(".")[2]:
        return "does not match the hash in its name"
    if array and header != npy_header(array.numpy_dtype, array.shape):
        return f"is not the {array.dtype}{list(array.shape)} that {MANIFEST} says"
    return ""
