import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from agnoload import open_source
from agnoload.formats.records import tfrecord
from agnoload.formats.records.tf_example import iter_examples
from tests.sources.writers import (
    check_holds,
    cut,
    flip_byte,
    pairs,
    plain,
    serialise,
    write_array_record,
    write_tfrecord,
)

PAIRS = pairs(20)
both_formats = pytest.mark.parametrize("write", [write_tfrecord, write_array_record])


@both_formats
def test_shards_as_tensor2tensor_names_them_with_an_empty_one(tmp_path, write):
    for shard, examples in enumerate([[], PAIRS[:8], PAIRS[8:]]):
        write(tmp_path / f"translate_ende-train-0000{shard}-of-00003", examples)
    write(tmp_path / "translate_ende-dev-00000-of-00001", PAIRS[:2])
    (tmp_path / "vocab.translate_ende.32768.subwords").write_text("'<pad>_'\n")
    check_holds(open_source(tmp_path, split="train"), PAIRS)
    with pytest.raises(ValueError, match=r"\['dev', 'train'\]. Choose one with split="):
        open_source(tmp_path)


def test_every_kind_of_feature_is_decoded(tmp_path):
    example = {
        "ids": np.array([-(2**63), 2**63 - 1]),
        "audio": np.array([0.5, -1], np.float32),
        "no_audio": np.zeros(0, np.float32),
        "text": "é\0".encode(),
    }
    source = open_source(write_tfrecord(tmp_path / "data", [example]))
    check_holds(source, [example])
    assert source[0]["audio"].dtype == source[0]["no_audio"].dtype == np.float32


def test_the_lists_of_a_sequence_example_are_not_lost(tmp_path):
    import tensorflow as tf

    frames = [{"float_list": {"value": [step, 0.5]}} for step in range(3)]
    record = tf.train.SequenceExample(
        context={"feature": {"words": tf.train.Feature(bytes_list={"value": [b"a", b"b"]})}},
        feature_lists={"feature_list": {"frames": tf.train.FeatureList(feature=frames)}},
    ).SerializeToString()
    source = open_source(write_tfrecord(tmp_path / "data", [record]))
    check_holds(
        source, [{"frames": np.array([[0, 0.5], [1, 0.5], [2, 0.5]]), "words": [b"a", b"b"]}]
    )


@both_formats
def test_raw_records_are_bytes_and_need_a_transform(tmp_path, write):
    path = write(tmp_path / "data", [b"0", b"", b"22"])
    assert list(open_source(path)) == [{"record": b"0"}, {"record": b""}, {"record": b"22"}]
    with pytest.raises(ValueError, match=r"\['record'\]. Pass transform=.* `agnoload prepare`"):
        _ = open_source(path).lengths
    source = open_source(path, transform=lambda example: list(example["record"]))
    assert source.lengths["tokens"].tolist() == [1, 0, 2]


@both_formats
def test_a_missing_key_names_its_record(tmp_path, write):
    write(tmp_path / "a", PAIRS)
    write(tmp_path / "b", [*PAIRS[:3], {"inputs": np.array([1])}])
    with pytest.raises(
        ValueError, match=r"Record 3 of .*/b has the sequence features \['inputs'\]"
    ):
        _ = open_source(tmp_path / "*").lengths
    with pytest.raises(ValueError, match=r"Record 3 of .*/b has no feature 'targets'"):
        open_source(tmp_path / "*", features=["targets"])[-1]
    assert len(open_source(tmp_path / "*", features=["inputs"]).lengths["inputs"]) == 24


def test_a_record_of_another_kind_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"Record 1 of .* is not a tf.Example"):
        open_source(write_tfrecord(tmp_path / "data", [PAIRS[0], b"0"]))[1]


def test_checksums_are_verified(tmp_path):
    path = write_tfrecord(tmp_path / "data", PAIRS)
    second = 16 + len(serialise(PAIRS[0]))
    flip_byte(path, second + 20)
    source = open_source(path)
    assert plain([source[2]]) == plain([PAIRS[2]])
    for read in (lambda: source[1], lambda: list(iter_examples(path))):
        with pytest.raises(ValueError, match=r"Record 1 of .*data is corrupt"):
            read()
    flip_byte(path, second)
    with pytest.raises(ValueError, match=r"Record 1 of .*data is corrupt: its length"):
        open_source(path)


def test_a_corrupt_array_record_is_named_and_the_rest_still_read(tmp_path):
    path = write_array_record(
        tmp_path / "data", [b"a", b"needle", b"c"], "group_size:1,uncompressed"
    )
    flip_byte(path, path.read_bytes().index(b"needle"))
    source = open_source(path)
    with pytest.raises(ValueError, match=r"data is truncated or corrupt.* record 1"):
        source[1]
    assert source[2] == {"record": b"c"}


@pytest.mark.parametrize("options", ["group_size:1,uncompressed", "group_size:1", "group_size:900"])
def test_array_records_of_any_size_cross_block_boundaries(tmp_path, options):
    random = np.random.default_rng(0)
    records = [b"0" + random.bytes(size) for size in [*random.integers(0, 90, 9000), 200_000]]
    source = open_source(write_array_record(tmp_path / "data", records, options))
    assert len(source) == len(records)
    assert [source[i]["record"] for i in (0, 5000, -1)] == [records[i] for i in (0, 5000, -1)]


def test_grouped_array_records_are_said_to_be_slow(tmp_path, caplog):
    open_source(write_array_record(tmp_path / "quick", PAIRS))
    assert not caplog.text
    check_holds(open_source(write_array_record(tmp_path / "slow", PAIRS, "group_size:8")), PAIRS)
    assert "group_size:1" in caplog.text


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_compressed_tfrecords_are_read_only_in_order(tmp_path, compression):
    path = write_tfrecord(tmp_path / "data", PAIRS, compression)
    with pytest.raises(ValueError, match=f"with {compression.lower()}.* `agnoload prepare`"):
        open_source(path)
    assert plain(iter_examples(path)) == plain(PAIRS)
    cut(path, -3)
    with pytest.raises(ValueError, match=r"data is (a )?truncated"):
        list(iter_examples(path))


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_length_that_looks_like_a_compressed_file_is_not_one(tmp_path, length):
    path = write_tfrecord(tmp_path / "data", [bytes(length)])
    assert list(open_source(path)) == list(iter_examples(path)) == [{"record": bytes(length)}]


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
def test_a_record_above_the_limit_is_refused_before_it_is_allocated(tmp_path, wrap):
    length = struct.pack("<Q", tfrecord.MAX_RECORD_BYTES + 1)
    path = tmp_path / "data"
    path.write_bytes(wrap(length + struct.pack("<I", tfrecord.masked_crc(length))))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"Record 0 of .* the limit is 268,435,456"):
            open_source(path) if wrap is bytes else list(iter_examples(path))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_the_limit_applies_to_what_an_array_record_decompresses_to(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "MAX_RECORD_BYTES", 500_000)
    path = write_array_record(tmp_path / "data", [b"small", bytes(1_000_000)])
    assert path.stat().st_size < 500_000
    with pytest.raises(ValueError, match=r"Record 1 of .* the limit is 500,000"):
        open_source(path)
