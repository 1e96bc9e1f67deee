"""Text files as they really come give the same store as clean ones, or an error that helps."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agnoload.preparing import Corpus, prepare
from tests.preparing.texts import PAIRS, contents, read, write
from tests.sources.fuzz import damaged

FIELDS = {"text": ["en", "de"]}
RECORDS = [{"id": n, "en": en, "de": de} for n, (en, de) in enumerate(PAIRS)]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


CLEAN = {
    "pairs.csv": table([("en", "de"), *PAIRS]),
    "pairs.tsv": "".join(f"{en}\t{de}\n" for en, de in [("en", "de"), *PAIRS]),
    "pairs.jsonl": "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in RECORDS),
    "pairs.json": json.dumps(RECORDS, indent=1) + "\n",
}
SAVED = {
    "clean": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "gzip in two members": lambda t: gzip.compress(t[:9].encode()) + gzip.compress(t[9:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz of UTF-16": lambda text: lzma.compress(text.encode("utf-16"), preset=0),
}


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(params=[17, 2**19], ids=["tiny reads", "usual reads"])
def any_read_size(request, monkeypatch):
    monkeypatch.setattr("agnoload.preparing.inputs.files.READ_BYTES", request.param)
    monkeypatch.setattr("agnoload.preparing.inputs.records.READ_BYTES", request.param)


@pytest.mark.parametrize("saved", SAVED)
def test_every_format_saved_in_any_way_gives_the_same_store(tmp_path, any_read_size, saved):
    folder, stores = tmp_path / "Müller's files [2]", []
    for name, text in CLEAN.items():
        assert read(tmp_path, write(folder / name, SAVED[saved](text)), **FIELDS) == PAIRS
        stores.append(contents(tmp_path / "store"))
    english = write(folder / "t.en", SAVED[saved]("".join(f"{en}\n" for en, _ in PAIRS)))
    german = write(folder / "t.de", "".join(f"{de}\n" for _, de in PAIRS))
    assert read(tmp_path, [english, german], parallel=True) == PAIRS
    assert stores == [contents(tmp_path / "store")] * len(CLEAN)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("semicolons.csv", table([("en", "de"), *PAIRS], delimiter=";")),
        ("excel.csv", "sep=|\n" + table([("en", "de"), *PAIRS], delimiter="|")),
        ("CAPITALS.CSV", table([(" EN", "De ", ""), *((*p, "") for p in PAIRS)]) + ",,\n,,\n"),
        ("all.csv", table([("en", "de"), *PAIRS], quoting=csv.QUOTE_ALL).replace('","', '", "')),
        ("mac.csv", CLEAN["pairs.csv"].replace("\n", "\r")),
        ("gaps.csv", "\n" + CLEAN["pairs.csv"].replace("\n", "\n\n  \n")),
        ("pandas.tsv", table([("en", "de"), *PAIRS], delimiter="\t")),
        ("all.tsv", table([("en", "de"), *PAIRS], delimiter="\t", quoting=csv.QUOTE_ALL)),
        ("gaps.jsonl", "\n" + CLEAN["pairs.jsonl"].replace("\n", " \n\n \t\n")),
        ("joined.jsonl", CLEAN["pairs.jsonl"].replace("\n", "\n\ufeff")),
        ("lines.json", CLEAN["pairs.jsonl"]),
        ("array.jsonl", json.dumps(RECORDS)),
        ("no-extension", CLEAN["pairs.jsonl"]),
        ("wide", CLEAN["pairs.jsonl"].encode("utf-16")),
        ("part.jsonl-00000-of-00001.gz", gzip.compress(CLEAN["pairs.jsonl"].encode())),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_dialects_are_told_from_the_content(tmp_path, name, text):
    assert read(tmp_path, write(tmp_path / name, text), **FIELDS) == PAIRS


@pytest.mark.parametrize("encoding", ["cp1252", "shift_jis", "utf-16-le"])
def test_another_encoding_can_be_named(tmp_path, any_read_size, encoding):
    text = "日本語" if encoding == "shift_jis" else "café „süß“ €"
    for name, content in [("t.txt", text), ("t.csv", f"text\n{text}"), ("t.json", f'["{text}"]')]:
        path = write(tmp_path / name, content.encode(encoding))
        assert read(tmp_path, path, encoding=encoding) == [(text,)]
    with_mark = write(tmp_path / "t.csv", "text\na".encode("utf-8-sig"))
    assert read(tmp_path, with_mark, encoding="utf-8") == [("a",)]
    with pytest.raises(ValueError, match="no text encoding 'rot13'"):
        read(tmp_path, path, encoding="rot13")


def test_an_array_may_hold_whatever_python_s_json_module_writes(tmp_path):
    records = [{"text": "a", "score": float("nan"), "hash": 2**70}]
    assert read(tmp_path, write(tmp_path / "t.json", json.dumps(records))) == [("a",)]
    with pytest.raises(ValueError, match="record 1: 'text' is not valid UTF-8"):
        read(tmp_path, write(tmp_path / "t.json", json.dumps(["half a pair: \ud83d"])))


def test_only_a_newline_ends_a_line_and_an_empty_line_stays_a_pair(tmp_path, any_read_size, caplog):
    english = write(tmp_path / "t.en", "a\rb\n\nc\u2028d\x85e\x1c\n\r\n")
    german = write(tmp_path / "t.de", "1\n2\n\n4")
    pairs = [("a\rb", "1"), ("", "2"), ("c\u2028d\x85e\x1c", ""), ("", "4")]
    assert read(tmp_path, [english, german], parallel=True) == pairs
    assert "Blank texts are kept as examples, and there are 3" in caplog.text


TEXTS = st.text(st.sampled_from('ab "\t\n,;é\\]'), min_size=1)


@settings(max_examples=60)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1), st.sampled_from(",;\t"))
def test_what_a_csv_or_json_writer_wrote_is_never_misread(tmp_path, monkeypatch, pairs, delimiter):
    monkeypatch.setattr("agnoload.preparing.inputs.files.READ_BYTES", 11)
    array = write(tmp_path / "t.json", json.dumps([{"en": en, "de": de} for en, de in pairs]))
    assert read(tmp_path, array, **FIELDS) == pairs
    path = write(tmp_path / "t.csv", table([("en", "de"), *pairs], delimiter=delimiter))
    assert read(tmp_path, path, **FIELDS, quoting=True) == pairs
    try:
        assert read(tmp_path, path, **FIELDS) == pairs
    except ValueError as error:
        assert delimiter == "\t" and "--quoting" in str(error)


@pytest.mark.parametrize(
    "rows",
    [
        [('"Opens', "a"), ('closes"', "b")],
        [('"Stop."', '"Halt."'), ("Go", "Los")],
        [("x", "y")] * 3000 + [('"never closed', "a\rb"), ("", "")],
    ],
)
def test_quotes_in_a_plain_tsv_are_text(tmp_path, rows):
    path = write(tmp_path / "t.tsv", "".join(f"{en}\t{de}\n" for en, de in rows))
    assert read(tmp_path, path, header=False) == rows


def test_quotes_that_could_be_either_are_asked_about(tmp_path):
    path = write(tmp_path / "t.tsv", 'en\tde\nHi\tHi\n"Yes, sir."\tJawohl\n')
    with pytest.raises(ValueError, match=r"t.tsv, line 3: .*--quoting.*--no-quoting"):
        read(tmp_path, path, **FIELDS)
    assert read(tmp_path, path, **FIELDS, quoting=True)[1] == ("Yes, sir.", "Jawohl")
    assert read(tmp_path, path, **FIELDS, quoting=False)[1] == ('"Yes, sir."', "Jawohl")


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("t.txt", "a\tb\n{}\n", {}, [("a\tb",), ("{}",)]),
        ("t.jsonl", '{"url": "u", "text": "a"}', {}, [("a",)]),
        ("t.jsonl", '{"targets": "b", "inputs": "a"}', {}, [("a", "b")]),
        ("t.jsonl", '{"doc": {"body": "a"}}', {}, [("a",)]),
        ("t.jsonl", '"a"\n"b"', {}, [("a",), ("b",)]),
        ("t.jsonl", '["a", "b"]\n["c", "d"]', {}, [("a", "b"), ("c", "d")]),
        ("t.jsonl", '[{"c": "a"}]\n[{"c": "b"}]', {"text": "1.c"}, [("a",), ("b",)]),
        ("t.json", '["a", "b"]', {}, [("a",), ("b",)]),
        ("t.jsonl", '{"m": [{"c": "a"}, {"c": "b"}]}', {"text": ["m.2.c", "m/1/c"]}, [("b", "a")]),
        ("t.csv", "id,text\n1," + "x" * 200_000, {}, [("x" * 200_000,)]),
        ("t.csv", "a, b;c\nd;e", {"header": False}, [("a, b", "c"), ("d", "e")]),
        ("t.dat", "a:b", {"format": "csv", "delimiter": ":", "header": False}, [("a", "b")]),
        ("t.csv", "a,b", {"format": "text"}, [("a,b",)]),
    ],
    ids=range(13),
)
def test_fields_are_found_or_can_be_named(tmp_path, name, text, options, expected):
    assert read(tmp_path, write(tmp_path / name, text), **options) == expected


def test_globs_and_folders_are_sorted_and_lists_keep_their_order(tmp_path):
    for name in ("b.en", "a.en", "b.de", "a.de", "README.md", ".hidden"):
        write(tmp_path / "in" / name, name)
    write(tmp_path / "in/c.en", ""), write(tmp_path / "in/c.de", "")
    sides = [f"{tmp_path}/in/*.en", f"{tmp_path}/in/*.de"]
    assert read(tmp_path, sides, parallel=True) == [("a.en", "a.de"), ("b.en", "b.de")]
    assert read(tmp_path, sides, parallel=False) == [("a.en",), ("b.en",), ("a.de",), ("b.de",)]
    with pytest.raises(ValueError, match=r"a\.de and .*a\.en may be the two sides"):
        read(tmp_path, tmp_path / "in")
    in_turn = read(tmp_path, tmp_path / "in", parallel=False)
    assert in_turn == [("a.de",), ("a.en",), ("b.de",), ("b.en",)]
    assert read(tmp_path, tmp_path.glob("in/*.de")) == [("a.de",), ("b.de",)]
    with pytest.raises(ValueError, match=r"a\.en is named twice"):
        read(tmp_path, [*sides, tmp_path / "in/a.en"])
    with pytest.raises(ValueError, match=r"matches 3 and .* matches 1"):
        read(tmp_path, [sides[0], tmp_path / "in/a.de"], parallel=True)


def test_the_splits_in_a_folder_are_not_joined(tmp_path):
    for name in ("train-0.txt", "train-1.txt", "test-0.txt"):
        write(tmp_path / "in" / name, name)
    with pytest.raises(ValueError, match="not all of one split"):
        read(tmp_path, tmp_path / "in")
    assert read(tmp_path, tmp_path / "in", split="train") == [("train-0.txt",), ("train-1.txt",)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.md", "Scraped in May", "notes.md is plain text and .*a.jsonl is not"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}'), "a.jsonl seems to be .*gz .*unpacked"),
        ("a.csv", "text\na", "a.csv seems to be .*a.jsonl saved again or unpacked"),
        ("a-00000-of-00001.jsonl", '{"text": "a"}', "cut into other shards"),
        ("b-00000-of-00002.jsonl", '{"text": "b"}', "Only 1 of the 2 shards"),
    ],
    ids=["notes", "a packed copy", "another format", "other shards", "a missing shard"],
)
def test_a_folder_that_holds_more_or_less_than_the_data_is_refused(
    tmp_path, name, content, message
):
    data = write(tmp_path / "in/a.jsonl", '{"text": "a"}')
    write(tmp_path / "in/empty", "")
    assert read(tmp_path, data.parent) == [("a",)]
    other = write(tmp_path / "in" / name, content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path, data.parent)
    assert len(read(tmp_path, [data, other], text="text")) == 2


GOOD = '{"en": "a", "de": "b"}\n'
LIMIT = {"max_record_bytes": 50}


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("t.txt", b"a\nb\n" * 9 + b"caf\xe9\n", {}, "line 19: invalid UTF-8 .*0xe9.*--encoding"),
        ("t.txt", "a\nb\n".encode("utf-16")[:-1], {}, "line 2: invalid UTF-16"),
        ("t.txt", "a\rb\rc\r", {}, "CR alone"),
        ("t.txt", "", {}, "no examples in"),
        ("t.txt", "a\tb", FIELDS, "plain text.*no field 'en'.*--format"),
        ("t.txt", "a\n" + "é" * 26 + "\n", LIMIT, "line 2: .*limit of 50 bytes.*--max-record"),
        ("t.txt.gz", gzip.compress(b"a\n" * 99)[:-9], {}, "truncated or corrupt"),
        ("t.txt.gz", gzip.compress(b"a\n")[:-8] + bytes(8), {}, "truncated or corrupt"),
        ("t.xlsx", b"PK\x03\x04....", {}, "zip archive or a spreadsheet"),
        ("t.pkl", b"\x80\x04cos\nsystem\n", {}, "pickle, and those are never loaded"),
        ("t.txt.gz", "version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
        ("t.json", '{"text": {"0": "a", "1": "b"}}', {}, "one object.*orient='records'"),
        ("t.jsonl", GOOD, {}, "text fields 'en', 'de'. Say which"),
        ("t.jsonl", '{"turns": ["a"]}', {}, "text fields 'turns.1'. Say which"),
        ("t.jsonl", '{"ids": [1]}', {}, "no text.*open_source"),
        ("t.jsonl", GOOD + '\n{"en": "a"}', FIELDS, "line 3: there is no field 'de', only 'en'"),
        ("t.jsonl", GOOD + '{"en": null}', FIELDS, "line 2: 'en' is null"),
        ("t.jsonl", GOOD + '{"en": {"x": "a"}}', FIELDS, "line 2: .*not text.*'en.x'"),
        ("t.jsonl", GOOD + r'{"en": "\ud83d"}', FIELDS, "line 2: 'en' is not valid UTF-8"),
        ("t.jsonl", GOOD + GOOD[:-5], FIELDS, "line 2: .* is not valid JSON"),
        ("t.jsonl", GOOD[:-1] + GOOD, FIELDS, "line 1: .*Extra data"),
        ("t.jsonl", GOOD + '{"x": [1\n2]}\n3, 4, 5\n', FIELDS, "line 2: .* is not valid JSON"),
        ("t.jsonl", '{"a":' * 9999, FIELDS, "line 1: .*nested too deeply"),
        ("t.json", f"[{GOOD},{GOOD}", FIELDS, r"line 3 \(record 2\): .*the end of the file"),
        ("t.json", f"[{GOOD},{GOOD[:-5]}", FIELDS, r"line 2 \(record 2\): not valid JSON"),
        ("t.json", f"[{GOOD}][{GOOD}]", FIELDS, "line 2.*nothing after the array"),
        ("t.json", f"[{GOOD},7]", FIELDS, "record 2: there is no field 'en'"),
        ("t.json", '["a", "' + "b" * 99 + '"]', LIMIT, r"record 2\): it is longer than"),
        ("t.json", "[]", {}, "no examples in"),
        ("t.tsv", "a\tb\nc\td\n", {}, "'a', 'b'. Say which.*--no-header"),
        ("t.tsv", "en\tde\na\tb\nc\td\te\n", FIELDS, "line 3: it has 3 columns.* with 'c'"),
        ("t.csv", 'en,de\n"a\nb",c\n"d,e\nf,g\n', FIELDS, "line 4: the quotes do not add up"),
        ("t.csv", 'text\n"' + "a\n" * 99, LIMIT, "line 2: it is longer than"),
        (
            "t.csv",
            "Pairs,March\n\nen,de\na,b\n",
            FIELDS,
            "no column 'en', .*lines above the header",
        ),
        ("t.csv", "en,de,en\na,b,c\n", FIELDS, "two columns are called 'en'"),
        ("t.csv", "a,b;c\n", {"header": False}, "--delimiter"),
    ],
    ids=range(36),
)
def test_a_broken_file_is_named_with_its_line_and_nothing_is_lost(
    tmp_path, any_read_size, name, text, options, message
):
    read(tmp_path, write(tmp_path / "old.txt", "old"))
    before = contents(tmp_path / "store")
    with pytest.raises(ValueError, match=message) as caught:
        read(tmp_path, write(tmp_path / name, text), **options)
    assert name in str(caught.value)
    assert contents(tmp_path / "store") == before


@pytest.mark.parametrize(("extra", "advice"), [("x\n\n", "realign"), ("\n \n", "blank lines")])
def test_unequal_line_counts_are_both_given(tmp_path, any_read_size, extra, advice):
    sides = [write(tmp_path / "t.en", "a\n" * 40), write(tmp_path / "t.de", "b\n" * 40 + extra)]
    with pytest.raises(ValueError, match=f"t.en has 40 and .*t.de has 42, so line 41.*{advice}"):
        read(tmp_path, sides, parallel=True)
    with pytest.raises(ValueError, match=r"--parallel .* --no-parallel"):
        read(tmp_path, sides)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("name", ["t.txt", "t.json", "t.csv"])
def test_a_huge_record_is_refused_before_it_is_allocated(tmp_path, name):
    path = write(tmp_path / name, gzip.compress(b'["') + gzip.compress(b"a" * 2**20) * 1000)
    tracemalloc.start()
    with pytest.raises(ValueError, match="longer than the limit"):
        read(tmp_path, path, text="text", max_record_bytes=2**20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 2**20


@pytest.mark.parametrize("name", CLEAN)
def test_a_damaged_file_gives_a_store_or_an_error_that_names_it(tmp_path, name):
    dice, refused = random.Random(0), 0
    for number in range(150):
        sound = CLEAN[name].encode()
        path = write(tmp_path / name, damaged(sound if number % 5 else gzip.compress(sound), dice))
        try:
            prepare(Corpus(path, **FIELDS), tmp_path / "s", tokenizer="bytes", overwrite=True)
        except ValueError as error:
            assert type(error) is ValueError and name in str(error)
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("words.txt", [("ORC",), ("ELF",)]),
        ("notes.txt", [("%PDF-1.4 is how such a file starts",), ("and more",)]),
        ("words.tsv", [("ORC", "Ork"), ("ELF", "Elb")]),
        ("pages.tsv", [("<html>a</html>", "a"), ("<html>b</html>", "b")]),
    ],
)
def test_text_that_only_starts_like_another_format_is_read(tmp_path, name, rows):
    path = write(tmp_path / name, "".join("\t".join(row) + "\n" for row in rows))
    assert read(tmp_path, path, header=name.endswith(".txt")) == rows


def test_text_that_is_taken_for_markup_is_read_once_its_format_is_named(tmp_path):
    path = write(tmp_path / "train.en", "<html> is a tag\n")
    with pytest.raises(ValueError, match=r"HTML document.* --format"):
        read(tmp_path, path)
    assert read(tmp_path, path, format="text") == [("<html> is a tag",)]
