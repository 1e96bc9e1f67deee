"""Bytes that are hurt on their way into the cache, or while they lie there."""

import os

import numpy as np
import pytest

import agnoload as ag
from tests.sources.test_damage import TOKENS, largest, rot, write_mds
from tests.sources.writers import plain, write_arrow, write_indexed


def hurt_in_transit(server, monkeypatch, word, times):
    """Flip a bit in the last byte of the next few large answers for a file."""
    read, left = server.read, [times]

    def spoiled(method, key, headers):
        status, headers, body = read(method, key, headers)
        if method == "GET" and word in key and left[0] and len(body) > 1000 * (word != ".crc"):
            left[0] -= 1
            body = body[:-1] + bytes([body[-1] ^ 1])
        return status, headers, body

    monkeypatch.setattr(server, "read", spoiled)
    return left


@pytest.mark.parametrize("word", [".values.", ".crc", ".mds"])
def test_a_block_that_is_hurt_in_transit_is_fetched_again(server, bucket, monkeypatch, word):
    (write_mds if word == ".mds" else ag.write_store)(bucket / "web", TOKENS)
    left = hurt_in_transit(server, monkeypatch, word, 1)
    assert plain(ag.open_source("s3://corpus/web")) == plain(TOKENS) and left == [0]
    fetched = len(server.gets(word))
    assert plain(ag.open_source("s3://corpus/web")) == plain(TOKENS)
    assert len(server.gets(word)) == fetched


def test_a_block_that_keeps_failing_is_an_error_that_does_not_last(server, bucket, monkeypatch):
    ag.write_store(bucket / "web", TOKENS)
    hurt_in_transit(server, monkeypatch, ".values.", 2)
    source = ag.open_source("s3://corpus/web")
    with pytest.raises(ValueError, match=r"s3://corpus/web is damaged: in tokens\.values"):
        source[3]
    assert plain(source) == plain(TOKENS)


@pytest.mark.parametrize("kind", ["store", "megatron", "arrow"])
def test_a_damaged_copy_of_any_format_is_fetched_again(server, bucket, tmp_path, kind):
    if kind == "megatron":
        write_indexed(bucket / "web", [example["tokens"] for example in TOKENS])
    else:
        (write_arrow if kind == "arrow" else ag.write_store)(bucket / "web", TOKENS)
    assert plain(ag.open_source("s3://corpus/web")) == plain(TOKENS)
    copy = largest(tmp_path / "cache")
    sound = copy.read_bytes()
    rot(copy, len(sound) // 2)
    assert plain(source := ag.open_source("s3://corpus/web")) == plain(TOKENS)
    assert copy.read_bytes() == sound
    if kind != "arrow":
        os.truncate(copy, len(sound) - 100)
        assert plain(source) == plain(TOKENS)


def test_reads_by_range_fetch_no_checksums_of_tokens(server, bucket):
    store = ag.write_store(bucket / "web", TOKENS)
    source = ag.open_source("s3://corpus/web", cache_limit=0)
    assert np.array_equal(source[1]["tokens"], TOKENS[1]["tokens"])
    assert not server.gets(largest(store.path).name.split(".")[2] + ".crc")
