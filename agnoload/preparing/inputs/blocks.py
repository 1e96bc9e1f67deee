"""From a corpus to blocks of text, in order: which files, which reader, which fields."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from agnoload.preparing.corpus import Corpus, name_features
from agnoload.preparing.inputs.containers import read_container
from agnoload.preparing.inputs.fields import Records, leaves, list_fields, texts_of
from agnoload.preparing.inputs.finding import Part, find_parts
from agnoload.preparing.inputs.input_file import InputFile
from agnoload.preparing.inputs.json_files import read_json
from agnoload.preparing.inputs.lines import Block, read_parallel
from agnoload.preparing.inputs.tables import read_table

ONE_OBJECT = (
    " If the file is one object that holds all the examples, save them as JSON lines instead: in "
    "pandas, with orient='records' and lines=True."
)


@dataclass(frozen=True)
class Reading:
    """A corpus with its files found, and its fields settled as `{feature: field}`."""

    parts: list[Part]
    fields: dict[str, str]

    @classmethod
    def of(cls, corpus: Corpus, locate: Callable[[str], Any]) -> Self:
        parts = find_parts(corpus, locate)
        fields = corpus.fields()
        if corpus.parallel:
            return cls(parts, fields or name_features(_sides(parts[0])))
        return cls(parts, fields or _obvious_fields(parts))

    def blocks(self, progress: Callable[[int], object]) -> Iterator[Block]:
        """All the text in order. `progress` is told how many bytes of the files have been read."""
        done = 0
        for part in self.parts:
            for block in read_part(part, list(self.fields.values())):
                progress(done + sum(file.bytes_read for file in part))
                yield block
            done += sum(file.size for file in part)
            progress(done)

    def nothing_found(self) -> ValueError:
        return _nothing_found(self.parts)


def _nothing_found(parts: list[Part]) -> ValueError:
    others = f" or the {len(parts) - 1} other files" if parts[1:] else ""
    return ValueError(
        f"There are no examples in {parts[0][0].path}{others}. Check the path, and that the "
        "export or download finished."
    )


def _sides(part: Part) -> list[str]:
    return [str(number + 1) for number in range(len(part))]


def _obvious_fields(parts: list[Part]) -> dict[str, str]:
    for (file,) in parts:
        format = file.format
        if format == "text":
            return {"tokens": "text"}
        for some in (some for some in _records(file, format, []) if some.values):
            record = dict.fromkeys(some.columns, "") if some.columns else some.values[0]
            found = dict(islice(leaves(record), 1000))
            names = [name for name, value in found.items() if isinstance(value, str | bytes)]
            # A table's first line is taken for a header only if it has a name that we know.
            has_header = format in ("csv", "tsv") and file.corpus.header
            if {"inputs", "targets"} <= set(names):
                return name_features(["inputs", "targets"])
            if "text" in names:
                return name_features(["text"])
            # The first item of a list is not the whole text, whose later items would be lost.
            is_alone = len(found) == 1 and not re.search(r"\.\d+(\.|$)", "".join(found))
            if names and not has_header and (is_alone or names == list(found) == ["1", "2"]):
                return name_features(names)
            if not names:
                raise ValueError(
                    f"The first record of {file.path} has no text, only {list_fields(list(found))}"
                    ". If that is tokenised already, it needs no preparing: use open_source."
                )
            raise ValueError(
                f"{file.path} has the text fields {list_fields(names)}. Say which to use: --text "
                "once for one text or twice for pairs, or --prompt and --answer."
                + (" If that line is not a header, pass --no-header." if has_header else "")
                + (ONE_OBJECT if format == "json" and len(some.values) == 1 else "")
            )
    raise _nothing_found(parts)


def _records(file: InputFile, format: str, fields: Sequence[str]) -> Iterator[Records]:
    if format in ("csv", "tsv"):
        return read_table(file, format, fields)
    if format in ("json", "jsonl"):
        return read_json(file, format)
    return read_container(file, format, fields)


def read_part(part: Part, fields: Sequence[str]) -> Iterator[Block]:
    file, formats = part[0], [file.format for file in part]
    if len(part) == 1 and formats != ["text"]:
        for records in _records(file, formats[0], fields):
            yield [texts_of(file, records, field) for field in fields]
        return
    for side, format in zip(part, formats, strict=True):
        if format != "text":
            raise ValueError(
                f"--parallel pairs plain text, and {side.path} seems to be {format}. Name its "
                "fields with --text, or pass --format text if each line is one text."
            )
    names = _sides(part) if part[1:] else ["text"]
    for field in fields:
        if field not in names:
            raise ValueError(
                f"{file.path} is read as plain text, which has no field {field!r}, only "
                f"{list_fields(names)}. If it is a table or JSON, say so with --format."
            )
    for block in read_parallel(part):
        yield [block[names.index(field)] for field in fields]


def size_of(block: Block) -> int:
    """About the bytes of text, counting empty texts too."""
    return sum(sum(map(len, texts)) + len(texts) for texts in block)


def regroup(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    """Join small blocks until they have about `size` bytes, and leave out empty ones."""
    joined: Block = []
    held = 0
    for block in blocks:
        joined = joined or [[] for _ in block]
        for texts, more in zip(joined, block, strict=True):
            texts += more
        held += size_of(block)
        if held >= size:
            yield joined
            joined, held = [], 0
    if held:
        yield joined
