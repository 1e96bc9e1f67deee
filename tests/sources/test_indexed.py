import struct

import numpy as np
import pytest

from agnoload import open_source
from agnoload.core.source import Cost
from tests.sources.writers import (
    DTYPE_CODES,
    check_holds,
    cut,
    flip_byte,
    read_columns,
    sequences,
    write_indexed,
    write_legacy_indexed,
)

TOKENS = sequences(30, dtype=np.uint16)


@pytest.mark.parametrize("flavour", ["megatron", "multimodal", "fairseq"])
@pytest.mark.parametrize(
    ("dtype", "code"), [*DTYPE_CODES.items(), ("uint32", 9), ("float64", 6), ("float32", 6)]
)
def test_every_layout_and_dtype_is_read(tmp_path, flavour, dtype, code):
    tokens = sequences(30, dtype=dtype)
    source = open_source(write_indexed(tmp_path / "data", tokens, flavour, code))
    check_holds(source, [{"tokens": sequence} for sequence in tokens])
    assert source[0]["tokens"].dtype == dtype


@pytest.mark.parametrize("name", ["train.en-de.en", "train.en-de.en.bin", "*.idx", "*", "."])
def test_a_pair_of_files_goes_by_any_of_its_names(tmp_path, name):
    write_indexed(tmp_path / "train.en-de.en", TOKENS, "fairseq")
    assert len(open_source(tmp_path / name)) == 30


def test_two_pair_up_as_inputs_and_targets(tmp_path):
    german = sequences(30, seed=1, dtype=np.int32)
    data = {
        "inputs": write_indexed(tmp_path / "train.en", TOKENS, "fairseq"),
        "targets": write_indexed(tmp_path / "train.de", german, "fairseq"),
    }
    source = open_source(data)
    assert source.cost is Cost.ARRAYS
    check_holds(source, [{"inputs": a, "targets": b} for a, b in zip(TOKENS, german, strict=True)])
    with pytest.raises(ValueError, match=r"holds different token files.* Pair them"):
        open_source(tmp_path)


def test_sides_of_unequal_size_are_not_paired(tmp_path):
    data = {
        "a": write_indexed(tmp_path / "a", TOKENS),
        "b": write_indexed(tmp_path / "b", TOKENS[1:]),
    }
    with pytest.raises(ValueError, match=r"unequal numbers of examples, {'a': 30, 'b': 29}"):
        open_source(data)


def test_shards_of_different_widths_are_read_in_the_widest(tmp_path):
    write_indexed(tmp_path / "a", [np.array([7], np.uint16)])
    write_indexed(tmp_path / "b", [np.array([100_000], np.int32)])
    source = open_source(tmp_path / "*")
    assert source[0]["tokens"].dtype == np.int32
    assert read_columns(source, np.array([0]), ["tokens"])["tokens"].dtype == np.int32
    check_holds(source, [{"tokens": np.array([7])}, {"tokens": np.array([100_000])}])


def test_a_bin_that_does_not_match_its_index_is_refused(tmp_path):
    prefix, data = write_indexed(tmp_path / "data", TOKENS), tmp_path / "data.bin"
    data.write_bytes(data.read_bytes() + b"\0\0")
    with pytest.raises(ValueError, match=r"data.bin has .* data.idx describes .* another run"):
        open_source(prefix)
    cut(data, -4)
    with pytest.raises(ValueError, match=r"data.bin has .* data.idx describes .* truncated"):
        open_source(prefix)
    data.unlink()
    with pytest.raises(FileNotFoundError, match=r"data.bin, which is missing"):
        open_source(prefix)


# The second size is just what a fairseq index of as many sequences has.
@pytest.mark.parametrize("size", [20, 26 + 12 * 30, -8])
def test_a_truncated_index_is_refused(tmp_path, size):
    prefix = write_indexed(tmp_path / "data", TOKENS)
    cut(tmp_path / "data.idx", size)
    with pytest.raises(ValueError, match=r"data.idx"):
        open_source(prefix)


def test_a_corrupt_entry_is_named(tmp_path):
    prefix = write_indexed(tmp_path / "data", TOKENS)
    with open(tmp_path / "data.idx", "r+b") as file:
        file.seek(34 + 4 * 5)
        file.write(struct.pack("<i", -3))
    with pytest.raises(ValueError, match="sequence 5 lies outside"):
        open_source(prefix)[5]
    with pytest.raises(ValueError, match="sequence 5 is out of place"):
        _ = open_source(prefix).lengths


@pytest.mark.parametrize("flavour", ["fairseq", "megatron"])
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint16"])
def test_the_legacy_index_gives_the_ids_that_its_writer_was_given(tmp_path, flavour, dtype):
    tokens = sequences(30, dtype=dtype)
    source = open_source(write_legacy_indexed(tmp_path / "train.de-en.de", tokens, flavour))
    check_holds(source, [{"tokens": sequence} for sequence in tokens])
    assert source[0]["tokens"].dtype == dtype


def test_a_legacy_index_that_does_not_add_up_is_refused(tmp_path):
    prefix = write_legacy_indexed(tmp_path / "data", TOKENS)
    flip_byte(tmp_path / "data.idx", -16)
    with pytest.raises(ValueError, match="sequence 29 is out of place"):
        _ = open_source(prefix).lengths
    cut(tmp_path / "data.idx", -8)
    with pytest.raises(ValueError, match="is not the size for 30 sequences"):
        open_source(prefix)
