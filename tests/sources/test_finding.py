import gzip
import os

import numpy as np
import pyarrow as pa
import pytest

from agnoload import open_source
from tests.buckets.conftest import bucket, server  # noqa: F401
from tests.commands import main
from tests.sources.writers import (
    check_holds,
    cut,
    flip_byte,
    pairs,
    table_of,
    write_arrow,
    write_indexed,
    write_json_lines,
    write_parquet,
)

PAIRS = pairs(12)


@pytest.fixture
def folder(tmp_path):
    """Laid out as a Hugging Face repository is."""
    data = tmp_path / "corpus [v2]" / "data"
    data.mkdir(parents=True)
    for shard in range(3):
        write_parquet(data / f"train-0000{shard}-of-00003.parquet", PAIRS[4 * shard :][:4])
    (data.parent / "README.md").write_text("# A corpus")
    (data / "_SUCCESS").touch()
    (data / ".train-00000-of-00003.parquet.crc").write_bytes(b"crc\0")
    return data.parent


def test_a_folder_stands_for_the_data_files_below_it(folder, monkeypatch):
    (folder / "data" / "loop").symlink_to(folder)
    monkeypatch.chdir(folder)
    source = open_source(".")
    monkeypatch.chdir(folder.parent)
    check_holds(source, PAIRS)
    check_holds(open_source(folder), PAIRS)
    check_holds(open_source(folder.glob("data/*.parquet")), PAIRS)


def test_splits_are_never_joined_unasked(folder):
    write_parquet(folder / "data" / "test.parquet", PAIRS[:1])
    with pytest.raises(ValueError, match="Choose one with split="):
        open_source(folder)
    check_holds(open_source(folder, split="train"), PAIRS)
    with pytest.raises(ValueError, match=r"No file in .* has 'dev' in its name"):
        open_source(folder, split="dev")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: flip_byte(path, 0), "00001-of-00003.parquet is binary .* corrupt"),
        (lambda path: cut(path, 0), "00001-of-00003.parquet is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "lfs pull"),
        (os.unlink, "Only 2 of the 3 shards"),
    ],
)
def test_a_damaged_or_missing_shard_is_never_passed_over(folder, damage, message):
    damage(folder / "data" / "train-00001-of-00003.parquet")
    with pytest.raises(ValueError, match=message):
        open_source(folder)


def test_formats_are_not_mixed_and_files_are_not_repeated(tmp_path):
    files = write_parquet(tmp_path / "a", PAIRS), write_arrow(tmp_path / "b", PAIRS)
    with pytest.raises(ValueError, match=r"a is Parquet data, but .*b is Arrow data"):
        open_source(files)
    with pytest.raises(ValueError, match="is named twice"):
        open_source([files[0], tmp_path / "a*"])


TEXT = "Grüße\r\n" * 9


@pytest.mark.parametrize(
    "text", [TEXT.encode(), TEXT.encode("utf-16"), gzip.compress(TEXT.encode())]
)
def test_text_is_sent_to_prepare(tmp_path, text):
    (tmp_path / "corpus").write_bytes(text)
    for path in (tmp_path, tmp_path / "corpus"):
        with pytest.raises(ValueError, match="`agnoload prepare`"):
            open_source(path)


def test_what_is_not_a_regular_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"No file or folder matches .*nothing"):
        open_source(tmp_path / "nothing*")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is not a regular file"):
        open_source(tmp_path / "pipe")


TOKENS = [{"tokens": np.arange(n, dtype=np.int32)} for n in (3, 4)]


def write_megatron(path):
    write_indexed(path, [example["tokens"] for example in TOKENS])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("more.jsonl", lambda path: write_json_lines(path, PAIRS)),
        ("more.json", lambda path: write_json_lines(path, PAIRS)),
        ("more.npy", lambda path: np.save(path, np.arange(9))),
        ("more.bin", lambda path: np.arange(9).tofile(path)),
        ("more.arrow", lambda path: write_arrow(path, PAIRS)),
        ("more.parquet.gz", lambda path: path.write_bytes(gzip.compress(b"PAR1\x15"))),
        ("more.csv", lambda path: path.write_text('ids\n"[1, 2]"\n')),
        ("array.json", lambda path: path.write_text('[{"tokens": [1, 2]}]')),
        ("part-1.csv", lambda path: path.write_text("ids\n[1, 2]\n")),
    ],
)
@pytest.mark.parametrize("first", ["Parquet", "Megatron"])
def test_data_of_a_second_format_are_not_left_out(tmp_path, first, name, write):
    if first == "Parquet":
        write_parquet(tmp_path / "part-0.parquet", PAIRS)
    else:
        write_megatron(tmp_path / "part-0")
    write(tmp_path / name)
    with pytest.raises(ValueError, match=name):
        open_source(tmp_path)


def test_a_table_of_text_is_left_out_only_beside_ids(tmp_path):
    (tmp_path / "more.tsv").write_text("id\ttext\n1\ta\n")
    np.arange(9, dtype=np.uint16).tofile(tmp_path / "ids.dat")
    assert open_source(tmp_path, dtype="uint16").lengths["tokens"].tolist() == [9]
    (tmp_path / "ids.dat").unlink()
    write_parquet(tmp_path / "data.parquet", PAIRS)
    with pytest.raises(ValueError, match=r"more.tsv is a TSV table.* with a glob"):
        open_source(tmp_path)


def test_what_only_goes_with_the_data_is_left_out(tmp_path):
    write_megatron(tmp_path / "web_text_document")
    np.save(tmp_path / "web_text_document_train_indexmap_9ns_shuffle_idx.npy", np.arange(9))
    (tmp_path / "web.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    (tmp_path / "stats.json").write_text('{"percentiles": [3, 4]}')
    for name in ("dict.txt", "preprocess.log", "run.sh", "SHA256SUMS"):
        (tmp_path / name).write_text("words")
    check_holds(open_source(tmp_path), TOKENS)


@pytest.mark.parametrize("name", ["train-00000-of-00001", "train", "train-00001-of-00003-0f3a9c1d"])
def test_the_files_of_an_earlier_export_are_not_read_too(folder, name):
    write_parquet(folder / f"data/{name}.parquet", PAIRS)
    for data in (folder, folder / "data/train*", sorted(folder.glob("data/train*"))):
        with pytest.raises(ValueError, match="would repeat its examples"):
            open_source(data)
    check_holds(open_source(folder / "data/*-of-00003.parquet"), PAIRS)


def test_a_file_is_not_read_again_through_a_link(folder):
    (folder / "latest").symlink_to(folder / "data")
    with pytest.raises(ValueError, match="are the same file"):
        open_source(folder)


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("labels_mask_part_0.npy", np.arange(8) > 3),
        ("trained_part_0.npy", np.arange(8) > 3),
        ("doc_offsets_0.npy", np.array([0, 4, 8])),
    ],
)
def test_arrays_beside_flat_files_are_not_taken_for_tokens(tmp_path, name, side):
    np.arange(8, dtype=np.uint32).tofile(tmp_path / "token_ids_part_0.npy")
    side.tofile(tmp_path / name)
    for data in (tmp_path, tmp_path / "*.npy", list(tmp_path.iterdir())):
        with pytest.raises(ValueError, match=f"{name} seems to hold a mask"):
            open_source(data, dtype="uint32")
    assert open_source(tmp_path / "token*", dtype="uint32").lengths["tokens"].tolist() == [8]


def test_the_plan_command_names_a_pickled_array(tmp_path, capsys):
    np.save(tmp_path / "packed.npy", np.array([{"input_ids": [4, 5]}], object))
    assert main(["plan", str(tmp_path / "packed.npy"), "--max-tokens", "64"]) == 1
    assert "pickled objects" in capsys.readouterr().err


@pytest.mark.parametrize("version", ["V4", "V5"])
def test_an_arrow_stream_in_the_legacy_format_is_read(tmp_path, bucket, version):  # noqa: F811
    table, path = table_of(PAIRS), tmp_path / "data"
    options = pa.ipc.IpcWriteOptions(
        use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion[version]
    )
    with pa.ipc.new_stream(str(path), table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=5)
    (tmp_path / "unfinished").write_bytes(path.read_bytes()[:-4])
    check_holds(open_source(path), PAIRS)
    (bucket / "data").write_bytes(path.read_bytes())
    with pytest.raises(ValueError, match=r"before Arrow 0.15 cannot be read by range"):
        open_source("s3://corpus/data", cache_limit=0)
    check_holds(open_source("s3://corpus/data"), PAIRS)
    with pytest.raises(ValueError, match="no end marker"):
        open_source(tmp_path / "unfinished")
