"""What a format is: how it is recognised, what its reader is given, and what that returns.

To add one, write a file with these two functions, and list them in `table.FORMATS`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from agnoload.core.ragged import DType
from agnoload.core.source import FileOrder, Source
from agnoload.files.locations import Location
from agnoload.sources.selection import Names
from agnoload.sources.slices import Bounds

HEAD_BYTES = 4096
Look = Literal["numbers", "lists", "object", "mask"]


@dataclass(frozen=True)
class Content:
    """What a file or a data set's folder holds.

    Attributes:
        format: A name in `FORMATS`. Or else "empty", or "other" for a known format that is not
            read here.
        description: Words to follow "The file is". For "other" and "binary", they end in advice.
        compression: What the file is compressed with, if it is. The other fields then describe
            the bytes inside.
        looks_like: What the first bytes seem to be: text of nothing but "numbers", a table or JSON
            with "lists" of numbers, JSON that is one "object", or a "mask" of zeros and ones.
    """

    format: str
    description: str
    compression: str | None = None
    looks_like: Look | None = None


Files = Mapping[Location, Content]
"""The files or folders of one source, in order, and what each holds."""


@dataclass(frozen=True)
class Options:
    """The options of `open_source` that a reader may need.

    Attributes:
        names: The features to keep, as `{new name: old name}`, or None for all.
        split: The split that was asked for. Only a TFDS folder comes with it still to be chosen.
        cache: The folder for indexes, lengths and copies.
        dtype: That of the ids in a flat file, if it was given.
        split_at: The id that divides documents, if it was given.
        split_side: Whether a document ends "after" that id or "before" it, if that was given.
        runs_across: Whether the user has said that no id divides documents.
        has_transform: Whether a transform will make tokens of the examples.
    """

    names: Names | None
    split: str | None
    cache: Location
    dtype: DType | None
    split_at: int | None
    split_side: Literal["after", "before"] | None
    runs_across: bool
    has_transform: bool


@dataclass(frozen=True)
class Opened:
    """Data that are open, but not yet transformed.

    Attributes:
        items: A source, whose features have been chosen, or a sequence, whose have not.
        fingerprint: If the data are files, gives a name for them as they are now. It reads each,
            so it is only called when lengths are to be cached.
        file_order: The order in which files were joined, which pairing must check.
        bounds: Says where a slice falls, if that does not simply count the items.
    """

    items: Any
    fingerprint: Callable[[], str] | None = None
    file_order: FileOrder = field(default_factory=FileOrder)
    bounds: Bounds | None = None


def order_of(files: Files, parts: Sequence[Source]) -> FileOrder:
    """The order of files that are each one of these sources."""
    return FileOrder(list(map(str, files)), list(map(len, parts)))


def corrupt_file(path: object, reason: object) -> ValueError:
    return ValueError(f"{path} is truncated or corrupt: {reason}. Copy it or write it again.")


Reader = Callable[[Files, Options], Opened]


class Format(NamedTuple):
    """One way to store examples.

    Attributes:
        description: Words to follow "The file is".
        open: Opens files or folders of this format as one source. Formats with the same function
            may be joined. Text that needs `agnoload prepare` has none.
        matches: Whether a file with these first bytes is of this format.
        is_folder: For a format that is a whole folder: whether this folder is one.
    """

    description: str
    open: Reader | None = None
    matches: Callable[[bytes], object] | None = None
    is_folder: Callable[[Location], bool] | None = None
