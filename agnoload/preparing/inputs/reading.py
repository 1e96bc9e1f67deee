"""From files to records: which reader takes which format, and which options it can use."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from agnoload.formats.sniffing import NUMBERS_AS_TEXT
from agnoload.preparing.inputs.containers import read_container
from agnoload.preparing.inputs.fields import Records, list_fields
from agnoload.preparing.inputs.finding import Part
from agnoload.preparing.inputs.input_file import TEXT_FORMATS, InputFile
from agnoload.preparing.inputs.json_files import JSON_OBJECT, read_json
from agnoload.preparing.inputs.lines import read_parallel
from agnoload.preparing.inputs.tables import read_table

log = logging.getLogger(__name__)


def read_part(
    part: Part, fields: Sequence[str], optional: Sequence[str] = ()
) -> Generator[Records, None, None]:
    """The records of a part, with `fields` and any `optional` ones. No fields means all of them."""
    file = part[0]
    try:
        if part[1:] or file.format == "text":
            yield from _read_plain_text(part, fields)
        elif file.format in ("csv", "tsv"):
            yield from read_table(file, fields, optional)
        elif file.format in ("json", "jsonl"):
            yield from read_json(file, fields)
        else:
            yield from read_container(file, fields, optional)
    except MemoryError:
        raise MemoryError(
            f"There is not enough memory to read {file.path}, within its first "
            f"{file.bytes_read:,} bytes. A record may be huge: a lower --max-record-bytes finds it."
        ) from None


def first_records(parts: Sequence[Part], fields: Sequence[str], *optional: str) -> Records:
    """The first records of a corpus, of which there is at least one."""
    for part in parts:
        with closing(read_part(part, fields, optional)) as reader:
            if found := next((records for records in reader if records.numbers), None):
                return found
    raise nothing_found(parts)


def nothing_found(parts: Sequence[Part]) -> ValueError:
    others = f" or the {len(parts) - 1} other files" if parts[1:] else ""
    return ValueError(
        f"There are no examples in {parts[0][0].path}{others}. Check the path, and that the "
        "export or download finished."
    )


def fields_of_plain_text(part: Part) -> list[str]:
    return [str(number + 1) for number in range(len(part))] if part[1:] else ["text"]


def _read_plain_text(part: Part, fields: Sequence[str]) -> Iterator[Records]:
    for side in part:
        if side.format != "text":
            raise ValueError(
                f"--parallel pairs plain text, and {side.path} seems to be {side.format}. Name its "
                "fields with --text, or pass --format text if each line is one text."
            )
    names = fields_of_plain_text(part)
    for field in fields:
        if field not in names:
            raise ValueError(
                f"{part[0].path} is read as plain text, which has no field {field!r}, only "
                f"{list_fields(names)}. If it is a table or JSON, say so with --format."
            )
    first = 1
    for sides in read_parallel(part):
        if first == 1 and fields and not part[1:]:
            _warn_if_not_plain(part[0], sides[0][:100])
        numbers = range(first, first := first + len(sides[0]))
        yield Records(part[0], "line", numbers, columns=dict(zip(names, sides, strict=True)))


def _warn_if_not_plain(file: InputFile, lines: list[str]) -> None:
    """A file called .txt is plain text by its name, but people save anything under that name."""
    if file.corpus.format is not None:
        return
    tabs = [line.strip().count("\t") for line in lines if line]
    # A cell in quotes may hold line ends, and then only some lines have all the tabs of a row.
    is_quoted = any('\t"' in line for line in lines)
    is_even = any(tabs[:1]) and tabs.count(tabs[0]) > (
        len(tabs) // 2 if is_quoted else len(tabs) - 1
    )
    if file.content.description == NUMBERS_AS_TEXT:
        log.warning(
            "%s holds only numbers, which are tokenised as text. If they are token ids already, "
            "use open_source. If not, pass --format text.",
            file.path,
        )
    if all(JSON_OBJECT.match(line) for line in lines[:10]):
        kind, way = "JSON", "--format jsonl"
    elif is_even and lines[1:]:
        kind, way = "columns with tabs between them", "--format tsv"
    else:
        return
    log.warning(
        "%s seems to hold %s, and each whole line is taken for one text. Pass %s to read its "
        "fields, or --format text if this is what you want.",
        *(file.path, kind, way),
    )


def check_options_apply(parts: Sequence[Part]) -> None:
    """Refuse an option that applies to none of the files, and warn of one that is needless."""
    first = parts[0][0]
    corpus, tables = first.corpus, ("csv", "tsv")
    if corpus.parallel is False and not any(file.format == "text" for (file,) in parts):
        log.warning(
            "--no-parallel has no effect, since only plain text is ever paired, and %s is %s. "
            "Leave it out.",
            *(first.path, _kind_of(first)),
        )
    for flag, is_given, formats in [
        ("--delimiter", corpus.delimiter is not None, tables),
        ("--no-header", not corpus.header, tables),
        ("--quoting" if corpus.quoting else "--no-quoting", corpus.quoting is not None, tables),
        ("--encoding", corpus.encoding is not None, TEXT_FORMATS),
        ("--format", corpus.format is not None, (corpus.format,)),
    ]:
        if is_given and not any(file.format in formats for part in parts for file in part):
            is_open = formats == tables and first.format == "text" and not corpus.parallel
            raise ValueError(
                f"{flag} cannot apply to {first.path}, which is {_kind_of(first)}. Leave it out"
                + (", or pass --format tsv or --format csv to read a table." if is_open else ".")
            )


def _kind_of(file: InputFile) -> str:
    if file.is_data_set:
        return "a data set"
    return file.content.description if file.format == "source" else f"read as {file.format}"
