"""The table of formats, and how a file's format is told. All that reads files asks here.

A format is told by a file's first bytes. Only the kinds of text also go by the file's name, as
their bytes often do not say.
"""

import os
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import IO

from agnoload.files.locations import Location
from agnoload.files.streams import compression_of, unpacked
from agnoload.formats.arrow import open_arrow, open_parquet
from agnoload.formats.flat import open_flat
from agnoload.formats.format import HEAD_BYTES, Content, Format, Look
from agnoload.formats.jsonl.reader import open_json
from agnoload.formats.mds import is_mds, open_mds
from agnoload.formats.megatron import open_indexed
from agnoload.formats.records import arrayrecord, tfds, tfrecord
from agnoload.formats.records.reader import open_array_records, open_tfrecords
from agnoload.formats.store.manifest import FILE_NAME
from agnoload.formats.store.reader import is_store, open_stores

COMPRESSED = r"(\.(gz|bz2|xz|zstd?))?"
"""A pattern for the ending that a compressed file may have."""


def _starts(pattern: bytes) -> Callable[[bytes], object]:
    """Make it so long that a flat file of ids, which may start with any bytes, does not match."""
    return re.compile(pattern, re.DOTALL).match


def _is_arrow(head: bytes) -> bool:
    """A stream from before Arrow 0.15 has no marker. It starts with the message for its schema."""
    if re.match(rb"ARROW1\0|\xff{4}", head):
        return True
    try:  # The message's size, and then a flatbuffer, whose table says where its fields are.
        size, root = struct.unpack_from("<iI", head)
        (back,) = struct.unpack_from("<i", head, table := 4 + root)
        slots, _, version, kind = struct.unpack_from("<4H", head, table - back)
        is_laid_out = size % 4 == 0 and 0 < back < root < min(size, 64) and slots in (10, 12, 14)
        return is_laid_out and head[table + version] in (3, 4) and head[table + kind] == 1
    except (struct.error, IndexError):
        return False


def _holds_tfrecords(head: bytes) -> bool:
    if not re.search(rb"[\0-\x08]", head):  # So that a README needs no checksum library.
        return False
    try:
        return tfrecord.starts_a_record(head) or tfrecord.compression_of(head) is not None
    except ModuleNotFoundError:
        # A record's length has four high bytes of zero. So have int64 ids, but all of them.
        return head[4:8] == bytes(4) != head[12:16]


def _is_store(folder: Location) -> bool:
    if isinstance(folder, Location):
        return is_store(folder)
    return any(FILE_NAME.fullmatch(path.name) for path in folder.iterdir())  # One of Beam's.


FORMATS = {
    "store": Format("a store", open_stores, is_folder=_is_store),
    "TFDS": Format("a TFDS data set", tfds.open_folder, is_folder=tfds.is_tfds_folder),
    "MDS": Format("a Mosaic MDS data set", open_mds, is_folder=is_mds),
    "indexed": Format(
        "a Megatron or fairseq index", open_indexed, _starts(rb"MMIDIDX\0|TNTIDX\0\0")
    ),
    "ArrayRecord": Format(
        "ArrayRecord data", open_array_records, _starts(re.escape(arrayrecord.MAGIC))
    ),
    "Parquet": Format("Parquet data", open_parquet, _starts(rb"PAR1(\x15|.*[\0-\x08])")),
    "Arrow": Format("Arrow data", open_arrow, _is_arrow),
    "npy": Format("a NumPy array", open_flat, _starts(rb"\x93NUMPY")),
    "llm.c": Format(
        "an llm.c file of token ids", open_flat, _starts(rb"(\x88\xd8|\xa1\xd9)\x34\x01")
    ),
    "TFRecord": Format("TFRecord data", open_tfrecords, _holds_tfrecords),
    # These have no signature. `_content` tells them apart.
    "json": Format("JSON", open_json),
    "jsonl": Format("JSON lines", open_json),
    "csv": Format("a CSV table"),
    "tsv": Format("a TSV table"),
    "text": Format("plain text"),
    "binary": Format(
        "binary data that does not begin as any format that is read here. If it should be one of "
        "those, it is corrupt: copy it again. If not, leave it out"
    ),
}

_AS_JSON = "Save its records as JSON lines or Parquet"
_NOT_READ = {
    rb"version https://git-lfs": (
        "a Git LFS pointer, and not the data. Fetch those with: git lfs pull"
    ),
    rb"PK\x03\x04.{26}[^/]*/data\.pkl|\x80\x02\x8a\x0a": (
        "a file from torch.save, which is a pickle, and those are never loaded. If you trust it, "
        "load it yourself and pass the list of its examples to open_source"
    ),
    rb"PK\x03\x04.{26}[\w./-]+\.npy": (
        "a zip archive of NumPy arrays. Unpack it, and name the .npy files"
    ),
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as CSV or as plain text",
    rb".{257}ustar[\0 ]": (
        "a tar archive. Unpack it. If it is a WebDataset shard, pass datasets.load_dataset("
        "'webdataset', data_files=path, split='train') to open_source instead"
    ),
    rb"7z\xbc\xaf|Rar!\x1a\x07|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 archive. Unpack it",
    rb"\x80[\x02-\x05](\x95.{4}\0{4}|c[\w.]+\n|[]})(](q[\0\1]|\x94))": (
        f"a pickle, and those are never loaded. {_AS_JSON}"
    ),
    rb"\x93NUMPY.{4,6}\{[^\n]*'\|O'": (
        "a NumPy array of pickled objects, like NeMo's packed files, and pickles are never loaded. "
        "If you trust it, pass list(numpy.load(path, allow_pickle=True)) to open_source"
    ),
    rb"WARC/[01]\.\d+\r?\n": (
        "a WARC web archive, whose lines are headers and pages and not examples. Extract the text "
        "of each page, with warcio say, and save those as JSON lines"
    ),
    rb"%PDF-\d\.\d+ *[\r\n%]": "a PDF document. Extract its text, and save that as plain text",
    rb"\x89HDF\r\n": "an HDF5 file. Pass an array of it, h5py.File(path)[name], to open_source",
    rb"SQLite format 3\0": f"an SQLite database. {_AS_JSON}",
    rb"Obj\x01.{1,3}avro\.": f"an Avro file. {_AS_JSON}",
    rb"ORC(?=.*[\0-\x08])[\0-\x11]": (
        "an ORC file. Pass pyarrow.orc.read_table(path) to open_source"
    ),
    rb"FEA1\0": "a Feather file of version 1. Pass pyarrow.feather.read_table(path) to open_source",
    rb"HUFFIDX\0": "fairseq's Huffman-coded index. Preprocess again with --dataset-impl mmap",
    rb"\x8a\xd8\x34\x01": "an llm.c file of multiple-choice questions, not of text. Leave it out",
    rb'.{4}\0{4}\{"[^"]*": ?\{"(dtype|format)"': f"a safetensors file. {_AS_JSON}",
    rb"RIFF.{4}(WAVE|WEBP)|fLaC[\0\x80]|OggS\0|ID3[\2-\4]\0|\x89PNG|\xff\xd8\xff[\xe0\xe1]": (
        "a sound or an image. List such files in JSON lines, and load each with transform="
    ),
}
# These formats have no signature.
_NOT_READ_BY_NAME = {
    r"\.mds(\.\w+)?$": (
        "a shard of a Mosaic MDS data set. Name the folder that holds its index.json. If "
        "that file is missing or corrupt, copy it again"
    ),
    r"(^|/)chunk-\d+-\d+(\.\w+)?\.bin$": (
        "a chunk of a LitData data set. Pass litdata.StreamingDataset(folder) to write_store"
    ),
}
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(\?xml\s|!doctype html|html[\s>]|mediawiki\s)", re.I)
_IS_MARKUP = (
    "an XML or HTML document, whose lines are markup and not examples. If it should be data, a "
    "download failed. If not, extract its texts and save those as JSON lines"
)
_EXTENSIONS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".txt": "text",
}
_JSON_START = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_ONLY_NUMBERS = re.compile(rb"[][\s]*\d[][\d\s,]*")
_LIST_IN_A_CELL = re.compile(rb'(^|[\t,;])"?\[ *-?\d+([ ,]+-?\d+)+', re.MULTILINE)
_PASS_DTYPE = (
    "If it is a flat file of token ids, pass dtype=, which is never guessed: 'uint16' for nanoGPT "
    "and for most vocabularies of up to 65,536 ids, and else usually 'uint32'"
)


def sniff(name: str, raw: IO[bytes]) -> Content:
    """Tell what a file holds. `raw` is open at its start.

    >>> from io import BytesIO
    >>> sniff("train", BytesIO(b'{"text": "Hello"}')).format
    'json'
    """
    head = raw.read(HEAD_BYTES)
    raw.seek(0)
    compression = compression_of(head)
    # The length of a first TFRecord may happen to look like a magic number.
    if compression and not (head[4:8] == bytes(4) and _holds_tfrecords(head)):
        try:
            with unpacked(raw, name) as inside:
                head = inside.read(HEAD_BYTES)
        except ValueError as error:
            return Content("other", str(error).removeprefix(f"{name} is ").rstrip("."), compression)
    return replace(_content(name, head), compression=compression)


def _content(name: str, head: bytes) -> Content:
    if not head:
        return Content("empty", "empty")
    for magic, description in _NOT_READ.items():
        if re.match(magic, head, re.DOTALL):
            return Content("other", description)
    for format, entry in FORMATS.items():
        if entry.matches and entry.matches(head):
            return Content(format, entry.description)
    for pattern, description in _NOT_READ_BY_NAME.items():
        if re.search(pattern, name) and not _is_text(head[:16]):
            return Content("other", description)
    named = text_format_of(name)
    # The first cell of a table may be a web page.
    has_rows = named == "tsv" and all(b"\t" in line for line in head.splitlines()[:2])
    if named != "text" and not has_rows and _MARKUP.match(head):
        return Content("other", _IS_MARKUP)
    if named is None and not _is_text(head):
        format = "binary"
    # Without its zeros, the start of UTF-16 and UTF-32 looks like that of UTF-8.
    elif named in (None, "text") and _JSON_START.match(head.replace(b"\0", b"")):
        format = "json"
    else:
        format = named or "text"
    return Content(format, FORMATS[format].description, looks_like=_look_of(format, head))


def text_format_of(name: str) -> str | None:
    """The kind of text that a file's name gives, if any.

    >>> text_format_of("part.JSONL-00000-of-00008.gz"), text_format_of("train.en")
    ('jsonl', None)
    """
    bare = re.sub(rf"(-\d+-of-\d+)?{COMPRESSED}$", "", name.lower(), count=1)
    return _EXTENSIONS.get(os.path.splitext(bare)[1])


def _look_of(format: str, head: bytes) -> Look | None:
    if format in ("json", "jsonl"):
        is_whole = len(head) < HEAD_BYTES or re.match(rb"\s*\{\s*\n", head)
        if format == "json" and is_whole and re.findall(rb"(?m)^[\[{]", head) == [b"{"]:
            return "object"
        return "lists" if re.search(rb'(^|":)\s*\[\s*-?\d+\s*[,\]]', head) else None
    if b"\1" in head and not head.strip(b"\0\1"):
        return "mask"
    if _ONLY_NUMBERS.fullmatch(head):
        return "numbers"
    return "lists" if format in ("csv", "tsv") and _LIST_IN_A_CELL.search(head) else None


def _is_text(head: bytes) -> bool:
    """Text in any encoding has few control characters, unless a byte-order mark explains them."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")):
        return True
    is_utf8 = "\ufffd" not in head.decode(errors="replace")[:-1]
    controls = rb"\0" if is_utf8 else rb"[\0-\x08\x0e-\x1a]"
    return len(re.findall(controls, head)) <= len(head) // 32


def unreadable(path: Location, content: Content) -> ValueError:
    """The error for a file that `open_source` cannot read. It says what it is, and what to do."""
    if content.format == "empty":
        cause = (
            "is empty, as after a failed copy. Copy it or write it again. If it is meant to hold "
            "nothing, delete it, or name the other files with a glob or a list"
        )
    elif content.format == "other":
        cause = f"is {content.description}"
    elif content.compression and content.format not in ("text", "csv", "tsv"):
        what = "binary data" if content.format == "binary" else content.description
        cause = (
            f"is {what} compressed with {content.compression}, which has no random access. "
            "Decompress it"
        )
    elif content.looks_like == "numbers":
        cause = (
            "is text that holds only numbers. If each line holds the ids of an example, pass "
            "[list(map(int, re.findall('[0-9]+', line))) for line in file] to open_source"
        )
    elif content.looks_like == "lists":
        cause = (
            "is a table with lists of numbers in its cells. If those are token ids, pass "
            "[list(map(int, re.findall('-?[0-9]+', row[name]))) for row in csv.DictReader(file)] "
            "to open_source, with the name of their column. To tokenise a column of text, use "
            "`agnoload prepare`"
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
