"""Writing units on Beam, and paths on any of Beam's file systems."""

import glob
import importlib
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import IO, Any, cast

import apache_beam as beam
from apache_beam.io.filesystem import CompressionTypes, FileMetadata, FileSystem
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from agnoload.files.locations import locate
from agnoload.files.remote.url import Status
from agnoload.formats.listing import ListedPath
from agnoload.formats.store.writer import explain_full_disk
from agnoload.preparing.units import WORK_FOLDER, Unit, Writer

# For each scheme, Beam's extra and a module that comes with it.
CLIENTS = {
    "gs": ("gcp", "apache_beam.io.gcp.gcsio"),
    "s3": ("aws", "boto3"),
    "azfs": ("azure", "azure.storage.blob"),
    "hdfs": ("hadoop", "hdfs"),
}


def _matching(pattern: str, limit: int | None = None) -> list[FileMetadata]:
    return list(FileSystems.match([pattern], [limit])[0].metadata_list)


def _files_under(folder: str, limit: int | None = None) -> dict[str, FileMetadata]:
    """The files at any depth below a folder, by their paths relative to it."""
    prefix = f"{folder.rstrip('/')}/"
    found = _matching(f"{glob.escape(prefix)}**", limit)
    return {file.path.removeprefix(prefix): file for file in found}


class _Listings(dict[str, dict[str, bool]]):
    """For each folder listed so far, whether each name in it is a folder."""

    def __init__(self) -> None:
        self.files: dict[str, FileMetadata] = {}

    def __call__(self, folder: str) -> dict[str, bool]:
        if folder not in self:
            found = _files_under(folder)
            self[folder] = {}
            for path, file in found.items():  # A bucket has no folders, only names with slashes.
                self.files[file.path] = file
                above, names = folder, path.split("/")
                for depth, name in enumerate(names, 1):
                    inside = self.setdefault(above, {})
                    if name:
                        inside[name] = inside.get(name, False) or depth < len(names)
                    above = f"{above}/{name}"
        return self[folder]


class BeamPath(ListedPath):
    """A file or a folder that Beam reaches, with the credentials in the pipeline's options.

    Beam's own globs have other rules than a shell's, so it is only asked to list names.
    """

    children: _Listings

    def open(self, mode: str = "rb") -> IO[bytes]:
        return cast(IO[bytes], FileSystems.open(self.text, "", CompressionTypes.UNCOMPRESSED))

    def read_bytes(self) -> bytes:
        self.stat()  # Each file system has an error of its own for a missing file.
        with self.open() as file:
            return file.read()

    def stat(self) -> Status:
        if (file := self.children.files.get(self.text)) is None:
            found = _matching(glob.escape(self.text), 1) if FileSystems.exists(self.text) else []
            if not found:
                raise FileNotFoundError(f"There is no file {self}.")
            file = found[0]
        # Where a file system gives no time, no two runs take a file for the same.
        return Status(file.size_in_bytes, str(file.last_updated_in_seconds or uuid.uuid4()))

    def upload(self, content: bytes | Path, *, replace: bool = True) -> None:
        """Write the file whole: a try that fails would otherwise leave a part of it."""
        if not replace and FileSystems.exists(self.text):
            raise FileExistsError(f"{self} is there already.")
        folder = self.parent if self.parent.name == WORK_FOLDER else self.parent / WORK_FOLDER
        draft = f"{folder}/{uuid.uuid4().hex}.part"
        with (
            BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source,
            FileSystems.create(draft, compression_type="uncompressed") as target,
        ):
            shutil.copyfileobj(source, target, 1 << 20)
        FileSystems.rename([draft], [self.text])

    def unlink(self) -> None:
        FileSystems.delete([self.text])

    def refresh(self) -> None:
        self.children.clear()
        self.children.files.clear()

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


def _empty_pipeline(options: PipelineOptions) -> beam.Pipeline:
    # Beam's default runner would first try to download a program.
    return beam.Pipeline(
        None if options.view_as(StandardOptions).runner else FnApiRunner(), options
    )


def checked_options(options: PipelineOptions | Sequence[str]) -> PipelineOptions:
    """Refuse an unknown option, and hand the credentials among them to Beam's file systems."""
    options = options if isinstance(options, PipelineOptions) else PipelineOptions(list(options))
    # Other runners have options of their own, which only they know.
    if not options.view_as(StandardOptions).runner:
        given = options.get_all_options(retain_unknown_options=True)
        if unknown := given.keys() - PipelineOptions([]).get_all_options().keys():
            raise ValueError(f"Beam has no option --{min(unknown)}. Fix it, or name a --runner.")
    _empty_pipeline(options)
    return options


def _write(unit: Unit, writer: Writer) -> None:
    with explain_full_disk(writer.output.path, "and run the pipeline again"):
        writer.write(unit)


def write(units: Sequence[Unit], writer: Writer, options: PipelineOptions) -> None:
    """Run a pipeline that writes these units, and wait for it."""
    pipeline = _empty_pipeline(options)
    _ = pipeline | "Files" >> beam.Create(units) | "Tokenise" >> beam.Map(_write, writer)
    try:
        result = pipeline.run()
        result.wait_until_finish()
    except Exception as error:  # Each runner has its own way to wrap a worker's error.
        raise _cause_of(error) from error
    if result.state != "DONE":
        raise OSError(f"The pipeline ended as {result.state}. Run it again to go on.")


def _cause_of(error: Exception) -> Exception:
    """The worker's own message, out of the traceback that a runner quotes."""
    text = str(error)
    quoted = re.findall(r"^([\w.]*(?:Error|Exception)): (.+)", text, re.MULTILINE)
    kind, message = quoted[0] if quoted else (type(error).__name__, text)
    message = re.sub(r" \[while running .*", "", message)
    return OSError(f"The Beam pipeline failed, and no store was published. {kind}: {message}")
