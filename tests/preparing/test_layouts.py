"""Files that are not laid out as expected are read rightly, or refused for their true cause."""

import csv
import gzip
import io
import json
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import agnoload as ag
from agnoload.preparing import Corpus, prepare
from tests.preparing.texts import command, read, write, write_lines
from tests.sources.fuzz import damaged

AB = [("a",), ("b",)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "ID,TEXT\n1,a\n2,b\n"),
        ("t.csv", "Export of 3 May\n\nid;Text\n1;a\n2;b\n"),
        ("t.csv", '"Texts, 2024",,\n,,\nid,lang,text\n1,en,a\n2,en,b\n'),
        ("t.tsv", "# made by hand\nid\ttext\n1\ta\n2\tb\n"),
        ("t.csv", "id,text\n1,a\n\ufeffid,text\n2,b\n"),
        ("t.jsonl", '{"ID": "1", "Text": "a"}\n{"ID": "2", "Text": "b"}'),
        ("t.json", json.dumps({"x1": {"text": "a", "n": 1}, "x2": {"text": "b", "n": 2}})),
        ("t.json", json.dumps({"1": {"text": "a"}, "2": {"text": "b"}}, indent=2)),
        ("t.json", json.dumps({"version": "1", "data": [{"text": "a"}, {"text": "b"}]}, indent=0)),
        ("t.json", '{"data": [\n{"text": "a"},\n{"text": "b"}]}'),
        ("t.jsonl", "".join(json.dumps({"id": 1, "text": t}, indent=1) + "\n" for t in "ab")),
        ("t.jsonl.zst", b"".join(zstandard.compress(b'{"text": "%c"}\n' % t) for t in b"ab")),
        ("t.csv", "\n" * 3000 + "text\na\nb\n"),
        ("t.csv", "sep=;" + "\n" * 3000 + "id;text\n1;a\n2;b\n"),
        ("t.csv.zstd", zstandard.compress(b"id,text\n1,a\n2,b\n")),
    ],
    ids=range(15),
)
def test_a_file_as_people_save_it_gives_the_clean_store(tmp_path, name, text):
    path = write(tmp_path / name, text)
    assert read(tmp_path, path) == AB
    assert read(tmp_path, path, text="Text" if '"Text"' in str(text) else "text") == AB


def test_what_is_passed_over_is_told(tmp_path, caplog):
    read(tmp_path, write(tmp_path / "t.csv", "Title\nid,text\n1,a\nid,text\n2,b\n"))
    assert caplog.text.count("passed over the title above line 2") == 1
    assert "passed over 1 rows that repeat the header" in caplog.text


def test_a_lone_record_is_not_taken_apart(tmp_path):
    record = {"text": "a", "links": [{"text": "b"}, {"text": "c"}]}
    assert read(tmp_path, write(tmp_path / "t.json", json.dumps(record, indent=1))) == [("a",)]


def test_a_delimiter_makes_a_table_of_plain_text(tmp_path, caplog):
    path = write(tmp_path / "t.txt", "a\tb\nc\td\n")
    assert read(tmp_path, path, delimiter="\t", header=False) == [("a", "b"), ("c", "d")]
    assert read(tmp_path, path, format="text") == [("a\tb",), ("c\td",)]
    assert not caplog.text
    with pytest.raises(ValueError, match=r"--format tsv.*--format text"):
        read(tmp_path, path)
    with pytest.raises(ValueError, match=r"--no-header cannot apply .*--format tsv"):
        read(tmp_path, path, header=False)
    assert read(tmp_path, path, header=False, format="tsv") == [("a", "b"), ("c", "d")]


def test_json_lines_under_the_name_of_plain_text_are_read_as_json(tmp_path):
    path = write_lines(tmp_path / "t.txt", [{"text": "a"}, {"text": "b"}])
    assert read(tmp_path, path) == read(tmp_path, path, format="jsonl") == AB
    assert read(tmp_path, path, format="text")[0] == ('{"text": "a"}',)
    sides = [write(tmp_path / "questions.txt", "A?\nB?\n"), path]
    assert read(tmp_path, sides, parallel=True)[0] == ("A?", '{"text": "a"}')


@pytest.mark.parametrize(
    "options", [{"delimiter": ","}, {"header": False}, {"quoting": True}, {"encoding": "cp1252"}]
)
def test_an_option_for_text_files_is_refused_for_parquet(tmp_path, options):
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=r"cannot apply to .*t.parquet, which is read as parquet"):
        read(tmp_path, tmp_path / "t.parquet", **options)


def test_parquet_that_is_compressed_whole_is_read(tmp_path):
    pq.write_table(pa.table({"text": ["a", "b"]}), tmp_path / "t")
    assert (
        read(tmp_path, write(tmp_path / "t.gz", gzip.compress((tmp_path / "t").read_bytes()))) == AB
    )


def tar():
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("0001.txt"))
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.warc.gz", gzip.compress(b"WARC/1.0\r\nWARC-Type: warcinfo\r\n\r\n"), "WARC"),
        ("t.tmx", '<?xml version="1.0"?>\n<tmx>\n', "XML"),
        ("t.tar", tar(), "tar archive"),
        ("t.dat", random.Random(0).randbytes(999), "binary data.*open_source with dtype="),
        ("t.parquet", "", "truncated or corrupt"),
        ("t.parquet", "Access denied", "truncated or corrupt"),
        ("t.jsonl", '{"text": null, "id": "x"}\n{"text": "b"}', "line 1: 'text' is null"),
        ("t.jsonl", '{"id": null}\n{"text": "b"}', "line 1: it has no text, only 'id'. Fix"),
        ("t.jsonl", '{"text": "' + "a" * 99 + '",}', "aaa\",}' is not valid JSON"),
        ("t.csv", "Title\nid,body\n1,a\n2,b\n", "is a title, name the columns with --text"),
        ("t.json", "[" * 9999, "nested too deeply"),
    ],
    ids=range(11),
)
def test_a_refusal_names_what_the_file_is(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, write(tmp_path / name, content))


def test_the_advice_for_token_ids_works(tmp_path):
    path = write_lines(tmp_path / "t.jsonl", [{"input_ids": [5, 6]}, {"input_ids": [7]}])
    for options in ({}, {"text": "input_ids"}):
        with pytest.raises(ValueError, match=r"tokenised already.*use open_source"):
            read(tmp_path, path, **options)
    assert ag.open_source(path, cache_dir=tmp_path).lengths["input_ids"].tolist() == [2, 1]


@pytest.mark.parametrize("target", ["tgt_{}", "tgt_{:02}"])
def test_sides_are_paired_only_where_their_orders_agree(tmp_path, target):
    for number in range(12):
        write(tmp_path / f"src_{number}", f"{number}")
        write(tmp_path / target.format(number), f"{number}")
    sides = [f"{tmp_path}/src_*", f"{tmp_path}/tgt_*"]
    if target == "tgt_{}":
        assert sorted(read(tmp_path, sides, parallel=True)) == sorted(
            (str(n),) * 2 for n in range(12)
        )
    else:
        with pytest.raises(ValueError, match="may not be in the same order"):
            read(tmp_path, sides, parallel=True)


def test_a_glob_reads_the_folders_that_it_matches_and_no_notes(tmp_path):
    write_lines(tmp_path / "in/a.jsonl", [{"text": "a"}])
    write(tmp_path / "in/README.md", "c"), write(tmp_path / "in/more/b.jsonl", '"b"')
    for pattern in ("*", "**", "**/*"):
        assert read(tmp_path, f"{tmp_path}/in/{pattern}") == AB
    assert read(tmp_path, f"{tmp_path}/in/*.md") == [("c",)]
    write(tmp_path / "in/notes.md", "d")
    with pytest.raises(ValueError, match=r"notes.md is plain text"):
        read(tmp_path, f"{tmp_path}/in/*")


def test_the_program_s_own_limit_for_csv_cells_stays(tmp_path):
    before = csv.field_size_limit()
    assert read(tmp_path, write(tmp_path / "t.csv", "text\n" + "x" * 200_000)) == [("x" * 200_000,)]
    assert csv.field_size_limit() == before < 200_000


CAP = """
import resource, psutil, agnoload.cli.main
cap = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
"""


@pytest.mark.parametrize(
    ("name", "start", "unit", "message"),
    [
        ("t.jsonl", b'{"text": "a", "more": [', b"[],", "line 1: it is longer than the limit"),
        ("t.json", b'[{"text": "a", "more": [', b"{},", "record 1: it is longer than the limit"),
        ("t.csv", b"id,text\n", b",,,", "line 2: it is longer than the limit"),
        ("t.txt", b"", b"a" * 99, "line 1: it is longer than the limit"),
    ],
    ids=["JSON lines", "an array", "CSV", "text"],
)
def test_a_record_that_would_fill_the_memory_is_refused(tmp_path, name, start, unit, message):
    frames = [start, *[unit * 10**6] * 20, b"[]]}\n"]
    packed = {frame: zstandard.compress(frame) for frame in set(frames)}
    path = write(tmp_path / f"{name}.zst", b"".join(map(packed.get, frames)))
    job = command(path, "-o", tmp_path / "store", "--tokenizer", "bytes", "-q", setup=CAP)
    said = job.communicate()[1]
    assert f"{name}.zst, {message}" in said and "more than 2,097,152 values" in said


def test_commas_within_a_long_text_are_not_values(tmp_path):
    text = "," * 2_200_000
    assert read(tmp_path, write_lines(tmp_path / "t.jsonl", [{"text": text}])) == [(text,)]


def texts_by_json(data):
    text = data.decode(json.detect_encoding(data))
    lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return [json.loads(line, strict=False)["text"] for line in lines if line]


def texts_by_csv(data):
    rows = csv.DictReader(io.StringIO(data.decode(json.detect_encoding(data)), newline=""))
    return [row["text"] for row in rows if row["text"] is not None and any(row.values())]


TEXTS = ["one", 'two "2", é', "", "three\nlines\n", "four"]
ROWS = io.StringIO()
csv.writer(ROWS, lineterminator="\n").writerows([("id", "text"), *enumerate(TEXTS * 3)])
SOUND = {
    "t.jsonl": ("".join(json.dumps({"text": t}) + "\n" for t in TEXTS * 3), texts_by_json),
    "t.json": (
        json.dumps([{"text": text} for text in TEXTS * 3], indent=1),
        lambda data: [record["text"] for record in json.loads(data, strict=False)],
    ),
    "t.csv": (ROWS.getvalue(), texts_by_csv),
    "t.txt": ("\n".join(TEXTS * 3), lambda data: data.decode().removesuffix("\n").split("\n")),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_damaged_file_that_is_accepted_gives_what_python_s_own_parser_finds(
    tmp_path, monkeypatch, name
):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    (sound, parse), dice, accepted = SOUND[name], random.Random(1), 0
    options = {"delimiter": ","} if name == "t.csv" else {"encoding": "utf-8"}
    for _ in range(250):
        data = bytes(damaged(sound.encode(), dice))
        try:
            found = read(tmp_path, write(tmp_path / name, data), text="text", **options)
        except ValueError as error:
            assert name in str(error)
        else:
            assert found == [(text,) for text in parse(data)], data
            accepted += 1
    assert accepted >= 5


def test_a_damaged_compressed_file_never_gives_other_texts(tmp_path):
    sound, dice = SOUND["t.jsonl"][0].encode(), random.Random(2)
    packers = [gzip.compress, zstandard.ZstdCompressor(write_checksum=True).compress]
    for pack in packers * 40:
        path = write(tmp_path / "t.jsonl.z", bytes(damaged(pack(sound), dice)))
        try:
            store = prepare(
                Corpus(path, format="jsonl"), tmp_path / "s", tokenizer="bytes", overwrite=True
            )
        except ValueError as error:
            assert path.name in str(error)
        else:
            assert [bytes(example["tokens"]).decode() for example in store] == TEXTS * 3


def test_sides_that_each_lack_a_file_of_the_others_are_refused(tmp_path):
    for name in ("en/europarl", "en/news", "de/news", "de/ted"):
        write(tmp_path / f"{name}.txt", name)
    with pytest.raises(ValueError, match=r"europarl.txt would be paired with .*news.txt"):
        read(tmp_path, [tmp_path / "en", tmp_path / "de"], parallel=True)


def test_a_glob_that_ends_in_a_slash_reads_only_folders(tmp_path):
    for name in ("top", "x/a", "y/deep/b"):
        write(tmp_path / "in" / f"{name}.txt", name[-1])
    assert read(tmp_path, f"{tmp_path}/in/*/") == AB
    assert read(tmp_path, f"{tmp_path}/in/**/") == [("p",), *AB]


def test_a_store_among_the_text_is_named(tmp_path):
    write(tmp_path / "a.txt", "a\nb\n")
    assert read(tmp_path, tmp_path / "a.txt") == AB
    write(tmp_path / "in" / "a.txt", "a\nb\n")
    (tmp_path / "store").rename(tmp_path / "in" / "store")
    with pytest.raises(ValueError, match=r"holds the data set .*store, among other things"):
        read(tmp_path, tmp_path / "in")
    assert read(tmp_path, tmp_path / "in/**/*.txt") == AB


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_encoding_that_contradicts_a_byte_order_mark_is_refused(tmp_path, encoding):
    path = write(tmp_path / "t.txt", "Grüß".encode(encoding))
    with pytest.raises(ValueError, match="Unicode and not cp1252"):
        read(tmp_path, path, encoding="cp1252")
    assert read(tmp_path, path) == read(tmp_path, path, encoding=encoding) == [("Grüß",)]


def test_rows_that_end_in_cr_around_cells_with_newlines_get_advice_that_works(tmp_path):
    text = 'id,text\r1,"a\nb"\r2,c\r'
    with pytest.raises(ValueError, match=r"rows end with CR alone.*tr '\\r' '\\n'"):
        read(tmp_path, write(tmp_path / "t.csv", text))
    assert read(tmp_path, write(tmp_path / "t.csv", text.replace("\r", "\n"))) == [
        ("a\nb",),
        ("c",),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('id\ttext\r\n1\t"a\nb"\r\n2\tc\r\n'.encode("utf-16"), "--format tsv"),
        ("1 2 3\n4 5\n", "holds only numbers"),
    ],
)
def test_plain_text_that_may_be_something_else_is_asked_about(tmp_path, text, message):
    assert read(tmp_path, write(tmp_path / "t.txt", text), format="text")
    with pytest.raises(ValueError, match=f"{message}.*--format text"):
        read(tmp_path, tmp_path / "t.txt")


def test_checksums_and_scripts_are_not_read_as_text(tmp_path):
    for name in ("MD5SUMS", "LICENSE-MIT", "README.txt", "a.txt", "a.txt.sha256"):
        write(tmp_path / "in" / name, name[0])
    assert read(tmp_path, tmp_path / "in") == read(tmp_path, tmp_path / "in/*.txt") == [("a",)]
    write(tmp_path / "in/get.sh", "g")
    with pytest.raises(ValueError, match=r"get.sh is a script"):  # It may be a corpus of code.
        read(tmp_path, tmp_path / "in")
    each = [tmp_path / "in/*.txt", tmp_path / "in/*.sh"]
    assert read(tmp_path, each, parallel=False) == [("a",), ("g",)]
    (tmp_path / "in/a.txt").unlink()
    write_lines(tmp_path / "in/license.jsonl", [{"text": "a"}, {"text": "b"}])
    assert read(tmp_path, tmp_path / "in") == AB


def test_text_that_begins_like_a_compressed_file_is_text(tmp_path):
    assert read(tmp_path, write(tmp_path / "t.txt", "BZh9 is a code\n")) == [("BZh9 is a code",)]
