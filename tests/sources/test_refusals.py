"""A file that is not read is refused by its true name, with advice that works."""

import gzip
import io
import json
import pickle
import re
import sqlite3
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, orc

import agnoload as ag
from agnoload import open_source
from tests.sources.writers import (
    check_holds,
    cut,
    pairs,
    plain,
    table_of,
    write_arrow,
    write_json_lines,
    write_parquet,
)

PAIRS = pairs(6)
NOISE = np.random.default_rng(0).bytes(500)
WARC = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 5\r\n\r\nHello\r\n\r\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("crawl.warc.gz", gzip.compress(WARC), "a WARC web archive"),
        ("crawl.wet", WARC, "a WARC web archive"),
        ("train.bin", b"<!DOCTYPE html>\n<title>404</title>", "HTML document.* download failed"),
        ("train.bin", pickle.dumps([1, 2]), "a pickle"),
        ("train.bin", pickle.dumps({"a": 1}, protocol=2), "a pickle"),
        ("train.bin", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("paper", b"%PDF-1.7\n" + NOISE, "a PDF"),
        ("a.hdf5", b"\x89HDF\r\n\x1a\n" + NOISE, "an HDF5 file"),
        ("a.jsonl.lz4", pa.compress(b'{"a": 1}', "lz4", asbytes=True), "LZ4 archive"),
        ("a.jsonl.gz", gzip.compress(b'{"a": [1]}')[:-9], "truncated or corrupt compressed"),
        ("shard.00000.mds", bytes([2, 0, 0, 0, 99, 0, 0, 0]) + NOISE, "Mosaic MDS.*index.json"),
        ("chunk-0-0.bin", bytes([2, 0, 0, 0, 16, 0, 0, 0]) + NOISE, "LitData"),
    ],
    ids=range(12),
)
@pytest.mark.parametrize("options", [{}, {"dtype": "uint16"}])
def test_a_foreign_format_is_named_in_a_folder_too(tmp_path, name, content, message, options):
    (tmp_path / name).write_bytes(content)
    if "MDS" in message or "LitData" in message:
        (tmp_path / "index.json").write_text('{"chunks": []}')
    for data in (tmp_path / name, tmp_path):
        with pytest.raises(ValueError, match=f"{name} is .*{message}"):
            open_source(data, **options)


def test_a_database_is_named(tmp_path):
    connection = sqlite3.connect(tmp_path / "data")
    connection.execute("create table texts (text)")
    connection.close()
    with pytest.raises(ValueError, match="is an SQLite database"):
        open_source(tmp_path / "data")


def test_unknown_bytes_are_not_called_text(tmp_path):
    (tmp_path / "data").write_bytes(NOISE)
    with pytest.raises(ValueError, match=r"is binary data that does not begin as any.* dtype="):
        open_source(tmp_path / "data")


def test_a_webdataset_shard_is_read_through_hugging_face(tmp_path, monkeypatch):
    import datasets

    with tarfile.open(path := tmp_path / "shard-000000.tar", "w") as tar:
        for number, pair in enumerate(plain(PAIRS)):
            member = tarfile.TarInfo(f"{number:04}.json")
            member.size = len(data := json.dumps(pair).encode())
            tar.addfile(member, io.BytesIO(data))
    with pytest.raises(ValueError, match=r"tar archive.* WebDataset.*load_dataset\('webdataset'"):
        open_source(path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    options = {"data_files": str(path), "split": "train", "cache_dir": str(tmp_path / "hub")}
    dataset = datasets.load_dataset("webdataset", **options)
    names = {"inputs": "json/inputs", "targets": "json/targets"}
    check_holds(open_source(dataset, features=names), PAIRS)


def test_archives_are_read_once_unpacked(tmp_path):
    lines = write_json_lines(tmp_path / "a.jsonl", PAIRS)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(lines, "a.jsonl")
    np.savez(tmp_path / "b.npz", rows=np.ones((6, 2), np.int32))
    for name, message in [("a.zip", "a zip archive or a"), ("b.npz", "of NumPy arrays")]:
        with pytest.raises(ValueError, match=f"{message}.* Unpack it"):
            open_source(tmp_path / name)
        with zipfile.ZipFile(tmp_path / name) as archive:
            archive.extractall(tmp_path / name[0])
        assert len(open_source(tmp_path / name[0])) == 6


def test_compressed_parquet_is_read_once_decompressed(tmp_path):
    data = write_parquet(tmp_path / "a.parquet", PAIRS).read_bytes()
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress(data))
    with pytest.raises(ValueError, match=r"is Parquet data compressed with gzip.* Decompress it"):
        open_source(tmp_path / "b.parquet.gz")
    check_holds(open_source(tmp_path / "a.parquet"), PAIRS)


@pytest.mark.filterwarnings("ignore:.*Feather")
def test_other_tables_are_read_through_pyarrow(tmp_path):
    orc.write_table(table_of(PAIRS), tmp_path / "a")
    with pytest.raises(ValueError, match=r"an ORC file. Pass pyarrow.orc.read_table"):
        open_source(tmp_path / "a")
    check_holds(open_source(orc.read_table(tmp_path / "a")), PAIRS)
    feather.write_feather(pa.table({"duration": [1.5]}), tmp_path / "b", version=1)
    with pytest.raises(ValueError, match=r"version 1. Pass pyarrow.feather.read_table"):
        open_source(tmp_path / "b")
    assert open_source(feather.read_table(tmp_path / "b"))[0] == {"duration": 1.5}


def test_an_arrow_stream_that_was_never_closed_is_read_through_pyarrow(tmp_path):
    cut(path := write_arrow(tmp_path / "a", PAIRS, stream=True), -8)
    with pytest.raises(
        ValueError, match=r"stream with no end marker.*open_stream\(path\).read_all"
    ):
        open_source(path)
    check_holds(open_source(pa.ipc.open_stream(path).read_all()), PAIRS)


def test_arrays_that_are_not_ids_are_read_through_numpy(tmp_path):
    np.save(path := tmp_path / "a.npy", frames := np.ones((4, 3, 2), np.float32))
    with pytest.raises(ValueError, match=r"array of float32\[4, 3, 2\].* numpy.load\(path, mmap"):
        open_source(path)
    check_holds(open_source(np.load(path, mmap_mode="r")), [{"tokens": row} for row in frames])


def test_the_arrays_of_an_unfinished_store_are_not_taken_for_tokens(tmp_path):
    ag.write_store(tmp_path / "store", [{"tokens": [1, 2]}])
    (tmp_path / "store" / "manifest.json").unlink()
    with pytest.raises(ValueError, match="if that was interrupted, run it again"):
        open_source(tmp_path / "store")


def test_tokens_beside_a_manifest_are_not_chosen_for_the_user(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5))
    write_json_lines(tmp_path / "manifest.jsonl", PAIRS)
    with pytest.raises(ValueError, match=r"a.npy is a NumPy.*manifest.jsonl is JSON.* with a glob"):
        open_source(tmp_path)
    check_holds(open_source(tmp_path / "*.jsonl"), PAIRS)


def test_an_hdf5_array_is_read_through_h5py(tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["ids"] = rows = np.arange(12).reshape(4, 3)
    with pytest.raises(ValueError, match=r"an HDF5 file.* h5py.File\(path\)\[name\]"):
        open_source(path)
    with h5py.File(path) as file:
        check_holds(open_source(file["ids"]), [{"tokens": row} for row in rows])


def test_pickled_arrays_are_read_by_whoever_trusts_them(tmp_path):
    np.save(path := tmp_path / "a.npy", np.array([[1], [2, 3]], object))
    with pytest.raises(ValueError, match=r"list\(numpy.load\(path, allow_pickle=True\)\) to open"):
        open_source(path)
    source = open_source(list(np.load(path, allow_pickle=True)))
    assert source.lengths["tokens"].tolist() == [1, 2]


@pytest.mark.parametrize("text", ["5 6 7\n8\n", "5,6,7\n8\n", "[5, 6, 7]\n[8]\n"])
def test_ids_written_as_text_are_not_sent_to_a_tokeniser(tmp_path, text):
    (path := tmp_path / "ids.txt").write_text(text)
    with pytest.raises(ValueError, match="text that holds only numbers") as raised:
        open_source(path)
    code = str(raised.value).rpartition("pass ")[2].removesuffix(" to open_source.")
    source = open_source(eval(code, {"re": re, "file": text.splitlines()}))
    assert plain(source) == [{"tokens": [5, 6, 7]}, {"tokens": [8]}]
