"""Mosaic's MDS, in files from its own writer."""

import json
import pickle
import shutil

import numpy as np
import pytest

import agnoload as ag
from tests.buckets.conftest import bucket, server  # noqa: F401
from tests.commands import main
from tests.sources.mds_files import ARRAYS, CHATS, FOLDER, NUMBERS, OTHERS
from tests.sources.writers import check_holds, plain, same_batches

NUMERIC = [{name: chat[name] for name in ("input_ids", "loss_mask")} for chat in CHATS]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    shutil.copytree(FOLDER, tmp_path / "data")
    monkeypatch.chdir(tmp_path / "data")
    monkeypatch.setenv("AGNOLOAD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "data"


@pytest.mark.parametrize("path", ["chats", "merged", "merged/*/"])
def test_shards_and_merged_folders_in_every_compression(path):
    source = ag.open_source(path)
    check_holds(source, CHATS)
    chosen = ag.open_source(path, features=["input_ids"])  # Its mask comes along.
    plan = ag.chunk(chosen.lengths, max_tokens=64, row_length=16)
    batches = pickle.loads(pickle.dumps(ag.Batches(chosen, plan)))
    same_batches(batches, ag.Batches(NUMERIC, plan))


def test_arrays_of_every_encoding():
    source = ag.open_source("arrays")
    check_holds(source, ARRAYS)
    dtypes = {name: value.dtype.name for name, value in source[0].items()}
    expected = {"any_dtype": "int32", "fixed": "float16", "frames": "float32"}
    assert dtypes == expected | {f"of_{name}": name for name in NUMBERS}


def test_numbers_bytes_json_and_arrays_of_several_shapes():
    source = ag.open_source("others")
    for example, written in zip(source, OTHERS, strict=True):
        expected = {name: value for name, value in written.items() if name != "meta"}
        expected |= {f"meta/{name}": value for name, value in written["meta"].items()}
        assert plain([example]) == plain([expected])
        assert [example[name].dtype.name for name in NUMBERS] == NUMBERS
    source = ag.open_source("others", features={"tokens": "meta/ids", "count": "count"})
    batch = ag.Batches(source, ag.bucket(source.lengths, max_tokens=12, max_shapes=1))[0]
    assert batch["count"].tolist() == (-batch["example_ids"]).tolist()
    assert batch["tokens_num_tokens"] == 9
    source = ag.open_source(
        "others", features=["raw"], transform=lambda e: np.frombuffer(e["raw"], "<i8")
    )
    assert source.lengths["tokens"].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"no feature 'ids'.*'raw'"):
        ag.open_source("others", features=["ids"])


def test_nothing_is_unpickled():
    with pytest.raises(ValueError, match=r"'text' of .*index\.json is pickled.*features="):
        ag.open_source("pickled")
    source = ag.open_source("pickled", features=["input_ids"])
    assert plain(source) == plain({"input_ids": chat["input_ids"]} for chat in CHATS[:2])
    with pytest.raises(ValueError, match=r"'loss_mask' .* is pickled.*may be a mask"):
        ag.open_source("pickled_mask", features=["input_ids"])


def test_cloud_storage_gives_only_the_bytes_of_each_piece(bucket, server):  # noqa: F811
    shutil.copytree(FOLDER, bucket, dirs_exist_ok=True)
    check_holds(ag.open_source("s3://corpus/merged"), CHATS)
    options = {"features": ["input_ids"], "cache_limit": 0}
    identity = ag.open_source("s3://corpus/chats", **options).identity
    assert identity == ag.open_source("chats", **options).identity
    assert identity != ag.open_source("merged/1", **options).identity
    server.served.clear()
    source = ag.open_source("s3://corpus/chats", **options)
    plan = ag.chunk(source.lengths, max_tokens=16, row_length=16, shuffle=False)
    assert server.bytes_of(".mds") < 300  # The index is in the cache now.
    batches = ag.Batches(source, plan, read_ahead=1)
    server.served.clear()
    same_batches([batches[5]], [ag.Batches(NUMERIC, plan)[5]])
    assert 0 < server.bytes_of(".mds") <= 3 * 16 * 3  # The document has 900 bytes.


def test_prepare_takes_a_column_of_text():
    assert main(["prepare", "merged", "--text", "text", "--tokenizer", "bytes", "-o", "out"]) == 0
    found = [bytes(each["tokens"][:11].tolist()) for each in ag.open_source("out")]
    assert found == ["Grüß Gott".encode()] * len(CHATS)


@pytest.mark.parametrize("pattern", ["chats/*0.mds", *(f"merged/{k}/shard*" for k in range(5))])
def test_a_cut_or_missing_shard_is_named(data, pattern):
    (shard,) = data.glob(pattern)
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=rf"{shard.parent.name}/{shard.name} is .*truncated"):
        ag.open_source(pattern.split("/")[0])
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=rf"{shard.name} is missing"):
        ag.open_source(pattern.split("/")[0])


def test_a_changed_byte_is_named_or_changes_only_a_value(data):
    shard = max(data.glob("chats/*.mds"))
    sound, refused = shard.read_bytes(), 0
    lengths = [len(chat["input_ids"]) for chat in CHATS]
    first = int.from_bytes(sound[4:8], "little")
    for at in [*range(24), 60, *range(first, first + 70)]:
        shard.write_bytes(sound[:at] + bytes([sound[at] ^ 0x85]) + sound[at + 1 :])
        try:
            assert [len(each["input_ids"]) for each in ag.open_source("chats")] == lengths
        except ValueError as error:
            assert shard.name in str(error)
            refused += 1
    assert refused > 35


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda shards: shards[0].pop("samples"), r"index\.json is .*lacks 'samples'"),
        (lambda shards: shards[0].update(samples=1), r"00000\.mds is .*the 1 samples"),
        (lambda shards: shards[0].update(format="csv"), "format 'csv'.*LocalDataset"),
        (lambda shards: shards[0]["raw_data"].update(basename="../x"), "outside the folder"),
        (lambda shards: shards[0]["column_names"].reverse(), r"00000\.mds is .*its columns"),
        (lambda shards: shards.append(shards[0]), "a shard twice"),
        (lambda shards: shards.clear(), "lists no samples"),
    ],
)
def test_a_wrong_index_is_refused(data, change, message):
    index = json.loads((data / "chats/index.json").read_text())
    change(index["shards"])
    (data / "chats/index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=message):
        ag.open_source("chats")
