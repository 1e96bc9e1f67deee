"""Paths on Beam's file systems, which take their credentials from the pipeline's options.

Beam's own globs have other rules than a shell's: `*` and `**/` would each leave out some files of
a folder with subfolders. So Beam only lists names here, and `formats.listing` does the matching.
"""

import glob
import importlib
import os
from typing import IO, Any, cast

from apache_beam.io.filesystem import CompressionTypes, FileSystem
from apache_beam.io.filesystems import FileSystems

from agnoload.files.locations import locate
from agnoload.formats.listing import ListedPath

# For each scheme, Beam's extra and a module that comes with it.
CLIENTS = {
    "gs": ("gcp", "apache_beam.io.gcp.gcsio"),
    "s3": ("aws", "boto3"),
    "azfs": ("azure", "azure.storage.blob"),
    "hdfs": ("hadoop", "hdfs"),
}


def files_under(folder: str, limit: int | None = None) -> list[str]:
    """The paths of the files at any depth below a folder, relative to it."""
    prefix = f"{folder.rstrip('/')}/"
    found = FileSystems.match([f"{glob.escape(prefix)}**"], [limit])[0].metadata_list
    return [file.path.removeprefix(prefix) for file in found]


class _Listings(dict[str, dict[str, bool]]):
    """For each folder listed so far, whether each name in it is a folder."""

    def __call__(self, folder: str) -> dict[str, bool]:
        if folder not in self:
            self[folder] = {}
            for path in files_under(folder):  # A bucket has no folders, only names with slashes.
                above, names = folder, path.split("/")
                for depth, name in enumerate(names, 1):
                    inside = self.setdefault(above, {})
                    if name:
                        inside[name] = inside.get(name, False) or depth < len(names)
                    above = f"{above}/{name}"
        return self[folder]


class BeamPath(ListedPath):
    """A file or a folder that Beam reads."""

    children: _Listings

    def open(self, mode: str = "rb") -> IO[bytes]:
        return cast(IO[bytes], FileSystems.open(self.text, "", CompressionTypes.UNCOMPRESSED))

    # These never list the parent, which may be a whole bucket, just to answer for one name.
    def is_dir(self) -> bool:
        if self.parent == self or self.parent.text in self.children:
            return super().is_dir()
        return bool(files_under(self.text, limit=1))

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
