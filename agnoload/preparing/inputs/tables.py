"""CSV and TSV, as spreadsheets, data frames and `paste` write them."""

import importlib.util
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from agnoload.preparing.inputs.files import READ_BYTES, InputFile, read_lines
from agnoload.preparing.inputs.records import Records, list_fields

log = logging.getLogger(__name__)

DELIMITERS = ("\t", ",", ";", "|")
MAX_TITLE_LINES = 30
SAMPLE_LINES = 2000
WRAPPED = re.compile(r'"[^"]*(""[^"]*)*"')
Line = tuple[int, str]
"""A line's number, and its text."""
Row = tuple[int, list[str]]
"""The number of the line on which a row begins, and its cells."""
# Many at a time, since Python for each line would keep a fast tokeniser waiting.
Lines = tuple[int, list[str]]
"""Consecutive lines, and the number of the first."""
Rows = tuple[Sequence[int], list[list[str]]]
"""Rows, and the line on which each begins."""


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
    sample, lines = _sample(_numbered(file, read_lines(file, allow_cr=True)))
    delimiter = file.corpus.delimiter
    if sample and (declared := re.fullmatch(r"sep=(.)", sample[0][1])):  # Excel's hint.
        delimiter, sample = delimiter or declared[1], sample[1:]
    while sample and not sample[0][1].strip(" "):
        del sample[0]
    if not sample:
        return
    if file.corpus.header:
        sample = _from_header(file, sample, fields, delimiter)
    delimiter = delimiter or _find_delimiter(file, sample, fields)
    rows = _rows(file, _from_line(sample[0][0], lines), delimiter, sample[0][1])
    numbers, values = next(rows)
    number, first = numbers[0], values[0]
    names = [str(place + 1) for place in range(len(first))]
    if file.corpus.header:
        names, numbers, values = first, numbers[1:], values[1:]
    places = _find_columns(file, (number, names), fields, optional)
    rows = chain([(numbers, values)], rows)
    for numbers, values in _data_rows(file, rows, first, delimiter):
        columns = {name: list(map(itemgetter(place), values)) for name, place in places.items()}
        yield Records(file, "line", numbers, columns=columns)


def _numbered(file: InputFile, pieces: Iterable[list[str]]) -> Iterator[Lines]:
    number, delimiters = 1, file.corpus.delimiter or DELIMITERS
    for texts in pieces:
        # Only a first line can be longer than one read.
        if len(texts[0]) > file.max_values < max(map(texts[0].count, delimiters)):
            raise file.too_many_values(f"line {number}")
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


def _data_rows(
    file: InputFile, rows: Iterable[Rows], first: list[str], delimiter: str
) -> Iterator[Rows]:
    """The rows that hold examples, each checked to be as wide as the file's `first` row.

    Spreadsheets leave empty rows, and tables that were joined with `cat` repeat their header.
    """
    width, empty, repeated = len(first), 0, 0
    # With one column, a row that equals the header is as likely to be a text.
    headers = [first, ["\ufeff" + first[0], *first[1:]]] if file.corpus.header and first[1:] else []
    for numbers, values in rows:
        is_regular = set(map(len, values)) == {width} and all(map(any, values))
        if is_regular and not any(header in values for header in headers):
            yield numbers, values
            continue
        kept = {}
        for number, row in zip(numbers, values, strict=True):
            if len(row) <= 1 and not "".join(row).strip() and (width > 1 or not row):
                continue
            if len(row) != width:
                raise file.error(
                    f"line {number}",
                    f"it has {len(row)} columns, and the first line has {width}. It starts with "
                    f"{row[0][:40]!r}. A text that holds {delimiter!r} must be in quotes: fix or "
                    "remove the line, or check --delimiter and --quoting.",
                )
            if row in headers:
                repeated += 1
            elif any(row) or width == 1 or not file.corpus.header:
                kept[number] = row
            else:
                empty += 1
        yield list(kept), list(kept.values())
    if empty:
        log.warning("%s: passed over %d rows in which every column is empty.", file.path, empty)
    if repeated:
        log.warning("%s: passed over %d rows that repeat the header.", file.path, repeated)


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
        if "new-line" in str(error):
            raise file.error(
                f"line {start}",
                "a CR stands outside quotes. If rows end with CR alone, as on old Macs, convert "
                r"the file with: tr '\r' '\n'. If the CR is part of a text, pass --no-quoting.",
            ) from None
        raise file.error(
            f"line {start}",
            f"the quotes do not add up ({error}). Fix the line, or pass --no-quoting if quotes "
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
    file: InputFile, sample: list[Line], fields: Sequence[str], delimiter: str | None
) -> list[Line]:
    """The sample without any title above the header. A title has fewer cells than the header."""
    choices = [{*map(_plain, fields)}] if fields else [{"text"}, {"inputs", "targets"}]
    tables = []
    widths: dict[str, list[int]] = {candidate: [] for candidate in delimiter or DELIMITERS}
    for index, line in enumerate(sample[:MAX_TITLE_LINES]):
        for candidate in widths:
            cells = _filled_cells(line, candidate)
            above = widths[candidate][:]
            widths[candidate].append(len(cells))
            if any(names <= {*map(_plain, cells)} for names in choices):
                if index and (len(cells) < 2 or max(above) >= len(cells)):
                    if not fields:  # It may as well be a text in a table with another header.
                        return sample
                    raise file.error(
                        f"line {sample[0][0]}",
                        f"not all of the columns {list_fields(fields)} are here. The header seems "
                        f"to be line {line[0]}: remove the lines above it.",
                    )
                if index and fields:
                    log.warning("%s: passed over the title above line %d.", file.path, line[0])
                return sample[index:]
            if index and len(cells) > 1 >= max(above):
                rows = [row for row in _split_sample(sample[index:], candidate) if row]
                tables += [sample[index:]] * (len(rows) > 1 and len({*map(len, rows)}) == 1)
    # No line has the fields, so an error will list the columns. Those should not be a title.
    return tables[0] if tables else sample


def _filled_cells(line: Line, delimiter: str) -> list[str]:
    number, text = line
    rows = _split_sample([(number, text[:100_000])], delimiter)
    return [cell for row in rows for cell in row if cell.strip()]


def _find_columns(
    file: InputFile, header: Row, fields: Sequence[str], optional: Sequence[str]
) -> dict[str, int]:
    """The index of each field's column. With no fields, that of every column."""
    number, names = header
    if not fields:
        return {name.strip(): place for place, name in enumerate(names)}
    columns = {}
    for field in (*fields, *optional):
        places = [place for place, name in enumerate(names) if name == field]
        places = places or [p for p, name in enumerate(names) if _plain(name) == _plain(field)]
        if len(places) > 1:
            raise file.error(f"line {number}", f"two columns are called {field!r}. Rename one.")
        if places:
            columns[field] = places[0]
        elif field in fields:
            advice = "Name one of those, or pass --no-header and number the columns from 1."
            if not file.corpus.header:
                advice = "Name one of those, or say what separates them with --delimiter."
            problem = f"there is no column {field!r}, only {list_fields(names)}."
            raise file.error(f"line {number}", f"{problem} {advice}")
    return columns
