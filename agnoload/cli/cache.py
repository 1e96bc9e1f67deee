"""`agnoload cache`: show what the cache folder holds, or clear it."""

import argparse
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agnoload.cli.parser import Parser
from agnoload.files.locks import locked
from agnoload.files.remote import copies
from agnoload.files.writing import SCRATCH_PREFIX, clear_leftovers
from agnoload.memory.report import format_bytes
from agnoload.sources.cache import cache_folder, local_folder

DESCRIPTION = "Show what the cache holds: copies of remote data, lengths and indexes."
_ENTRY = re.compile(r"_[0-9a-f]{32}\.(\w+)")
_UNFINISHED = "unfinished writes"
_KINDS = {
    "lengths": "measured lengths",
    "index": "indexes of files",
    "records": "plain copies of ArrayRecord files",
    "arrow": "Arrow copies of Parquet and compressed files",
    "jsonl": "plain copies of JSON files",
    "mds": "unpacked shards of MDS data sets",
    "crc": "checksums of those copies",
    "tfds": "descriptions of remote TFDS data sets",
}


class _Item(NamedTuple):
    path: Path
    group: str  # The line under which it is counted: a kind of entry, or a remote folder.
    size: int  # The bytes that it takes now. A copy grows as its blocks are fetched.
    is_in_use: bool


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--cache-dir", metavar="FOLDER", help="by default $AGNOLOAD_CACHE, or the user's cache")
    clear = "remove all that agnoload put there, except remote data that a process is reading"
    add("--clear", action="store_true", help=clear)


def run(arguments: argparse.Namespace) -> None:
    folder = local_folder(cache_folder(arguments.cache_dir))
    if arguments.clear and folder.is_dir():
        with locked(folder / copies.FOLDER, wait=True):  # No process starts on a copy meanwhile.
            items = list(_items(folder))
            for path, group, _, is_in_use in items:
                if not is_in_use and group != _UNFINISHED:
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            (folder / copies.FOLDER / copies.TOTAL).unlink(missing_ok=True)
        clear_leftovers(folder)  # It spares the folders of writers that are still running.
        print(f"Removed {format_bytes(sum(i.size for i in items if not i.path.exists()))}.")
    groups = defaultdict(list)
    for item in _items(folder):
        if item.path.suffix != ".lock":
            groups[item.group].append(item)
    total = sum(item.size for items in groups.values() for item in items)
    print(f"The cache in {folder} " + (f"holds {format_bytes(total)}:" if groups else "is empty."))
    for group, items in sorted(groups.items()):
        note = " (in use)" if any(item.is_in_use for item in items) else ""
        files = f"{len(items):,} file{'s' * (len(items) != 1)}"
        print(f"{format_bytes(sum(item.size for item in items)):>12} {files:>12}  {group}{note}")


def _items(folder: Path) -> Iterator[_Item]:
    """What agnoload made in the folder, known by its name. Any other file is the user's."""
    for path, _ in copies.copies_in(folder):
        address = "an unfinished copy"
        with suppress(OSError, ValueError):
            address = (path / copies.ADDRESS).read_text("utf-8").rpartition("/")[0]
        yield _Item(path, address, _bytes_on_disk(path), copies.is_in_use(path))
    for path in sorted(folder.glob("_*")):
        match = _ENTRY.fullmatch(path.name)
        if match and not path.is_symlink() and (path.is_file() or match[1] in _KINDS):
            yield _Item(path, _KINDS.get(match[1], match[1]), _bytes_on_disk(path), False)
    # The scratch folders of writers, which for a store that goes to cloud storage hold all of it.
    for path in folder.glob(f"{SCRATCH_PREFIX}*@*"):
        with suppress(FileNotFoundError):  # Its writer may have just finished.
            yield _Item(path, _UNFINISHED, _bytes_on_disk(path), False)


def _bytes_on_disk(path: Path) -> int:
    total = 0
    for file in path.iterdir() if path.is_dir() else [path]:
        with suppress(OSError):
            status = file.stat()
            total += min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
    return total
