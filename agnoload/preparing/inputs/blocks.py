"""From a corpus to blocks of text, in order: which files, which reader, which fields."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

from agnoload.preparing.corpus import Corpus, name_features
from agnoload.preparing.inputs.containers import read_container
from agnoload.preparing.inputs.fields import Records, leaves, list_fields, texts_of
from agnoload.preparing.inputs.json_files import read_json
from agnoload.preparing.inputs.lines import Block, read_parallel
from agnoload.preparing.inputs.tables import read_table
from agnoload.preparing.inputs.text_files import Disk, InputFile
from agnoload.sources.finding import check_all_shards_are_there
from agnoload.sources.splits import files_of_split

Part = tuple[InputFile, ...]
"""One file, or one from each side of parallel text."""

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
    def of(cls, corpus: Corpus, disk: Disk) -> Self:
        parts = _find_parts(corpus, disk)
        fields = corpus.fields()
        if corpus.parallel:
            return cls(parts, fields or name_features(_sides(parts[0])))
        if corpus.parallel is None:
            _refuse_possible_sides([file for (file,) in parts], len(corpus.patterns))
        return cls(parts, fields or _obvious_fields(parts))

    def blocks(self) -> Iterator[Block]:
        for part in self.parts:
            yield from read_part(part, list(self.fields.values()))

    def nothing_found(self) -> ValueError:
        return _nothing_found(self.parts)


def _nothing_found(parts: list[Part]) -> ValueError:
    others = f" or the {len(parts) - 1} other files" if parts[1:] else ""
    return ValueError(
        f"There are no examples in {parts[0][0].path}{others}. Check the path, and that the "
        "export or download finished."
    )


def _files(pattern: str, corpus: Corpus, disk: Disk) -> list[str]:
    """As for `open_source`, a folder's training and test files are not joined unless named."""
    paths, folder = disk.find(pattern), Path(os.path.abspath(pattern))
    _refuse_unpacked_copies(paths)
    if not folder.is_dir():
        if corpus.split is not None:
            raise ValueError(f"--split chooses within a local folder, and {pattern} is not one.")
        return paths
    if not paths or os.path.isdir(paths[0]):
        return paths
    named = {Path(os.path.abspath(path)): path for path in paths}
    chosen = files_of_split(folder, list(named), corpus.split)
    check_all_shards_are_there(chosen)
    files = [InputFile(named[path], corpus, disk) for path in chosen]
    # Notes and checksums beside the data would be read as examples. Empty shards hold none.
    is_text = {file.format() == "text": file.path for file in files if not file.is_empty()}
    if len(is_text) > 1:
        raise ValueError(
            f"{is_text[True]} is plain text and {is_text[False]} is not, so it may not be part of "
            "the data. Name the files that are, or quote a glob such as 'data/*.jsonl'."
        )
    return [file.path for file in files]


def _refuse_unpacked_copies(paths: list[str]) -> None:
    found = set(paths)
    for path in paths:
        unpacked, suffix = os.path.splitext(path)
        if suffix in (".gz", ".bz2", ".xz") and unpacked in found:
            raise ValueError(
                f"{unpacked} seems to be {path} unpacked, which would repeat its examples. Name "
                "the files to read, or quote a glob that matches only one of the two."
            )


def _find_parts(corpus: Corpus, disk: Disk) -> list[Part]:
    found = []
    for pattern in corpus.patterns:
        # Beam pickles each part by itself, so none may carry the names of all the others.
        options = corpus if corpus.parallel else replace(corpus, files=pattern)
        found.append([InputFile(path, options, disk) for path in _files(pattern, corpus, disk)])
        if not found[-1]:
            raise FileNotFoundError(f"No file matches {pattern}. Check the path.")
    if corpus.parallel:
        if len(set(map(len, found))) > 1:
            counts = (f"{p} matches {len(f)}" for p, f in zip(corpus.patterns, found, strict=True))
            raise ValueError(f"Each side needs as many files, but {' and '.join(counts)}.")
        return list(zip(*found, strict=True))
    parts: dict[str, Part] = {}
    for file in (file for files in found for file in files):
        key = os.path.abspath(file.path)
        if key in parts:
            raise ValueError(f"{file.path} is given twice, which would repeat its examples.")
        parts[key] = (file,)
    return list(parts.values())


def _refuse_possible_sides(files: list[InputFile], num_patterns: int) -> None:
    """Reading train.en and then train.de as one text would be a silent mistake."""
    suspects = [files] if len(files) == num_patterns == 2 else []
    stems: dict[str, InputFile] = {}
    for file in files:
        stem = re.sub(r"\.[A-Za-z_-]+(\.(txt|gz|bz2|xz))*$", "", file.path)
        if stems.setdefault(stem, file) is not file:
            suspects.append([stems[stem], file])
            break
    for one, other in suspects:
        if one.format() == other.format() == "text":
            raise ValueError(
                f"{one.path} and {other.path} may be the two sides of parallel text, or two parts "
                "of one text. Name the sides after --parallel to pair their lines, or pass "
                "--no-parallel to read one after the other."
            )


def _sides(part: Part) -> list[str]:
    return [str(number + 1) for number in range(len(part))]


def _obvious_fields(parts: list[Part]) -> dict[str, str]:
    for (file,) in parts:
        format = file.format()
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
    file, formats = part[0], [file.format() for file in part]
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
