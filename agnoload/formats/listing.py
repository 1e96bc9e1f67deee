"""Which files a path, a glob or a folder stands for, by one set of rules on every file system.

The rules are those of `glob.glob`: `*`, `?` and `[...]` stay within one name, `**` stands for any
number of folders, none included, and no wildcard matches a name that starts with a dot.
"""

import glob
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Self, TypeVar

from agnoload.files.locations import Location


@dataclass(frozen=True)
class ListedPath:
    """A path on a file system, such as one of Beam's, that is only asked to list its folders.

    Attributes:
        text: The path or URL, with "/" between its parts.
        children: For a folder, whether each name in it is a folder. For any other path, nothing.
            It is asked again and again, so it should remember its answers.
    """

    text: str
    children: Callable[[str], Mapping[str, bool]] = field(compare=False)

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Self:
        return replace(self, text=f"{self.text.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.text.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> Self:
        above = self.text.rstrip("/").rpartition("/")[0]
        return replace(self, text=above) if above and not above.endswith(":/") else self

    def resolve(self) -> Self:
        return self

    def is_dir(self) -> bool:
        return self.parent == self or self.children(self.parent.text).get(self.name, False)

    def exists(self) -> bool:
        return self.parent == self or self.name in self.children(self.parent.text)

    def iterdir(self) -> list[Self]:
        return [self / name for name in self.children(self.text.rstrip("/"))]


AnyPath = TypeVar("AnyPath", Location, ListedPath)


def expand(pattern: AnyPath) -> list[AnyPath]:
    """The files and folders that a path or a glob matches, sorted by name.

    >>> tree = {"s3://b": {"a": False, "sub": True}, "s3://b/sub": {"c": False}}
    >>> found = expand(ListedPath("s3://b/**/?", lambda folder: tree.get(folder, {})))
    >>> [str(path) for path in found]
    ['s3://b/a', 's3://b/sub/c']
    """
    if pattern.exists():  # Asked first, since a real name may have brackets in it.
        return [pattern]
    if not glob.has_magic(str(pattern)) or pattern.parent == pattern:
        return []
    name = pattern.name
    found: list[AnyPath] = []
    folder: AnyPath
    for folder in expand(pattern.parent):
        if not folder.is_dir():
            continue
        if name == "**":
            found.append(folder)
            found.extend(_below(folder, ".", lambda _: False, ()))
        elif glob.has_magic(name):
            inside = _visible(folder, () if name.startswith(".") else ".")
            found += [path for path in inside if fnmatchcase(path.name, name)]
        elif (folder / name).exists():
            found.append(folder / name)
    return sorted(set(found), key=str)


def files_below(folder: AnyPath, is_data_set: Callable[[AnyPath], bool]) -> list[AnyPath]:
    """The files in a folder and all its subfolders, sorted. A data set stands for its files.

    Names that start with "." or "_" are left out, such as Spark's _SUCCESS and _temporary.
    """
    found = _below(folder, (".", "_"), is_data_set, ())
    return sorted((path for path in found if not path.is_dir() or is_data_set(path)), key=str)


def _below(
    folder: AnyPath,
    hidden: str | tuple[str, ...],
    stops_at: Callable[[AnyPath], bool],
    parents: tuple[object, ...],
) -> Iterator[AnyPath]:
    parents = (*parents, folder.resolve())
    for path in _visible(folder, hidden):
        if not path.is_dir() or stops_at(path):
            yield path
        elif path.resolve() not in parents:  # A link back up would repeat the files without end.
            yield path
            yield from _below(path, hidden, stops_at, parents)


def _visible(folder: AnyPath, hidden: str | tuple[str, ...]) -> list[AnyPath]:
    if folder.name == "lost+found":  # Every mounted disk has one, and only root may list it.
        return []
    return [path for path in folder.iterdir() if not path.name.startswith(hidden)]
