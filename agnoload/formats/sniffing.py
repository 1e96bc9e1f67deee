"""What a file holds, told by its first bytes. `open_source` and `agnoload prepare` both ask here.

Only the kinds of text are told apart by the file's name, as their bytes often do not say.
"""

import os
import re
from dataclasses import dataclass
from typing import IO, Literal

from agnoload.files.streams import compression_of, unpacked
from agnoload.formats.records import arrayrecord, tfrecord

Format = Literal[
    "text", "csv", "tsv", "json", "jsonl",
    "Parquet", "Arrow", "TFRecord", "ArrayRecord",
    "indexed", "npy", "llm.c",
    "empty", "binary", "other",
]  # fmt: skip

HEAD_BYTES = 4096
NUMBERS_AS_TEXT = "text that holds only numbers"
LISTS_IN_A_TABLE = "a table with lists of numbers in its cells"


@dataclass(frozen=True)
class Content:
    """What a file holds.

    Attributes:
        format: "indexed" is the .idx of Megatron or fairseq, "other" is a known format that is
            not read here, and "binary" is neither text nor any known format.
        description: Words to follow "The file is". For "other" and "binary", they end in advice.
        compression: What the file is compressed with, if it is. The other fields then describe
            the bytes inside.
    """

    format: Format
    description: str
    compression: str | None = None


# Each pattern is matched at the start of the file. They are long enough that a flat file of token
# ids, which may begin with any bytes, does not match one by chance.
_SIGNATURES: dict[bytes, tuple[Format, str]] = {
    rb"MMIDIDX\0|TNTIDX\0\0": ("indexed", "a Megatron or fairseq index"),
    re.escape(arrayrecord.MAGIC): ("ArrayRecord", "ArrayRecord data"),
    rb"PAR1(\x15|.*[\0-\x08])": ("Parquet", "Parquet data"),
    rb"ARROW1\0|\xff{4}": ("Arrow", "Arrow data"),
    rb"\x93NUMPY": ("npy", "a NumPy array"),
    rb"(\x88\xd8|\xa1\xd9)\x34\x01": ("llm.c", "an llm.c file of token ids"),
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
        "a shard of a Mosaic MDS data set. Pass streaming.LocalDataset(folder) to open_source, "
        "once the shards are decompressed"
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
_TEXT_NAMES: dict[Format, str] = {
    "text": "plain text",
    "csv": "a CSV table",
    "tsv": "a TSV table",
    "json": "JSON",
    "jsonl": "JSON lines",
}
_EXTENSIONS: dict[str, Format] = {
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
_UNKNOWN = (
    "binary data that does not begin as any format that is read here. If it should be one of "
    "those, it is corrupt: copy it again. If not, leave it out"
)


def sniff(name: str, raw: IO[bytes]) -> Content:
    """Tell what a file holds. `raw` is open at its start, and is left open there.

    >>> from io import BytesIO
    >>> sniff("train", BytesIO(b'{"text": "Hello"}')).format
    'json'
    """
    head = raw.read(HEAD_BYTES)
    raw.seek(0)
    compression = compression_of(head)
    # The length of a first TFRecord may happen to look like a magic number.
    if compression is None or (head[4:8] == bytes(4) and _holds_tfrecords(head)):
        return _content(name, head, compression)
    try:
        with unpacked(raw, name) as inside:
            head = inside.read(HEAD_BYTES)
    except ValueError as error:
        damage = str(error).removeprefix(f"{name} is ").rstrip(".")
        return Content("other", damage, compression)
    raw.seek(0)
    return _content(name, head, compression)


def _content(name: str, head: bytes, compression: str | None) -> Content:
    if not head:
        return Content("empty", "empty", compression)
    for magic, (format, description) in _SIGNATURES.items():
        if re.match(magic, head, re.DOTALL):
            return Content(format, description, compression)
    for magic, description in _NOT_READ.items():
        if re.match(magic, head, re.DOTALL):
            return Content("other", description, compression)
    if _holds_tfrecords(head):
        return Content("TFRecord", "TFRecord data", compression)
    for pattern, description in _NOT_READ_BY_NAME.items():
        if re.search(pattern, name) and not _is_text(head[:16]):
            return Content("other", description, compression)
    bare = re.sub(r"(-\d+-of-\d+)?(\.(gz|bz2|xz|zstd?))?$", "", name.lower(), count=1)
    text_format = _EXTENSIONS.get(os.path.splitext(bare)[1])
    # The first cell of a table may be a web page.
    has_rows = text_format == "tsv" and all(b"\t" in line for line in head.splitlines()[:2])
    if text_format != "text" and not has_rows and _MARKUP.match(head):
        return Content("other", _IS_MARKUP, compression)
    if text_format is None and not _is_text(head):
        return Content("binary", _UNKNOWN, compression)
    # Without its zeros, the start of UTF-16 and UTF-32 looks like that of UTF-8.
    looks_like_json = _JSON_START.match(head.replace(b"\0", b""))
    text_format = text_format or ("json" if looks_like_json else "text")
    if text_format in ("text", "csv", "tsv") and _ONLY_NUMBERS.fullmatch(head):
        return Content(text_format, NUMBERS_AS_TEXT, compression)
    if text_format in ("csv", "tsv") and _LIST_IN_A_CELL.search(head):
        return Content(text_format, LISTS_IN_A_TABLE, compression)
    return Content(text_format, _TEXT_NAMES[text_format], compression)


def _holds_tfrecords(head: bytes) -> bool:
    if not re.search(rb"[\0-\x08]", head):  # So that a README needs no checksum library.
        return False
    try:
        return tfrecord.starts_a_record(head) or tfrecord.compression_of(head) is not None
    except ModuleNotFoundError:
        # A record's length has four high bytes of zero. So have int64 ids, but all of them.
        return head[4:8] == bytes(4) != head[12:16]


def _is_text(head: bytes) -> bool:
    """Text in any encoding has few control characters, unless a byte-order mark explains them."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")):
        return True
    is_utf8 = "\ufffd" not in head.decode(errors="replace")[:-1]
    controls = rb"\0" if is_utf8 else rb"[\0-\x08\x0e-\x1a]"
    return len(re.findall(controls, head)) <= len(head) // 32
