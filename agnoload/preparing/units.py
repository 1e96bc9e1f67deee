"""A unit of work: one input file, or a few small ones, and the shards that it is written as.

What a unit becomes depends on its text and the job alone. So any process may write any unit, even
while another does, and the store is the same whoever wrote what.
"""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import xxhash

from agnoload.core.ragged import Column
from agnoload.files.locations import Location
from agnoload.files.remote.url import Url
from agnoload.files.writing import (
    SCRATCH_PREFIX,
    scratch_folder,
    temporary_folder,
    write_atomically,
)
from agnoload.formats.listing import files_below
from agnoload.formats.store.manifest import Shard
from agnoload.formats.store.writer import ShardWriter, put_files
from agnoload.preparing.inputs.files import InputFile, Part
from agnoload.preparing.inputs.reading import Unparsed
from agnoload.preparing.job import Encoder, Job, count_oddities
from agnoload.preparing.recipes import Recipe
from agnoload.preparing.texts import size_of
from agnoload.sources.cache import digest, fingerprint

log = logging.getLogger(__name__)

WORK_FOLDER = f"{SCRATCH_PREFIX}prepare"
# Of more files than this, the small ones share shards, which are then about this many times
# smaller than `shard_bytes`.
MANY_FILES, SMALL_SHARE = 256, 32


@dataclass(frozen=True)
class Unit:
    """Consecutive parts of a corpus.

    Attributes:
        size: The bytes of its files, as they are stored.
        key: A digest of the job's options, and of its files as they are now.
    """

    parts: tuple[Part, ...]
    size: int
    key: str

    @property
    def files(self) -> list[InputFile]:
        return list(chain(*self.parts))


def units_of(job: Job, shard_bytes: int, *, may_group: bool) -> list[Unit]:
    """The units in the order of their examples.

    Whether a file ends a unit depends on its own name and size, so editing one moves no other,
    unless their unit is a whole shard long.
    """
    units, parts, marks, total = [], [], [], 0
    is_grouped = may_group and len(job.parts) > MANY_FILES
    for part in job.parts:
        sizes, versions = zip(*map(_size_and_version, part), strict=True)
        parts.append(part)
        marks.append(versions)
        total += sum(sizes)
        draw = drawn(part[0].found.path.name) % (shard_bytes // SMALL_SHARE + 1)
        # Files that all have one name, each in its own folder, all draw the same.
        if not is_grouped or draw <= sum(sizes) or total >= shard_bytes or part is job.parts[-1]:
            units.append(Unit(tuple(parts), total, digest(job.options, shard_bytes, marks)))
            parts, marks, total = [], [], 0
    return units


def drawn(name: str) -> int:
    """A random number for a name. It decides what stores hold, so it must never change."""
    return xxhash.xxh64_intdigest(name.encode(errors="surrogateescape"))


def _size_and_version(file: InputFile) -> tuple[int, str]:
    paths = [file.found.path]
    if file.found.is_folder:
        try:
            paths = files_below(file.found.path, lambda _: False)
        except OSError:  # A web server lists no folders, so nothing tells that this is as it was.
            return 0, os.urandom(16).hex()
    return sum(path.stat().st_size for path in paths), fingerprint(paths)


class Encoded(NamedTuple):
    """One block of records. `size` and `hash` are of its texts."""

    size: int
    hash: bytes
    columns: dict[str, Column]
    counts: Counter[str]


Encode = Callable[[Iterable[Unparsed], bool], Iterator[Encoded]]
"""Gives `Writer.encode` of each block in order, wherever that runs."""


class Written(NamedTuple):
    """A finished shard, the hash of its text, and what `Encoder.count` and others found in it."""

    shard: Shard
    hash: str
    counts: Counter[str]


@dataclass(frozen=True)
class Output:
    """The store's folder. Shards go straight into it, and notes on them into `work`.

    Attributes:
        is_shared: Whether other processes may be reading the finished store while this one writes.
        keeps_job: Whether the manifest names the job, for processes that come later.
    """

    path: Location
    is_shared: bool = False
    keeps_job: bool = False

    @property
    def work(self) -> Location:
        return self.path / WORK_FOLDER

    def scratch(self) -> AbstractContextManager[Path]:
        if isinstance(self.path, Path | Url):
            return scratch_folder(self.work)
        return temporary_folder("a worker's shard")

    def note(self, name: str, value: object) -> None:
        data = json.dumps(value).encode()
        if isinstance(path := self.work / name, Path):
            with write_atomically(path) as file:
                file.write(data)
        else:
            path.upload(data)

    def note_shards(self, name: str, shards: Sequence[Written]) -> None:
        self.note(name, [(asdict(each.shard), each.hash, each.counts) for each in shards])

    def noted_shards(self, name: str) -> list[Written] | None:
        """The shards in a note. None if it is missing or damaged, or if one of their files is."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            noted = json.loads((self.work / name).read_bytes())
            shards = [Written(Shard.parse(shard), text, Counter(n)) for shard, text, n in noted]
            arrays = {array for each in shards for array in each.shard.arrays}
            sizes = {a.file: a.size for a in arrays} | {a.sums_file: a.sums_size for a in arrays}
            cut = [
                name for name, size in sizes.items() if (self.path / name).stat().st_size != size
            ]
            for file in cut:
                (self.path / file).unlink()
            return None if cut else shards
        return None


@dataclass(frozen=True)
class Writer:
    """All that is needed to write any unit of a job. It is sent to workers."""

    options: str  # As `Job.options`.
    recipe: Recipe
    encoder: Encoder
    output: Output
    shard_bytes: int

    def encode(self, parse: Unparsed, tokenise: bool) -> Encoded:
        records = parse()
        if not records.numbers:
            return Encoded(0, b"", {}, Counter())
        block, hashed = self.recipe.texts(records), xxhash.xxh3_128(records.source)
        for texts in () if records.source else block:
            if self.encoder.has_masks:
                texts = [f"{sorted(vars(text).items())}{text}" for text in texts]
            hashed.update(b"\xff".join([*map(str.encode, texts), b""]))  # UTF-8 has no 0xff.
        columns = self.encoder(block) if tokenise else {}
        counts = count_oddities(block) + self.encoder.count(columns) if tokenise else Counter()
        return Encoded(size_of(block), hashed.digest(), columns, counts)

    def write(self, unit: Unit, encode: Encode | None = None) -> str:
        """Write the unit's shards, and then a note that it is done. Gives the name of that.

        A bad record gets a note too, with the error, so that no other process need find it.
        """
        encode = encode or (lambda blocks, tokenise: (self.encode(b, tokenise) for b in blocks))
        try:
            shards = self._write_shards(unit, encode)
        except ValueError as error:
            self.output.note(name := f"{unit.key}.{os.urandom(8).hex()}.failed", str(error))
            return name
        tokens = sum(each.counts["tokens"] for each in shards)
        self.output.note_shards(name := f"{unit.key}.{tokens}.done", shards)
        return name

    def _write_shards(self, unit: Unit, encode: Encode) -> list[Written]:
        # This note goes by the files' names, so that mending a late line keeps the shards before.
        note = f"{digest(self.options, [file.path for file in unit.files])}.begun"
        shards, rest = self._resume(unit, self.output.noted_shards(note) or [], encode)
        blocks = (block for block in encode(rest, True) if block.size)
        for first in blocks:
            with self.output.scratch() as folder:
                writer = ShardWriter(folder, self.encoder.aligned)
                hashed, counts, size = xxhash.xxh3_128(), Counter[str](), 0
                for block in chain([first], blocks):
                    writer.append(block.columns)
                    hashed.update(block.hash)
                    counts += block.counts
                    if (size := size + block.size) >= self.shard_bytes:
                        break
                shards.append(Written(writer.finish(), hashed.hexdigest(), counts))
                put_files(self.output.path, writer.files, replace=not self.output.is_shared)
            if size >= self.shard_bytes:
                self.output.note_shards(note, shards)
        return shards

    def _resume(
        self, unit: Unit, begun: list[Written], encode: Encode
    ) -> tuple[list[Written], Iterator[Unparsed]]:
        """Those of the `begun` shards whose text is still the same, and the blocks after them."""
        kept: list[Written] = []
        hashed, size, done = xxhash.xxh3_128(), 0, 0
        for number, block in enumerate(encode(self._scan(unit), False) if begun else (), 1):
            hashed.update(block.hash)
            if (size := size + block.size) >= self.shard_bytes:
                if hashed.hexdigest() == begun[len(kept)].hash:
                    kept.append(begun[len(kept)])
                    hashed, size, done = xxhash.xxh3_128(), 0, number
                if size or len(kept) == len(begun):
                    break
        if kept:
            examples = sum(each.shard.num_examples for each in kept)
            log.info("Picking up after example %s of %s.", f"{examples:,}", unit.files[0].path)
        return kept, islice(self._scan(unit), done, None)

    def _scan(self, unit: Unit) -> Iterator[Unparsed]:
        return chain.from_iterable(map(self.recipe.scan, unit.parts))
