"""Flat files of token ids, as nanoGPT, llm.c and OLMo write them, read where they are."""

from collections.abc import Sequence

import numpy as np

from agnoload.core.ragged import Ints, offsets_of
from agnoload.core.source import LONGEST, Lengths
from agnoload.files.arrays import FileArray
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.formats.arrays import TokenFile
from agnoload.formats.flat_layout import token_array
from agnoload.formats.format import Files, FlatOptions, Opened, Options
from agnoload.sources.cache import Arrays, cached_arrays, entry, fingerprint
from agnoload.sources.join import join
from agnoload.sources.selection import selected
from agnoload.sources.workers import map_files, progress

_SCAN_BYTES = 2**23


class FlatRows(TokenFile):
    """A file whose examples are equally long: the rows of an array, or else all of it as one."""

    def __init__(self, tokens: FileArray, count: int) -> None:
        super().__init__(tokens)
        self._count, self._length = count, len(tokens) // max(count, 1)
        if self._length > LONGEST:
            raise _too_long(tokens, self._length)

    def __repr__(self) -> str:
        return f"FlatTokens({str(self.tokens.file.path)!r})"

    def __len__(self) -> int:
        return self._count

    def find_lengths(self) -> Lengths:
        return {"tokens": np.full(self._count, self._length, np.int32)}

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        return self.tokens, ids * self._length, np.full(len(ids), self._length)


class FlatDocuments(TokenFile):
    """A file whose documents a scan has found. `index` holds the edges of those of all files."""

    def __init__(self, tokens: FileArray, index: Arrays, number: int) -> None:
        super().__init__(tokens)
        self._index = index
        self._first, self._stop = index["files"][number : number + 2].tolist()

    def __repr__(self) -> str:
        return f"FlatTokens({str(self.tokens.file.path)!r})"

    def __len__(self) -> int:
        return int(self._stop - self._first - 1)

    def find_lengths(self) -> Lengths:
        return {"tokens": self._index["lengths"][self._first : self._stop - 1]}

    def find(self, name: str, ids: Ints) -> tuple[FileArray, Ints, Ints]:
        edges = self._index["edges"][self._first : self._stop]
        starts = edges.take(ids)
        return self.tokens, starts, edges[1:].take(ids) - starts


def open_flat(files: Files, options: Options) -> Opened:
    parts = _open_each(files, options.flat, options.cache)
    return Opened.of_parts(files, parts, join=lambda each: selected(join(each), options.names))


def _open_each(contents: Files, options: FlatOptions, cache: Location) -> list[TokenFile]:
    """One source for each file, in the order given."""
    paths = list(contents)
    files = [DataFile(path) for path in paths]
    found = map_files(
        lambda file: token_array(file, contents[file.path].format, options),
        files,
        remote=files[0].is_remote,
    )
    arrays = [array for array, _ in found]
    if options.split_at is None:
        return [FlatRows(array, rows) for array, rows in found]
    layouts = [(array.dtype.str, array.offset) for array in arrays]
    name = entry(cache, "index", "flat documents", fingerprint(paths), layouts, options.split_at)
    split_at = options.split_at
    index = cached_arrays(name, lambda: _scan(arrays, split_at))
    return [FlatDocuments(array, index, number) for number, array in enumerate(arrays)]


def _scan(arrays: Sequence[FileArray], split_at: int) -> Arrays:
    """Find where each document starts, and where the last one of each file ends."""
    total = sum(array.file.size for array in arrays)
    blocks = [
        (number, at)
        for number, array in enumerate(arrays)
        for at in range(0, len(array), _SCAN_BYTES // array.dtype.itemsize)
    ]
    with progress("Finding documents", total, "B") as advance:

        def ends_in(block: tuple[int, int]) -> Ints:
            array, at = arrays[block[0]], block[1]
            data = array.file.read(array.offset + at * array.dtype.itemsize, _SCAN_BYTES)
            advance(len(data))
            return at + 1 + np.flatnonzero(np.frombuffer(data, array.dtype) == split_at)

        ends = map_files(ends_in, blocks, remote=arrays[0].file.is_remote)
    by_file: list[list[Ints]] = [[np.zeros(1, np.int64)] for _ in arrays]
    for (number, _), some in zip(blocks, ends, strict=True):
        by_file[number].append(some)
    edges = [np.concatenate(parts) for parts in by_file]
    if all(len(found) == 1 for found in edges):
        raise ValueError(
            f"split_at={split_at} is not among the ids of {arrays[0].file.path}"
            f"{' or the other files' * (len(arrays) > 1)}. Check the id and the dtype, or leave "
            "split_at= out to read each file as one document."
        )
    for number, array in enumerate(arrays):
        if edges[number][-1] != len(array):  # The last document ends with its file.
            edges[number] = np.append(edges[number], len(array))
        if (longest := int(np.diff(edges[number]).max(initial=0))) > LONGEST:
            raise _too_long(array, longest)
    counts = np.array([len(found) for found in edges])
    # Each file's lengths end in a spare 0, so that they stand at the same places as its edges.
    lengths = [np.diff(found, append=found[-1]).astype(np.int32) for found in edges]
    return {
        "files": offsets_of(counts),
        "edges": np.concatenate(edges),
        "lengths": np.concatenate(lengths),
    }


def _too_long(array: FileArray, length: int) -> ValueError:
    return ValueError(
        f"{array.file.path} holds a document of {length:,} tokens, and the limit is {LONGEST:,}. "
        "Pass split_at= with the id that ends each document, or cut the file into smaller ones."
    )
