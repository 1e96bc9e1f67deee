"""Which of `open_source`'s readers takes a file, and what to say when none does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agnoload.files.locations import Location
from agnoload.formats.sniffing import LISTS_IN_A_TABLE, NUMBERS_AS_TEXT, Content, Format, sniff
from agnoload.sources.workers import map_files

Kind = Literal[
    "store", "TFDS", "TFRecord", "ArrayRecord", "Parquet", "Arrow", "indexed", "flat", "JSON"
]
FLAT_SUFFIXES = (".bin", ".npy")

_KINDS: dict[Format, Kind] = {
    "TFRecord": "TFRecord",
    "ArrayRecord": "ArrayRecord",
    "Parquet": "Parquet",
    "Arrow": "Arrow",
    "indexed": "indexed",
    "npy": "flat",
    "llm.c": "flat",
    "json": "JSON",
    "jsonl": "JSON",
}
_DESCRIPTIONS = ("dataset_info.json", "dataset_dict.json", "state.json")
_PASS_DTYPE = (
    "If it is a flat file of token ids, pass dtype=, which is never guessed: 'uint16' for nanoGPT "
    "and for most vocabularies of up to 65,536 ids, and else usually 'uint32'"
)


@dataclass(frozen=True)
class Found:
    """What a file holds, and the kind of reader that takes it, if any does."""

    kind: Kind | None
    content: Content


def examine(paths: Sequence[Location], wants_flat: bool) -> dict[Location, Found]:
    """Sniff each file. `wants_flat` says that a dtype was given for files that have no header."""

    def examine_one(path: Location) -> Found:
        if isinstance(path, Path) and path.exists() and not path.is_file():
            raise ValueError(
                f"{path} is not a regular file, so it has no random access. Save it first."
            )
        with path.open("rb") as file:
            content = sniff(str(path), file)
        kind = _KINDS.get(content.format)
        if wants_flat and content.format in ("binary", "text"):  # Ids may look like either.
            kind = "flat"
        if path.name in _DESCRIPTIONS or (content.compression and kind not in ("JSON", "TFRecord")):
            kind = None
        return Found(kind, content)

    remote = not all(isinstance(path, Path) for path in paths)
    return dict(zip(paths, map_files(examine_one, paths, remote=remote), strict=True))


def index_for(path: Location) -> Location:
    """A .bin goes by the name of its .idx, if it has one."""
    is_indexed = path.suffix == ".bin" and path.with_suffix(".idx").is_file()
    return path.with_suffix(".idx") if is_indexed else path


def unreadable(path: Location, content: Content) -> ValueError:
    """The error for a file that no reader takes. It says what the file is, and what to do."""
    if content.format == "empty":
        cause = (
            "is empty, as after a failed copy. Copy it or write it again. If it is meant to hold "
            "nothing, delete it, or name the other files with a glob or a list"
        )
    elif path.name in _DESCRIPTIONS:
        cause = "describes the data set around it. Name that folder, and not the files in it"
    elif content.format == "other":
        cause = f"is {content.description}"
    elif content.compression and content.format not in ("text", "csv", "tsv"):
        what = "binary data" if content.format == "binary" else content.description
        cause = (
            f"is {what} compressed with {content.compression}, which has no random access. "
            "Decompress it"
        )
    elif content.description == NUMBERS_AS_TEXT:
        cause = (
            f"is {NUMBERS_AS_TEXT}. If each line holds the ids of an example, pass "
            "[list(map(int, re.findall('[0-9]+', line))) for line in file] to open_source"
        )
    elif content.description == LISTS_IN_A_TABLE:
        cause = (
            f"is {LISTS_IN_A_TABLE}. If those are token ids, pass [list(map(int, re.findall("
            "'-?[0-9]+', row[name]))) for row in csv.DictReader(file)] to open_source, with the "
            "name of their column. To tokenise a column of text, use `agnoload prepare`"
        )
    elif path.suffix == ".bin":
        cause = (
            f"has no header, and no {path.with_suffix('.idx').name} beside it. {_PASS_DTYPE}. "
            "If Megatron or fairseq wrote it, keep its two files together"
        )
    elif path.suffix == ".npy":
        cause = f"has no NumPy header, like OLMo's files. {_PASS_DTYPE}"
    elif content.format == "binary":
        cause = f"is {content.description}. {_PASS_DTYPE}"
    else:
        cause = f"is {content.description}, with no tokens yet. Tokenise it with `agnoload prepare`"
    return ValueError(f"{path} {cause}.")
