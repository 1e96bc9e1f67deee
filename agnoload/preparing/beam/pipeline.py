"""The stages of the Beam pipeline: read, tokenise shard by shard, and publish.

Every stage can be run twice, even at once, to the same effect. Blocks are numbered as they are
read, files are named after their content, and each is put in place by a rename.
"""

import os
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import apache_beam as beam
from apache_beam.io.filesystem import BeamIOError
from apache_beam.io.filesystems import FileSystems
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from agnoload.files.writing import SCRATCH_PREFIX, sync_folder, temporary_folder
from agnoload.formats.store.manifest import FILE_NAME, FORMAT, MANIFEST, Shard
from agnoload.formats.store.writer import (
    ShardWriter,
    check_target,
    explain_full_disk,
    make_manifest,
)
from agnoload.preparing.beam.paths import locate_on_beam
from agnoload.preparing.inputs.files import READ_BYTES, Part
from agnoload.preparing.inputs.reading import nothing_found
from agnoload.preparing.job import Encoder, Job, check_something_is_trained, count_oddities
from agnoload.preparing.recipes import Recipe
from agnoload.preparing.texts import regroup, size_of

ShardKey = tuple[int, int]
"""The number of an input file, and of a run of examples within it."""
Written = tuple[Shard, dict[str, int]]
"""A finished shard, and the counts of its odd texts."""


@dataclass(frozen=True)
class Output:
    """The folder of the store, on any file system."""

    path: str
    overwrite: bool

    @property
    def _is_local(self) -> bool:
        return FileSystems.get_scheme(self.path) is None

    def _join(self, name: str) -> str:
        return str(FileSystems.join(self.path, name))

    def open(self, name: str) -> IO[bytes]:
        return cast(IO[bytes], locate_on_beam(self._join(name)).open("rb"))

    def names(self) -> list[str]:
        if self._is_local:
            return os.listdir(self.path) if os.path.exists(self.path) else []
        return [path.name for path in locate_on_beam(self.path).iterdir()]

    def check(self, manifest: bytes | None = None) -> None:
        """Refuse to go on if something could be lost. `manifest` is ours, from an earlier try."""
        names, present = self.names(), b""
        if MANIFEST in names:
            with self.open(MANIFEST) as file:
                present = file.read()
        if present != manifest:
            is_store = FORMAT.encode() in present[:4096] or any(map(FILE_NAME.fullmatch, names))
            holds_store = MANIFEST in names and is_store
            check_target(self.path, names, holds_store=holds_store, overwrite=self.overwrite)

    def put(self, files: dict[str, Path]) -> None:
        with explain_full_disk(self.path, "and run the pipeline again"):
            for name, path in files.items():
                unfinished = self._join(f"{SCRATCH_PREFIX}{uuid.uuid4().hex}.part")
                target = FileSystems.create(unfinished, compression_type="uncompressed")
                with target, open(path, "rb") as source:
                    shutil.copyfileobj(source, target, 1 << 20)
                    if self._is_local:
                        target.flush()
                        os.fsync(target.fileno())
                FileSystems.rename([unfinished], [self._join(name)])
        if self._is_local:
            sync_folder(Path(self.path))

    def keep_only(self, wanted: set[str]) -> None:
        """Remove an older store's files, and those of tries that failed."""
        stale = [
            self._join(name)
            for name in self.names()
            if (FILE_NAME.fullmatch(name) and name not in wanted)
            or (name.startswith(SCRATCH_PREFIX) and name.endswith(".part"))
        ]
        if stale:
            with suppress(BeamIOError):  # Another try may have been quicker.
                FileSystems.delete(stale)


def _read(
    numbered: tuple[int, Part], recipe: Recipe, shard_bytes: int
) -> Iterator[tuple[ShardKey, tuple[int, Any]]]:
    """Yield numbered blocks. Typed as `Block`, Beam would send a `MaskedText` as a plain string."""
    number, part = numbered
    shard = size = 0
    for place, block in enumerate(regroup(recipe.blocks(part), min(READ_BYTES, shard_bytes))):
        yield (number, shard), (place, block)
        size += size_of(block)
        if size >= shard_bytes:
            shard, size = shard + 1, 0


def _write_shard(
    group: tuple[ShardKey, Iterable[tuple[int, Any]]], encoder: Encoder, output: Output
) -> tuple[ShardKey, Written]:
    key, numbered = group
    oddities: Counter[str] = Counter()
    with temporary_folder("a worker's shard") as folder:
        writer = ShardWriter(folder, encoder.aligned)
        # The dict also drops a block that an at-least-once runner has delivered twice.
        for _, block in sorted(dict(numbered).items()):
            writer.append(encoder(block))
            oddities += count_oddities(block)
        shard = writer.finish()
        output.put(writer.files)
    Metrics.counter("agnoload", "examples").inc(shard.num_examples)
    return key, (shard, oddities)


def _publish(
    written: list[tuple[ShardKey, Written]], aligned: dict[str, str], output: Output, if_empty: str
) -> None:
    results = [result for _, result in sorted(dict(written).items())]
    if not results:
        raise ValueError(if_empty)
    shards = [shard for shard, _ in results]
    oddities = sum((Counter(counts) for _, counts in results), Counter[str]())
    check_something_is_trained(oddities, sum(shard.num_examples for shard in shards))
    with temporary_folder("the store's lengths") as folder:
        manifest, lengths = make_manifest(shards, aligned, folder, output.open)
        (folder / MANIFEST).write_bytes(data := manifest.to_bytes())
        output.check(data)
        output.put(lengths)
        output.put({MANIFEST: folder / MANIFEST})
    output.keep_only({array.file for array in manifest.arrays})
    for name, count in oddities.items():
        Metrics.counter("agnoload", name).inc(count)


def empty_pipeline(options: PipelineOptions | Sequence[str]) -> beam.Pipeline:
    """A pipeline with no stages. Making it also hands credentials to Beam's file systems."""
    options = options if isinstance(options, PipelineOptions) else PipelineOptions(list(options))
    # Beam's default runner would first try to download a program.
    runner = None if options.view_as(StandardOptions).runner else FnApiRunner()
    if runner:  # Other runners have options of their own, which only they know.
        given = options.get_all_options(retain_unknown_options=True)
        if unknown := given.keys() - PipelineOptions([]).get_all_options().keys():
            raise ValueError(f"Beam has no option --{min(unknown)}. Fix it, or name a --runner.")
    return beam.Pipeline(runner, options)


def add_stages(pipeline: beam.Pipeline, job: Job, output: Output, shard_bytes: int) -> None:
    if_empty = str(nothing_found(job.parts))
    _ = (
        pipeline
        | "Files" >> beam.Create(list(enumerate(job.parts)))
        | "Read" >> beam.FlatMap(_read, job.recipe, shard_bytes)
        | "Gather shards" >> beam.GroupByKey()
        | "Tokenise" >> beam.Map(_write_shard, job.encoder, output)
        | "Gather all" >> beam.combiners.ToList()
        | "Publish" >> beam.Map(_publish, job.encoder.aligned, output, if_empty)
    )
