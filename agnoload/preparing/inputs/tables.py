"""CSV and TSV, as spreadsheets, data frames and `paste` write them."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter

from agnoload.preparing.inputs.fields import Records
from agnoload.preparing.inputs.input_file import InputFile
from agnoload.preparing.inputs.lines import READ_BYTES, read_lines
from agnoload.preparing.inputs.table_layout import (
    DELIMITERS,
    Line,
    Row,
    csv,
    find_columns,
    find_delimiter,
    from_header,
)

log = logging.getLogger(__name__)

SAMPLE_LINES = 2000
WRAPPED = re.compile(r'"[^"]*(""[^"]*)*"')
# Many at a time, since Python for each line would keep a fast tokeniser waiting.
Lines = tuple[int, list[str]]
"""Consecutive lines, and the number of the first."""
Rows = tuple[Sequence[int], list[list[str]]]
"""Rows, and the line on which each begins."""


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
        sample = from_header(file, sample, fields, delimiter)
    delimiter = delimiter or find_delimiter(file, sample, fields)
    rows = _rows(file, _from_line(sample[0][0], lines), delimiter, sample[0][1])
    numbers, values = next(rows)
    number, first = numbers[0], values[0]
    names = [str(place + 1) for place in range(len(first))]
    if file.corpus.header:
        names, numbers, values = first, numbers[1:], values[1:]
    places = find_columns(file, (number, names), fields, optional)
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
                    f"it has {len(row)} columns, and the first line has {width}. A text that holds "
                    f"{delimiter!r} must be in quotes: mend the line, or check --delimiter and "
                    "--quoting.",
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
            f"the quotes do not add up ({error}). Mend the line, or pass --no-quoting if quotes "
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
