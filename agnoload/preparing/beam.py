"""The Beam pipeline: read, tokenise shard by shard, and publish, on any of Beam's file systems.

Every stage can be run twice, even at once, to the same effect. Blocks are numbered as they are
read, files are named after their content, and each is put in place by a rename.
"""

import glob
import importlib
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import apache_beam as beam
from apache_beam.io.filesystem import BeamIOError, CompressionTypes, FileSystem
from apache_beam.io.filesystems import FileSystems
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from agnoload.files.locations import locate
from agnoload.files.writing import SCRATCH_PREFIX, sync_folder, temporary_folder
from agnoload.formats.listing import ListedPath
from agnoload.formats.store.manifest import (
    FILE_NAME,
    FORMAT,
    MANIFEST,
    Shard,
    TokeniserName,
    is_store_file,
)
from agnoload.formats.store.writer import (
    ShardWriter,
    check_target,
    explain_full_disk,
    make_manifest,
)
from agnoload.preparing.inputs.files import READ_BYTES, Part
from agnoload.preparing.inputs.reading import nothing_found
from agnoload.preparing.job import Encoder, Job, check_something_is_trained, count_oddities, warn_of
from agnoload.preparing.recipes import Recipe
from agnoload.preparing.texts import regroup, size_of

ShardKey = tuple[int, int]
"""The number of an input file, and of a run of examples within it."""
Written = tuple[Shard, dict[str, int]]
"""A finished shard, and the counts of its odd texts."""
# For each scheme, Beam's extra and a module that comes with it.
CLIENTS = {
    "gs": ("gcp", "apache_beam.io.gcp.gcsio"),
    "s3": ("aws", "boto3"),
    "azfs": ("azure", "azure.storage.blob"),
    "hdfs": ("hadoop", "hdfs"),
}


def _files_under(folder: str, limit: int | None = None) -> list[str]:
    """The paths of the files at any depth below a folder, relative to it."""
    prefix = f"{folder.rstrip('/')}/"
    found = FileSystems.match([f"{glob.escape(prefix)}**"], [limit])[0].metadata_list
    return [file.path.removeprefix(prefix) for file in found]


class _Listings(dict[str, dict[str, bool]]):
    """For each folder listed so far, whether each name in it is a folder."""

    def __call__(self, folder: str) -> dict[str, bool]:
        if folder not in self:
            self[folder] = {}
            for path in _files_under(folder):  # A bucket has no folders, only names with slashes.
                above, names = folder, path.split("/")
                for depth, name in enumerate(names, 1):
                    inside = self.setdefault(above, {})
                    if name:
                        inside[name] = inside.get(name, False) or depth < len(names)
                    above = f"{above}/{name}"
        return self[folder]


class BeamPath(ListedPath):
    """A file or a folder that Beam reads, with the credentials in the pipeline's options.

    Beam's own globs have other rules than a shell's, so it is only asked to list names.
    """

    children: _Listings

    def open(self, mode: str = "rb") -> IO[bytes]:
        return cast(IO[bytes], FileSystems.open(self.text, "", CompressionTypes.UNCOMPRESSED))

    # These never list the parent, which may be a whole bucket, just to answer for one name.
    def is_dir(self) -> bool:
        if self.parent == self or self.parent.text in self.children:
            return super().is_dir()
        return bool(_files_under(self.text, limit=1))

    def exists(self) -> bool:
        if self.parent == self or self.parent.text in self.children:
            return super().exists()
        return bool(FileSystems.exists(self.text)) or self.is_dir()

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text, _Listings())  # Workers are not sent every listing.


def locate_on_beam(name: str | os.PathLike[str]) -> Any:
    """A `Path` for a local name, and a `BeamPath` for any other."""
    scheme = FileSystems.get_scheme(os.fspath(name))
    if scheme in (None, "file"):
        return locate(name)
    extra, module = CLIENTS.get(scheme, ("", "apache_beam"))
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ModuleNotFoundError(
            f"Beam needs more libraries to reach {scheme}://. Run "
            f"pip install 'apache-beam[{extra}]', here and on the workers."
        ) from error
    if all(system.scheme() != scheme for system in FileSystem.get_all_subclasses()):
        raise ValueError(
            f"Beam cannot reach {scheme}://, only {', '.join(f'{s}://' for s in CLIENTS)}. Use "
            "one of those, or prepare without Beam."
        )
    return BeamPath(os.fspath(name).rstrip("/"), _Listings())


@dataclass(frozen=True)
class Output:
    """The folder of the store, on any file system."""

    path: str
    overwrite: bool

    @property
    def _is_local(self) -> bool:
        return FileSystems.get_scheme(self.path) is None

    def open(self, name: str) -> IO[bytes]:
        return cast(IO[bytes], locate_on_beam(f"{self.path}/{name}").open("rb"))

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
                unfinished = f"{self.path}/{SCRATCH_PREFIX}{uuid.uuid4().hex}.part"
                target = FileSystems.create(unfinished, compression_type="uncompressed")
                with target, open(path, "rb") as source:
                    shutil.copyfileobj(source, target, 1 << 20)
                    if self._is_local:
                        target.flush()
                        os.fsync(target.fileno())
                FileSystems.rename([unfinished], [f"{self.path}/{name}"])
        if self._is_local:
            sync_folder(Path(self.path))

    def keep_only(self, wanted: set[str]) -> None:
        """Remove an older store's files, and those of tries that failed."""
        stale = [
            f"{self.path}/{name}"
            for name in self.names()
            if (is_store_file(name) and name not in wanted)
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
    written: list[tuple[ShardKey, Written]],
    aligned: dict[str, str],
    output: Output,
    if_empty: str,
    tokenizer: TokeniserName,
) -> None:
    results = [result for _, result in sorted(dict(written).items())]
    if not results:
        raise ValueError(if_empty)
    shards = [shard for shard, _ in results]
    oddities = sum((Counter(counts) for _, counts in results), Counter[str]())
    check_something_is_trained(oddities, sum(shard.num_examples for shard in shards))
    with temporary_folder("the store's lengths") as folder:
        manifest, lengths = make_manifest(shards, aligned, folder, output.open, tokenizer=tokenizer)
        (folder / MANIFEST).write_bytes(data := manifest.to_bytes())
        output.check(data)
        output.put(lengths)
        output.put({MANIFEST: folder / MANIFEST})
    output.keep_only(manifest.files)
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


def run(pipeline: beam.Pipeline, job: Job, output: Output, shard_bytes: int) -> None:
    """Add the job's stages, wait for them, and warn of what the workers counted."""
    if_empty = str(nothing_found(job.parts))
    _ = (
        pipeline
        | "Files" >> beam.Create(list(enumerate(job.parts)))
        | "Read" >> beam.FlatMap(_read, job.recipe, shard_bytes)
        | "Gather shards" >> beam.GroupByKey()
        | "Tokenise" >> beam.Map(_write_shard, job.encoder, output)
        | "Gather all" >> beam.combiners.ToList()
        | "Publish" >> beam.Map(_publish, job.encoder.aligned, output, if_empty, job.tokeniser_name)
    )
    try:
        result = pipeline.run()
        result.wait_until_finish()
    except Exception as error:  # Each runner has its own way to wrap a worker's error.
        raise _cause_of(error) from error
    if result.state != "DONE":
        raise OSError(
            f"The pipeline ended as {result.state}, so {output.path} is as it was before."
        )
    with suppress(NotImplementedError):  # Not every runner reports counters.
        counted = {found.key.metric: found.result for found in result.metrics().query()["counters"]}
        warn_of(Counter({m.name: n for m, n in counted.items() if m.namespace == "agnoload"}))


def _cause_of(error: Exception) -> Exception:
    """The worker's own message, out of the traceback that a runner quotes."""
    text = str(error)
    quoted = re.findall(r"^([\w.]*(?:Error|Exception)): (.+)", text, re.MULTILINE)
    kind, message = quoted[0] if quoted else (type(error).__name__, text)
    message = re.sub(r" \[while running .*", "", message)
    if kind == "ValueError":
        return ValueError(message)
    return OSError(f"The Beam pipeline failed, and no store was published. {kind}: {message}")
