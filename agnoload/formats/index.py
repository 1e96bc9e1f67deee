"""Files that do not say where their examples lie are scanned once. What is found is cached."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from agnoload.core.ragged import Ints, Ragged, Scattered, Sequences, offsets_of
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.remote.url import ByteRange, Pending
from agnoload.sources.cache import Arrays, cached_arrays


def concatenated(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class IndexedFiles:
    """Files, and named vectors of integers for each, which `scan` finds unless `path` has them.

    The first vector has an entry for each example, and an id counts examples through all the files.
    Where an example is one record, its bytes are given by the vectors "starts" and "lengths".

    Attributes:
        index: Each vector, with the parts of all files end to end.
        edges: The id of each file's first example, and then the number of all.
        counts: The number of examples in each file.
    """

    def __init__(
        self, files: Sequence[DataFile], path: Location, scan: Callable[[], Sequence[Arrays]]
    ) -> None:
        def with_edges() -> Arrays:
            found = scan()
            sizes = {name: np.array([len(part[name]) for part in found]) for name in found[0]}
            return {**concatenated(found), **{f"edges/{n}": offsets_of(sizes[n]) for n in sizes}}

        self.files, self.index = files, cached_arrays(path, with_edges)
        self.is_remote = any(file.is_remote for file in files)
        names = [name for name in self.index if not name.startswith("edges/")]
        self._edges_of = {name: self.index[f"edges/{name}"].tolist() for name in names}
        self.edges: Ints = np.array(self._edges_of[names[0]])
        self.counts: list[int] = np.diff(self.edges).tolist()

    def __len__(self) -> int:
        return self.edges.item(-1)

    def of_file(self, number: int, name: str) -> Ints:
        first, stop = self._edges_of[name][number : number + 2]
        return self.index[name][first:stop]

    def files_of(self, ids: Ints) -> Ints:
        """The number of the file that holds each of these examples."""
        return self.edges.searchsorted(ids, "right") - 1

    def place(self, index: int) -> tuple[int, int]:
        """The number of the file that holds an example, and the example's number within it."""
        file = int(self.edges.searchsorted(index, "right")) - 1
        return file, index - self.edges.item(file)

    def records(self, ids: Ints) -> tuple[Ints, Ints]:
        """The starts and the lengths of these records."""
        return self.index["starts"][ids], self.index["lengths"][ids].astype(np.int64)

    def _ranges(self, ids: Ints, starts: Ints, lengths: Ints) -> dict[int, dict[int, ByteRange]]:
        """For each file, the runs in it that are not empty, by their places among `ids`."""
        ranges: dict[int, dict[int, ByteRange]] = defaultdict(dict)
        runs = zip(self.files_of(ids).tolist(), starts.tolist(), lengths.tolist(), strict=True)
        for place, (file, start, length) in enumerate(runs):
            if length:
                ranges[file][place] = start, start + length
        return ranges

    def prefetch(self, ids: Ints, starts: Ints, lengths: Ints) -> None:
        """Start fetching a run of bytes from the file of each example."""
        for file, ranges in self._ranges(ids, starts, lengths).items():
            self.files[file].will_read(list(ranges.values()))

    def pieces(self, ids: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
        """A run of bytes from the file of each example. All requests are made at once."""
        pending: dict[int, Pending] = {}
        for file, ranges in self._ranges(ids, starts, lengths).items():
            started = self.files[file].start_reading(list(ranges.values()))
            pending.update(zip(ranges, started, strict=True))
        return [bytes(pending[at]()) if at in pending else b"" for at in range(len(ids))]

    def take(self, ids: Ints, starts: Ints, lengths: Ints) -> Sequences:
        """The same as a column, for which local files need no Python call for each example."""
        if self.is_remote or len(ids) == 1:
            data = b"".join(self.pieces(ids, starts, lengths))
            return Ragged.end_to_end(np.frombuffer(data, np.uint8), lengths)
        used, numbers = np.unique(self.files_of(ids), return_inverse=True)
        files = [self.files[number] for number in used.tolist()]
        arrays, checks = [file.bytes() for file in files], [file.check_unchanged for file in files]
        if not all(file.is_verified for file in files):
            order = numbers.argsort()
            edges = offsets_of(np.bincount(numbers)).tolist()
            for file, (first, end) in zip(files, pairwise(edges), strict=True):
                file.verify(starts.take(order[first:end]), lengths.take(order[first:end]))
        runs = np.stack([numbers, starts, lengths])[:, :, None]
        return Scattered(arrays, [*checks], np.dtype(np.uint8), runs, lengths, lengths).compact()
