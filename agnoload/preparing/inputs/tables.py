"""CSV and TSV, as spreadsheets, data frames and `paste` write them."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from agnoload.preparing.inputs.fields import Records, list_fields
from agnoload.preparing.inputs.input_file import InputFile
from agnoload.preparing.inputs.lines import READ_BYTES, read_lines

log = logging.getLogger(__name__)

DELIMITERS = ("\t", ",", ";", "|")
SAMPLE_LINES = 2000
WRAPPED = re.compile(r'"[^"]*(""[^"]*)*"')
Line = tuple[int, str]
Row = tuple[int, list[str]]
# Many at a time, since Python for each line would keep a fast tokeniser waiting.
Lines = tuple[int, list[str]]
"""Consecutive lines, and the number of the first."""
Rows = tuple[Sequence[int], list[list[str]]]
"""Rows, and the line on which each begins."""


def read_table(file: InputFile, format: str, fields: Sequence[str]) -> Iterator[Records]:
    """Rows, and the columns that `fields` name; with no fields, all of them."""
    # The module's own limit is 131,072 characters; `_quoted_rows` applies ours.
    csv.field_size_limit(2**31 - 1)
    sample, lines = _sample(_numbered(read_lines(file, allow_cr=True)))
    delimiter = file.corpus.delimiter
    if sample and (declared := re.fullmatch(r"sep=(.)", sample[0][1])):  # Excel's hint.
        delimiter, sample = delimiter or declared[1], sample[1:]
    while sample and not sample[0][1].strip(" "):
        del sample[0]
    if not sample:
        return
    delimiter = delimiter or _find_delimiter(file, format, sample, fields)
    rows = _rows(file, _from_line(sample[0][0], lines), delimiter, sample[0][1])
    numbers, values = next(rows)
    number, first = numbers[0], values[0]
    if file.corpus.header:
        columns = _find_columns(file, (number, first), fields, _split_sample(sample, delimiter))
        numbers, values = numbers[1:], values[1:]
    else:
        names = [str(place + 1) for place in range(len(first))]
        columns = _find_columns(file, (number, names), fields, [])
    for some in _data_rows(file, chain([(numbers, values)], rows), len(first), delimiter):
        yield Records("line", *some, columns)


def _numbered(pieces: Iterable[list[str]]) -> Iterator[Lines]:
    number = 1
    for texts in pieces:
        yield number, texts
        number += len(texts)


def _from_line(number: int, lines: Iterable[Lines]) -> Iterator[Lines]:
    for first, texts in lines:
        if rest := texts[max(number - first, 0) :]:
            yield max(number, first), rest


def _each(lines: Iterable[Lines]) -> Iterator[Line]:
    return chain.from_iterable(enumerate(texts, first) for first, texts in lines)


def _sample(lines: Iterator[Lines]) -> tuple[list[Line], Iterator[Lines]]:
    """The first lines, and all the lines once more."""
    taken: list[Lines] = []
    sample: list[Line] = []
    size = 0
    for first, texts in lines:
        taken.append((first, texts))
        sample += enumerate(texts[: SAMPLE_LINES - len(sample)], first)
        size += sum(map(len, texts))
        if len(sample) == SAMPLE_LINES or size >= 8 * READ_BYTES:
            break
    return sample, chain(taken, lines)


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


def _find_delimiter(file: InputFile, format: str, sample: list[Line], fields: Sequence[str]) -> str:
    usual = "\t" if format == "tsv" else ","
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
    return even[0] if even and format == "csv" else usual


def _find_columns(
    file: InputFile, header: Row, fields: Sequence[str], below: list[list[str]]
) -> dict[str, int]:
    number, names = header
    columns = {}
    for field in fields:
        places = [place for place, name in enumerate(names) if name == field]
        places = places or [p for p, name in enumerate(names) if _plain(name) == _plain(field)]
        if len(places) > 1:
            raise file.error(f"line {number}", f"two columns are called {field!r}. Rename one.")
        if not places:
            advice = "Name one of those, or pass --no-header and number the columns from 1."
            if not file.corpus.header:
                advice = "Name one of those, or say what separates them with --delimiter."
            for lower, row in enumerate(below[1:], number + 1):
                if set(map(_plain, fields)) <= set(map(_plain, row)):
                    advice = f"The header seems to be line {lower}: remove the lines above it."
                    break
            problem = f"there is no column {field!r}, only {list_fields(names)}."
            raise file.error(f"line {number}", f"{problem} {advice}")
        columns[field] = places[0]
    return columns or {name.strip(): place for place, name in enumerate(names)}


def _data_rows(file: InputFile, rows: Iterable[Rows], width: int, delimiter: str) -> Iterator[Rows]:
    """Rows of the right width. Spreadsheets leave empty rows, which are not examples."""
    empty = 0
    for numbers, values in rows:
        if set(map(len, values)) == {width} and all(map(any, values)):
            yield numbers, values
            continue
        kept = {}
        for number, row in zip(numbers, values, strict=True):
            if len(row) <= 1 and not "".join(row).strip() and (width > 1 or not row):
                continue
            if len(row) != width:
                raise file.error(
                    f"line {number}",
                    f"it has {len(row)} columns, and the first line has {width}. A text that holds "
                    f"{delimiter!r} must be in quotes: mend the line, or check --delimiter and "
                    "--quoting.",
                )
            if any(row) or width == 1 or not file.corpus.header:
                kept[number] = row
            else:
                empty += 1
        yield list(kept), list(kept.values())
    if empty:
        log.warning("%s: passed over %d rows in which every column is empty.", file.path, empty)


def _rows(file: InputFile, lines: Iterator[Lines], delimiter: str, first: str) -> Iterator[Rows]:
    quoting = file.corpus.quoting
    if quoting is None and delimiter != "\t":
        quoting = True
    if quoting is None:
        # Until the first quote, it makes no difference.
        for number, texts in lines:
            plain = next((n for n, text in enumerate(texts) if '"' in text), len(texts))
            if plain:
                yield _split(number, texts[:plain], delimiter)
            if plain < len(texts):
                sample, lines = _sample(chain([(number + plain, texts[plain:])], lines))
                quoting = _is_quoted(file, sample, first)
                break
    if quoting:
        # Spaces that follow every delimiter of the header are layout.
        padded = file.corpus.header and first.count(delimiter) == first.count(f"{delimiter} ") > 0
        yield from _gathered(_quoted_rows(file, _each(lines), delimiter, padded=padded))
    else:
        yield from (_split(number, texts, delimiter) for number, texts in lines)


def _split(first: int, texts: list[str], delimiter: str) -> Rows:
    return range(first, first + len(texts)), [t.split(delimiter) if t else [] for t in texts]


def _gathered(rows: Iterable[Row]) -> Iterator[Rows]:
    # The first comes alone, so that a wrong header is reported before what is wrong below it.
    numbers, values, size = [], [], READ_BYTES
    for number, row in rows:
        numbers.append(number)
        values.append(row)
        size += sum(map(len, row)) + 64
        if size >= READ_BYTES:
            yield numbers, values
            numbers, values, size = [], [], 0
    if values:
        yield numbers, values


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
        cause = "a CR stands outside quotes" if "new-line" in str(error) else error
        raise file.error(
            f"line {start}",
            f"the quotes do not add up ({cause}). Mend the line, or pass --no-quoting if quotes "
            "in this file are part of the text.",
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
