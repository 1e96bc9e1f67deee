import bz2
import csv
import gzip
import json
import lzma
import pickle
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import agnoload as ag
from agnoload import open_source
from agnoload.formats.jsonl import reader
from tests.sources.writers import check_holds, plain, sequences, write_json_lines

EXAMPLES = [{"input_ids": ids, "note": f"é\u2028{n}"} for n, ids in enumerate(sequences(30))]
RECORDS = plain(EXAMPLES)
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


SAVED_AS = {
    "a.jsonl": LINES.encode(),
    "lines.json": LINES.encode(),
    "no extension": LINES.encode(),
    "no last newline.jsonl": LINES.strip().encode(),
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr.jsonl": LINES.replace("\n", "\r").encode(),
    "blank lines.jsonl": ("\n" + LINES.replace("\n", "\n \n")).encode(),
    "cat.jsonl": LINES.replace("\n", "\n\ufeff").encode(),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": zstd(LINES.encode()),
    "two frames.jsonl.zstd": zstd(LINES.encode()[:99]) + zstd(LINES.encode()[99:]),
    "jq.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json.gz": gzip.compress(json.dumps(RECORDS, indent=2).encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_its_records(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reader, "_READ_CHARACTERS", 7)
    (tmp_path / name).write_bytes(SAVED_AS[name])
    source = open_source(tmp_path / name)
    check_holds(source, EXAMPLES)
    check_holds(pickle.loads(pickle.dumps(source)), EXAMPLES)


def test_plain_lines_are_read_in_place(tmp_path):
    open_source(write_json_lines(tmp_path / "a.jsonl", EXAMPLES), cache_dir=tmp_path / "cache")
    assert not list((tmp_path / "cache").glob("*.jsonl"))


def test_a_folder_of_shards_is_joined_and_an_unpacked_copy_is_not(tmp_path):
    write_json_lines(tmp_path / "part-0.jsonl", EXAMPLES)
    (tmp_path / "part-1.jsonl").touch()
    (tmp_path / "part-2.jsonl.zst").write_bytes(SAVED_AS["a.jsonl.zst"])
    (tmp_path / "README.md").write_text("Notes")
    check_holds(open_source(tmp_path), EXAMPLES * 2)
    write_json_lines(tmp_path / "part-2.jsonl", EXAMPLES)
    with pytest.raises(ValueError, match="unpacked, which would repeat"):
        open_source(tmp_path)


def test_lines_that_are_lists_are_tokens(tmp_path):
    (tmp_path / "a.jsonl").write_text("[1, 2]\n[]\n[3]\n")
    assert open_source(tmp_path / "a.jsonl").lengths["tokens"].tolist() == [2, 0, 1]


def test_durations_feed_a_plan(tmp_path):
    rows = [{"audio_filepath": f"{n}.wav", "duration": 1.5 * n, "text": "a"} for n in (1, 2, 4)]
    source = open_source(write_json_lines(tmp_path / "manifest.json", rows))
    frames = [round(100 * example["duration"]) for example in source]
    assert frames == [150, 300, 600]
    assert len(ag.bucket(frames, max_tokens=1200))


def test_text_is_refused_at_once_and_each_way_out_works(tmp_path):
    path = tmp_path / "pile.jsonl.zst"
    path.write_bytes(zstd(b'{"text": "Hello", "meta": {"score": 1}}\n' * 3))
    with pytest.raises(ValueError, match=r"no token ids.*'text'.* prepare.* or features"):
        open_source(path, cache_dir=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
    assert open_source(path, features=["text"])[2] == {"text": "Hello"}
    source = open_source(path, transform=lambda example: list(example["text"].encode()))
    assert source.lengths["tokens"].tolist() == [5, 5, 5]


IDS = [[1, 2], [3], [4, 5, 6]]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("whole", "layout"),
    [
        ({f"doc-{c}": {"tokens": ids} for c, ids in zip("abc", IDS, strict=True)}, "keyed by id"),
        ({f"doc-{n}": ids for n, ids in enumerate(IDS)}, "sequences keyed by id"),
        ({"version": 2, "data": [{"tokens": ids} for ids in IDS]}, "records under 'data'"),
        ({"tokens": IDS, "label": [0, 1, 0]}, "columns"),
        ({"tokens": dict(enumerate(IDS)), "label": dict(enumerate([0, 1, 0]))}, "columns"),
    ],
)
def test_one_object_of_all_examples_is_named_with_code_that_reads_it(
    tmp_path, whole, layout, indent
):
    (path := tmp_path / "data.json").write_text(json.dumps(whole, indent=indent))
    with pytest.raises(ValueError, match=f"is one JSON object that holds .*{layout}") as raised:
        open_source(path)
    code = str(raised.value).rpartition("pass ")[2].removesuffix(" to open_source.")
    source = open_source(eval(code, {"data": json.loads(path.read_text())}))
    assert [example["tokens"].tolist() for example in source] == IDS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"ids": [1, 2', r"Line 4 of .*a.jsonl.*: not valid JSON"),
        (b'{"ids": [1]}{"ids": [1]}', r"Line 4 of .*Extra data"),
        (b'{"ids": [1], "t": "\xe9"}', r"Line 4 of .*not valid UTF-8"),
        (b'{"ids": [1, null]}', r"Line 4 of .* has the sequence features \[\]"),
        (b'{"ids": [1.5]}', r"Line 4 of .* has float64"),
        (b'{"ids": [99999999999999999999]}', r"Line 4 of .* has the sequence features \[\]"),
        (b"null", r"Line 4 of .*null is not a record"),
        (b'{"a":' * 99_999, r"Line 4 of .*nested too deeply"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_broken_record_is_named_by_its_line(tmp_path, pack, line, message):
    (tmp_path / "a.jsonl").write_bytes(pack(b'{"ids": [1]}\n\n{"ids": [2]}\n' + line + b"\n"))
    with pytest.raises(ValueError, match=message):
        _ = open_source(tmp_path / "a.jsonl").lengths


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "array.json"])
def test_a_truncated_file_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_AS[name][:-5])
    with pytest.raises(ValueError, match=rf"{name}( is a truncated|, .*not valid JSON)"):
        open_source(tmp_path / name)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (',{"ids": ' + "[" * 200_000, r"a.json, line 1 \(record 2\): .* nested too deeply"),
        (',{"ids": [1 2]}' + " " * 99 + "]", r"a.json, line 1 \(record 2\): not valid JSON"),
        ('][{"ids": [2]}]', "Expecting nothing after the array"),
    ],
    ids=range(3),
)
def test_a_broken_array_is_named_by_its_record(tmp_path, rest, message):
    (tmp_path / "a.json").write_text('[{"ids": [1]}' + rest)
    with pytest.raises(ValueError, match=message):
        open_source(tmp_path / "a.json")


def test_records_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    lists, letters = gzip.compress(b"[]," * 2**20), gzip.compress(b"a" * 2**24)
    good = b'{"ids": [1]}'
    (tmp_path / "a.jsonl").write_bytes(good + b'\n{"ids": [' + b"[]," * 20_000_000)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(good + b'\n{"t": "') + letters * 999)
    (tmp_path / "c.json.gz").write_bytes(gzip.compress(b"[" + good + b',{"a": [') + lists * 999)
    (tmp_path / "d.json.gz").write_bytes(gzip.compress(b'{\n"a": [\n') + lists * 19)
    script = """if True:
        import resource, sys
        import agnoload as ag
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        for path in sys.argv[1:]:
            try:
                ag.open_source(path).lengths
            except ValueError as error:
                print(error)
    """
    paths = sorted(tmp_path.glob("?.json*"))
    errors = subprocess.check_output([sys.executable, "-c", script, *paths], text=True)
    for path, error in zip(paths, errors.splitlines(), strict=True):
        assert error.startswith(f"{path}, ")
        assert "is past the limit of 67,108,864 bytes and 4,194,304 values" in error


def test_labels_and_masks_come_as_from_parquet(tmp_path):
    rows = [{"input_ids": [5, 6], "labels": [-100, 6], "keep": [False, True]}]
    example = open_source(write_json_lines(tmp_path / "a.jsonl", rows))[0]
    assert plain([example]) == rows
    assert [value.dtype for value in example.values()] == [np.int64, np.int64, bool]


def test_ids_in_a_table_are_not_sent_to_be_tokenised(tmp_path):
    (path := tmp_path / "a.csv").write_text(',labels\n0,"[5, -100]"\n1,[7 8]\n')
    with pytest.raises(ValueError, match="lists of numbers in its cells") as raised:
        open_source(path)
    code = str(raised.value).partition("pass ")[2].partition(" to open_source")[0]
    with path.open() as file:
        rows = eval(code, {"file": file, "name": "labels", "re": re, "csv": csv})
    assert [example["tokens"].tolist() for example in open_source(rows)] == [[5, -100], [7, 8]]


def test_statistics_beside_the_lines_are_not_taken_for_an_example(tmp_path):
    write_json_lines(tmp_path / "part-0.jsonl", EXAMPLES)
    (tmp_path / "stats.json").write_text('{"input_ids": [9, 9]}')
    with pytest.raises(ValueError, match=r"holds both stats.json and part-0.jsonl.* glob"):
        open_source(tmp_path)
    check_holds(open_source(tmp_path / "*.jsonl"), EXAMPLES)
