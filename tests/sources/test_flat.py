import gzip
import pickle

import numpy as np
import pytest

from agnoload import open_source
from agnoload.formats import flat
from tests.sources.writers import check_holds, cut, sequences, write_flat, write_indexed

END = 50_256
DOCUMENTS = [np.append(tokens * 401, END) for tokens in sequences(60)]
IDS = np.concatenate(DOCUMENTS).astype(np.uint16)


def examples(documents):
    return [{"tokens": np.asarray(document)} for document in documents]


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize(
    ("name", "flavour"),
    [("a.bin", "nanoGPT"), ("a.npy", "nanoGPT"), ("a.npy", "npy"), ("a.bin", "llm.c")],
)
def test_documents_end_after_each_separator(tmp_path, monkeypatch, name, flavour, dtype):
    monkeypatch.setattr(flat, "_SCAN_BYTES", 64)
    path = write_flat(tmp_path / name, IDS.astype(dtype), flavour)
    options = {"dtype": dtype} if flavour == "nanoGPT" else {}
    for data in (path, tmp_path):
        source = open_source(data, split_at=END, **options)
        check_holds(source, examples(DOCUMENTS))
    assert source[0]["tokens"].dtype == dtype
    check_holds(pickle.loads(pickle.dumps(source)), examples(DOCUMENTS))
    check_holds(open_source(path, dtype=dtype), examples([IDS]))


def test_a_glob_may_mix_headers_and_a_document_ends_with_its_file(tmp_path):
    parts = [[END, 1, 2, END, END, 3], [4, 5], [6, END]]
    for number, flavour in enumerate(["nanoGPT", "npy", "llm.c"]):
        write_flat(tmp_path / f"part-{number}.npy", np.array(parts[number], np.uint16), flavour)
    source = open_source(tmp_path / "*.npy", dtype="uint16", split_at=END)
    check_holds(source, examples([[END], [1, 2, END], [END], [3], [4, 5], [6, END]]))


def test_the_files_are_scanned_once_for_each_separator_and_dtype(tmp_path, monkeypatch):
    path, scans, scan = write_flat(tmp_path / "a.bin", IDS), [], flat._scan
    monkeypatch.setattr(flat, "_scan", lambda *arguments: scans.append(1) or scan(*arguments))
    options = {"dtype": "uint16", "split_at": END, "cache_dir": tmp_path / "cache"}
    assert [len(open_source(path, **options)) for _ in range(2)] == [60, 60]
    assert len(open_source(path, bos=1, **options)) == 60
    assert len(scans) == 1
    other = {**options, "split_at": int(IDS[0])}
    assert len(open_source(path, **other)) == (IDS[0] == IDS).sum() + 1
    write_flat(path, IDS[: len(DOCUMENTS[0])])
    assert len(open_source(path, **options)) == 1


def test_cached_lengths_of_a_transform_belong_to_one_way_of_splitting(tmp_path):
    path = write_flat(tmp_path / "a.npy", np.array([1, 2, 3, 3], np.uint16), "npy")
    options = {"transform": lambda example: example, "cache_key": "same"}
    assert open_source(path, split_at=1, **options).lengths["tokens"].tolist() == [1, 3]
    assert open_source(path, split_at=2, **options).lengths["tokens"].tolist() == [2, 2]


@pytest.mark.parametrize("dtype", ["<i4", ">u2"])
def test_each_row_of_a_table_is_an_example(tmp_path, dtype):
    rows = np.arange(35).reshape(5, 7).astype(dtype)
    source = open_source(write_flat(tmp_path / "a.npy", rows, "npy"))
    check_holds(source, examples(rows))
    assert source[0]["tokens"].dtype.isnative


@pytest.mark.parametrize(
    "first", [b"\x80\x02", b"\xff\xfe", b"\x1f\x8b", b"PK", b"BZh1", b'{"', b"x\x9c", b"PA", b"[{"]
)
def test_ids_that_begin_like_another_format_are_read(tmp_path, first):
    ids = np.concatenate([np.frombuffer(first, np.uint16), IDS])
    check_holds(open_source(write_flat(tmp_path / "a.bin", ids), dtype="uint16"), examples([ids]))


def test_bytes_are_ids_too(tmp_path):
    (tmp_path / "enwik8").write_text("a line\n" * 20)
    source = open_source(tmp_path / "enwik8", dtype="uint8", split_at=10)
    check_holds(source, examples([list(b"a line\n")] * 20))
    with pytest.raises(ValueError, match="is plain text, and not uint16 ids"):
        open_source(tmp_path / "enwik8", dtype="uint16")


@pytest.mark.parametrize("name", ["val.bin", "part-0.npy", "shard.ds"])
@pytest.mark.parametrize("options", [{}, {"split_at": END}])
def test_a_dtype_is_never_guessed(tmp_path, name, options):
    path = write_flat(tmp_path / name, IDS)
    with pytest.raises(ValueError, match=rf"{name} .*pass dtype=, which is never guessed"):
        open_source(path, **options)
    assert open_source(path, dtype="uint16", **options).lengths["tokens"].sum() == len(IDS)


@pytest.mark.parametrize(("stored", "given"), [("u2", "u4"), ("u4", "u2"), ("i8", "i4")])
def test_a_dtype_that_shows_itself_wrong_is_refused(tmp_path, stored, given):
    path = write_flat(tmp_path / "a.bin", IDS[:400].astype(stored))
    open_source(path, dtype=stored)
    with pytest.raises(ValueError, match=f"dtype='{np.dtype(given)}' looks wrong for"):
        open_source(path, dtype=given)


@pytest.mark.parametrize(
    ("flavour", "ids", "options", "message"),
    [
        ("npy", IDS, {"dtype": "uint32"}, "the header of .* says uint16. Leave dtype= out"),
        ("llm.c", IDS, {"dtype": "int16"}, "the header of .* says uint16"),
        ("nanoGPT", IDS[:99], {"dtype": "uint32"}, "198 bytes, which is no whole number"),
        ("nanoGPT", IDS, {"dtype": "float32"}, "is not one of token ids"),
        ("nanoGPT", IDS, {"dtype": "words"}, "is not one of token ids"),
        ("npy", IDS, {"split_at": 100_257}, "too large for the uint16 ids"),
        ("npy", IDS, {"split_at": 2}, "split_at=2 is not among the ids"),
        ("npy", IDS, {"split_at": "<eos>"}, "not an integer"),
        ("npy", IDS[:8].reshape(2, 4), {"split_at": 1}, "has rows"),
        ("npy", np.array([[1], [2, 3]], object), {}, "pickles are never loaded"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, flavour, ids, options, message):
    with pytest.raises(ValueError, match=message):
        open_source(write_flat(tmp_path / "a", ids, flavour), **options)


@pytest.mark.parametrize("option", [{"dtype": "uint16"}, {"split_at": END}])
def test_flat_options_are_never_ignored(tmp_path, option):
    write_indexed(tmp_path / "a", DOCUMENTS)
    for data in (tmp_path / "a.bin", examples(DOCUMENTS), open_source(tmp_path / "a")):
        with pytest.raises(ValueError, match=r"= is for flat files .* Leave it out"):
            open_source(data, **option)


@pytest.mark.parametrize("flavour", ["npy", "llm.c"])
def test_a_file_shorter_than_its_header_says_is_refused(tmp_path, flavour):
    cut(write_flat(tmp_path / "a", IDS, flavour), -2)
    with pytest.raises(ValueError, match=r"but its header describes .* truncated"):
        open_source(tmp_path / "a")


def test_compressed_ids_are_not_read_as_ids(tmp_path):
    (tmp_path / "a.bin").write_bytes(gzip.compress(IDS.tobytes()))
    with pytest.raises(ValueError, match=r"compressed with gzip.* Decompress it"):
        open_source(tmp_path / "a.bin", dtype="uint16")


def test_a_file_of_more_tokens_than_a_document_may_have_asks_for_split_at(tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.write(IDS.tobytes() * 20)
        file.truncate(2**32)  # Sparse, so it takes no space.
    with pytest.raises(ValueError, match=r"2,147,483,648 tokens.* Pass split_at="):
        open_source(tmp_path / "train.bin", dtype="uint16")


def test_nanogpts_folder_opens_by_split(tmp_path):
    write_flat(tmp_path / "train.bin", IDS)
    write_flat(tmp_path / "val.bin", IDS[:5])
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 65}))
    with pytest.raises(ValueError, match="Choose one with split="):
        open_source(tmp_path, dtype="uint16")
    check_holds(open_source(tmp_path, dtype="uint16", split="val"), examples([IDS[:5]]))


def test_a_file_of_no_bytes_is_refused_with_a_way_out(tmp_path):
    IDS.tofile(tmp_path / "a.bin")
    (tmp_path / "b.bin").touch()
    with pytest.raises(ValueError, match=r"b\.bin is empty.*name the other files with a glob"):
        open_source(tmp_path, dtype="uint16", split_at=END)
    assert len(open_source(tmp_path / "a*.bin", dtype="uint16", split_at=END)) == len(DOCUMENTS)


def test_a_transform_gets_ids_that_do_not_wrap(tmp_path):
    np.array([65_000], np.uint16).tofile(tmp_path / "a.bin")

    def shifted(example):
        return example["tokens"] + 1000

    assert open_source(tmp_path, dtype="uint16", transform=shifted)[0]["tokens"] == [66_000]
