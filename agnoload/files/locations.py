"""Where a file or a folder is: from what a user typed to a location."""

import glob
import os
from pathlib import Path
from urllib.parse import unquote

PathLike = str | os.PathLike[str]
Location = Path


def locate(name: PathLike | Location) -> Location:
    """The absolute location of a path, with `~` expanded. A location stays as it is.

    >>> locate("file:///data/my%20corpus").name
    'my corpus'
    """
    text = os.fspath(name)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://").removeprefix("localhost"))
    elif "://" in text[:12]:
        raise ValueError(f"{text} is not a local path. Mount it, or copy the files to this host.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def matches(pattern: Location) -> list[Location]:
    """The files and folders that fit a glob, sorted. `**` stands for any number of folders."""
    return [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]
