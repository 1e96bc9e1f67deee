"""CSV and TSV, as spreadsheets, data frames and `paste` write them."""

import importlib.util
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from operator import itemgetter
from typing import Any

from agnoload.preparing.inputs.files import READ_BYTES, InputFile, read_lines
from agnoload.preparing.inputs.keys import BEARS_ON_TRAINING
from agnoload.preparing.inputs.records import Records, gathered, list_fields

log = logging.getLogger(__name__)

DELIMITERS = ("\t", ",", ";", "|")
MAX_TITLE_LINES = 30
SAMPLE_LINES = 2000
WRAPPED = re.compile(r'"[^"]*(""[^"]*)*"')
Line = tuple[int, str]
"""A line's number, and its text."""
Row = tuple[int, list[str]]
"""The number of the line on which a row begins, and its cells."""


def _own_csv_module() -> Any:
    """A second instance of Python's CSV parser, with no limit on the size of a cell.

    That limit is one setting for each instance, so the rest of the program keeps its own.
    """
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


csv = _own_csv_module()


def read_table(
    file: InputFile, fields: Sequence[str], optional: Sequence[str]
) -> Iterator[Records]:
    """The columns that `fields` and `optional` name. With no fields, all the columns."""
    lines, delimiter = _numbered_lines(file), file.corpus.delimiter
    sample = _sample(lines)
    if sample and (declared := re.fullmatch(r"sep=(.)", sample[0][1])):  # Excel's hint.
        lines = chain(sample[1:], lines)
        delimiter, sample = delimiter or declared[1], _sample(lines)
    if not sample:
        return
    if file.corpus.header:
        sample = _from_header(file, sample, fields, delimiter or DELIMITERS)
    delimiter = delimiter or _find_delimiter(file, sample, fields)
    rows = _rows(file, chain(sample, lines), delimiter, sample[0][1])
    number, first = next(rows)
    names = first
    if not file.corpus.header:
        names, rows = [str(n + 1) for n in range(len(first))], chain([(number, first)], rows)
    places = _find_columns(file, (number, names), fields, optional)
    for some in gathered(file, "line", _data_rows(file, rows, first, delimiter)):
        columns = {name: list(map(itemgetter(at), some.values)) for name, at in places.items()}
        yield Records(file, "line", some.numbers, columns=columns)


def _numbered_lines(file: InputFile) -> Iterator[Line]:
    number, delimiters = 1, file.corpus.delimiter or DELIMITERS
    for texts in read_lines(file, allow_cr=True):
        # Only a first line can be longer than one read.
        if max(map(texts[0].count, delimiters)) > file.max_values:
            raise file.too_long(f"line {number}")
        yield from enumerate(texts, number)
        number += len(texts)


def _sample(lines: Iterator[Line]) -> list[Line]:
    """From the next line that is not blank, take as many as tell how the table is written."""
    sample, size = [], 0
    for line in islice(dropwhile(lambda line: not line[1].strip(" "), lines), SAMPLE_LINES):
        sample.append(line)
        size += len(line[1])
        if size >= 8 * READ_BYTES:
            break
    return sample


def _data_rows(
    file: InputFile, rows: Iterable[Row], first: list[str], delimiter: str
) -> Iterator[tuple[int, list[str], int]]:
    """The rows that hold examples, with their sizes. Each must be as wide as the `first` row.

    Spreadsheets leave empty rows, and tables that were joined with `cat` repeat their header.
    """
    width, empty, repeated = len(first), 0, 0
    # With one column, a row that equals the header is as likely to be a text.
    headers = [first, ["\ufeff" + first[0], *first[1:]]] if file.corpus.header and first[1:] else []
    for number, row in rows:
        if len(row) != width:
            if len(row) > 1 or "".join(row).strip():
                raise file.error(
                    f"line {number}",
                    f"it has {len(row)} columns, and the first line has {width}. It starts with "
                    f"{row[0][:40]!r}. A text that holds {delimiter!r} must be in quotes: fix or "
                    "remove the line, or check --delimiter and --quoting. If the first line is a "
                    "title, name the columns with --text.",
                )
        elif row in headers:
            repeated += 1
        elif (size := len("".join(row))) or not headers:
            yield number, row, size
        else:
            empty += 1
    if empty:
        log.warning("%s: passed over %d rows in which every column is empty.", file.path, empty)
    if repeated:
        log.warning("%s: passed over %d rows that repeat the header.", file.path, repeated)


def _rows(file: InputFile, lines: Iterator[Line], delimiter: str, first: str) -> Iterator[Row]:
    quoting = file.corpus.quoting
    if quoting is None and delimiter != "\t":
        quoting = True
    if quoting is None:
        for number, text in lines:
            if '"' in text:  # Until the first quote, it makes no difference.
                sample = _sample(chain([(number, text)], lines))
                quoting, lines = _is_quoted(file, sample, first), chain(sample, lines)
                break
            yield number, text.split(delimiter) if text else []
    if quoting:
        # Spaces that follow every delimiter of the header are layout.
        padded = file.corpus.header and first.count(delimiter) == first.count(f"{delimiter} ") > 0
        yield from _quoted_rows(file, lines, delimiter, padded=padded)
    else:
        for number, text in lines:
            yield number, text.split(delimiter) if text else []


def _quoted_rows(
    file: InputFile, lines: Iterable[Line], delimiter: str, *, padded: bool = False
) -> Iterator[Row]:
    start = size = 0

    def measured() -> Iterator[str]:
        nonlocal start, size
        for number, line in lines:
            start, size = start or number, size + (len(line.encode()) + 1 if start else len(line))
            if size > file.corpus.max_record_bytes:
                raise file.too_long(f"line {start}")
            yield line + "\n"

    try:
        for row in csv.reader(
            measured(), delimiter=delimiter, skipinitialspace=padded, strict=True
        ):
            yield start, row
            start = size = 0
    except csv.Error as error:
        raise file.error(
            f"line {start}",
            f"the quotes do not add up ({str(error).partition(' - ')[0]}). Fix the line, or pass "
            "--no-quoting if quotes in this file are part of the text. If rows end with CR alone, "
            r"as on old Macs, convert the file with: tr '\r' '\n'",
        ) from None


def _is_quoted(file: InputFile, sample: list[Line], first: str) -> bool:
    """Whether a TSV file wraps texts in quotes, as Excel and pandas do, or holds them as they are.

    `sample` starts with the first line that has a quote, and `first` is the file's first line.
    """
    lines = [line.split("\t") for _, line in sample if line.strip(" ")]
    rows: list[list[str]] = []
    try:
        for _, row in _quoted_rows(file, sample, "\t"):
            if len(row) > 1 or "".join(row).strip():
                rows.append(row)
    except ValueError as error:
        if "end of data" not in str(error):  # The sample may well end within a text.
            return False
    if len({len(row) for row in rows}) != 1:
        return False
    width = len(rows[0])
    if any(len(line) != width for line in lines):
        return True  # Only quotes explain the tabs and newlines within texts.
    quoted = [text for line in lines for text in line if '"' in text]
    if all(map(WRAPPED.fullmatch, quoted)):
        all_wrapped = len(quoted) == width * len(lines)
        if any('""' in text[1:-1] for text in quoted):
            return True
        if sample[0][1] == first and (file.corpus.header or all_wrapped):
            return True
        if not all_wrapped and not all("," in text or text == '""' for text in quoted):
            return False  # No program would have wrapped these. Excel does wrap a comma.
    elif width > 1 or len(rows) == len(lines):
        return False  # A program that wraps texts would have wrapped these too.
    raise file.error(
        f"line {sample[0][0]}",
        f"the quotes in {sample[0][1][:60]!r} may wrap the text or be part of it. Pass --quoting "
        "to remove them, or --no-quoting to keep them.",
    )


# Where the header is, what separates the columns, and which is which


def _split_sample(sample: list[Line], delimiter: str) -> list[list[str]]:
    """The first rows, as well as can be told before the quoting is known."""
    rows = []
    with suppress(csv.Error):
        reader = csv.reader((f"{line}\n" for _, line in sample), delimiter=delimiter)
        for row in islice(reader, 100):
            rows.append(row)
    return rows


def _plain(name: str) -> str:
    return name.strip().strip('"').casefold()


def _find_delimiter(file: InputFile, sample: list[Line], fields: Sequence[str]) -> str:
    usual = "\t" if file.format == "tsv" else ","
    if file.corpus.header:
        headers = {d: (_split_sample(sample[:1], d) or [[]])[0] for d in (usual, *DELIMITERS)}
        wanted = set(map(_plain, fields))
        return max(headers, key=lambda d: (wanted <= {*map(_plain, headers[d])}, len(headers[d])))
    if usual == "\t" and "\t" in sample[0][1]:
        return usual
    widths = {d: {len(row) for row in _split_sample(sample, d) if row} for d in DELIMITERS}
    even = [d for d in DELIMITERS if len(widths[d]) == 1 and min(widths[d]) > 1]
    if len(even) > 1:
        raise ValueError(
            f"{file.path} could be separated by any of {even}. Say which with --delimiter."
        )
    return even[0] if even and file.format == "csv" else usual


def _from_header(
    file: InputFile, sample: list[Line], fields: Sequence[str], delimiters: Sequence[str]
) -> list[Line]:
    """The sample without any title above the header. A title has fewer cells than the header."""
    choices = [{*map(_plain, fields)}] if fields else [{"text"}, {"inputs", "targets"}]
    widest = dict.fromkeys(delimiters, 1)
    for index, (number, text) in enumerate(sample[:MAX_TITLE_LINES]):
        for delimiter in delimiters:
            row = chain(*_split_sample([(number, text[:100_000])], delimiter))
            cells = [_plain(cell) for cell in row if cell.strip()]
            if any(names <= set(cells) for names in choices):
                if not index or len(cells) <= widest[delimiter]:
                    return sample
                if fields:
                    log.warning("%s: passed over the title above line %d.", file.path, number)
                return sample[index:]
            widest[delimiter] = max(widest[delimiter], len(cells))
    return sample


def _find_columns(
    file: InputFile, header: Row, fields: Sequence[str], optional: Sequence[str]
) -> dict[str, int]:
    """The index of each field's column. With no fields, that of every column."""
    number, names = header
    if not fields:
        return {name.strip(): place for place, name in enumerate(names)}
    columns = {}
    if optional:  # Then any column may bear on training.
        known = set(map(_plain, (*fields, *optional)))
        others = (name.strip() for name in names if _plain(name) not in known)
        optional = [*optional, *filter(BEARS_ON_TRAINING.search, others)]
    for field in (*fields, *optional):
        places = [place for place, name in enumerate(names) if name == field]
        places = places or [p for p, name in enumerate(names) if _plain(name) == _plain(field)]
        if len(places) > 1:
            raise file.error(f"line {number}", f"two columns are called {field!r}. Rename one.")
        if places:
            columns[field] = places[0]
        elif field in fields:
            raise file.error(
                f"line {number}",
                f"there is no column {field!r}, only {list_fields(names)}. Name one of those, "
                "remove any lines above the header, or check --delimiter. With --no-header, the "
                "columns are numbered from 1.",
            )
    return columns
