"""How a table is laid out: where its header is, what separates its columns, and which is which."""

import importlib.util
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from agnoload.preparing.inputs.fields import list_fields
from agnoload.preparing.inputs.input_file import InputFile

log = logging.getLogger(__name__)

DELIMITERS = ("\t", ",", ";", "|")
MAX_TITLE_LINES = 30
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


def find_delimiter(file: InputFile, sample: list[Line], fields: Sequence[str]) -> str:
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


def from_header(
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


def find_columns(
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
