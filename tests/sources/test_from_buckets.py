"""Each format gives from a bucket what it gives from a disk, and fetches no more than it needs."""

import gzip
import pickle

import numpy as np
import pyarrow as pa
import pytest

import agnoload as ag
from agnoload.core.source import Span
from tests.buckets.conftest import bucket, server  # noqa: F401
from tests.sources import writers
from tests.sources.writers import check_holds, plain

# ruff: noqa: F811 (the fixtures are imported)

END = 100
DOCUMENTS = [np.append(ids, END).astype(np.int32) for ids in writers.sequences(24, longest=300)]
EXAMPLES = [{"tokens": ids} for ids in DOCUMENTS]


def ids_of(examples):
    return [example["tokens"] for example in examples]


def flat(flavour):
    return lambda path, rows: writers.write_flat(path, np.concatenate(ids_of(rows)), flavour)


BY_RANGE = {
    "megatron": (lambda path, rows: writers.write_indexed(path, ids_of(rows)), {}),
    "legacy": (lambda path, rows: writers.write_legacy_indexed(path, ids_of(rows)), {}),
    "nanoGPT": (flat("nanoGPT"), {"dtype": "int32", "split_at": END}),
    "npy": (flat("npy"), {"split_at": END}),
    "arrow": (writers.write_arrow, {}),
    "arrow stream": (lambda path, rows: writers.write_arrow(path, rows, stream=True), {}),
    "json": (writers.write_json_lines, {}),
}
WHOLE = {
    "parquet": (writers.write_parquet, {}),
    "arrow lz4": (lambda path, rows: writers.write_arrow(path, rows, compression="lz4"), {}),
    "json gzip": (
        lambda path, rows: path.write_bytes(
            gzip.compress(writers.write_json_lines(path, rows).read_bytes())
        ),
        {},
    ),
}


def upload(bucket, kind):
    write, options = {**BY_RANGE, **WHOLE}[kind]
    (bucket / "data").mkdir()
    for number, rows in enumerate([EXAMPLES[:15], EXAMPLES[15:]]):
        write(bucket / f"data/part{number}", rows)
    return options


@pytest.mark.parametrize(
    ("kind", "limit"), [*((kind, 0) for kind in BY_RANGE), *((k, None) for k in BY_RANGE | WHOLE)]
)
def test_the_examples_and_the_identity_are_those_on_a_disk(bucket, kind, limit):
    options = upload(bucket, kind)
    source = ag.open_source("s3://corpus/d*/part*", cache_limit=limit, **options)
    check_holds(source, EXAMPLES)
    assert plain([pickle.loads(pickle.dumps(source))[20]]) == plain(EXAMPLES[20:21])
    assert source.identity == ag.open_source(bucket / "data/part*", **options).identity


@pytest.mark.parametrize("kind", [kind for kind in BY_RANGE if kind != "json"])
def test_a_piece_fetches_its_own_bytes_through_joins_pairs_and_added_ids(server, bucket, kind):
    options = upload(bucket, kind)
    sides = dict.fromkeys(["inputs", "targets"], "gs://corpus/data/part*")
    source = ag.open_source(sides, features={"x": "targets"}, bos=0, cache_limit=0, **options)
    indices = np.flatnonzero(source.lengths["x"] > 40)
    spans = {"x": Span(np.full(len(indices), 21), np.full(len(indices), 9))}
    requests, fetched = len(server.gets()), server.bytes_of()
    assert source.is_remote
    pieces = writers.unpacked(source.fetch(indices, spans)["x"])
    assert pieces == [DOCUMENTS[index][20:29].tolist() for index in indices]
    assert len(server.gets()) - requests == len(indices)
    assert server.bytes_of() - fetched == 9 * 4 * len(indices)


def test_finding_the_rows_of_an_arrow_file_fetches_none_of_their_tokens(server, bucket):
    rows = [{"ids": np.arange(20_000) + n, "label": n, "pair": [n, n]} for n in range(21)]
    table = writers.table_of(rows)
    table = table.set_column(2, "pair", table["pair"].cast(pa.list_(pa.int8(), 2)))
    size = writers.write_arrow(bucket / "a", table, stream=True).stat().st_size
    source = ag.open_source("s3://corpus/a", cache_limit=0)
    assert source.lengths["ids"].tolist() == [20_000] * 21
    assert server.bytes_of() < size / 100
    assert plain([source[17]]) == plain(rows[17:18])


@pytest.mark.parametrize("kind", WHOLE)
def test_formats_that_need_a_copy_say_so(bucket, kind):
    upload(bucket, kind)
    with pytest.raises(ValueError, match=r"cannot be read by range.* Raise cache_limit"):
        _ = ag.open_source("s3://corpus/data/part*", cache_limit=0).lengths


def test_the_copy_of_a_remote_file_counts_towards_the_limit(bucket, tmp_path):
    upload(bucket, "parquet")
    packed = sum(path.stat().st_size for path in (bucket / "data").iterdir())
    with pytest.raises(ValueError, match="Raise cache_limit"):
        _ = ag.open_source("s3://corpus/data", cache_limit=packed).lengths
    assert not list((tmp_path / "cache").rglob("*.arrow"))
    check_holds(ag.open_source("s3://corpus/data", cache_limit=100 * packed), EXAMPLES)


def test_parquet_past_the_limit_can_be_streamed_into_a_store(bucket, tmp_path):
    upload(bucket, "parquet")
    source = ag.open_source("s3://corpus/data", cache_limit=0)
    check_holds(ag.write_store(tmp_path / "store", source), EXAMPLES)


@pytest.mark.parametrize(("extra", "cause"), [("a text", "column 'extra'"), (None, "nulls in")])
def test_arrow_columns_that_are_no_ranges_can_be_left_out(bucket, extra, cause):
    table = writers.table_of(EXAMPLES).append_column("extra", [[extra] * 23 + [extra or 1]])
    writers.write_arrow(bucket / "a", table)
    with pytest.raises(ValueError, match=f"An Arrow file with .*{cause}.* cannot be read by range"):
        ag.open_source("s3://corpus/a", cache_limit=0)
    check_holds(ag.open_source("s3://corpus/a", features=["tokens"], cache_limit=0), EXAMPLES)


def test_a_saved_data_set_opens_by_split(bucket):
    import datasets

    dataset = datasets.Dataset.from_list(plain(EXAMPLES))
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(bucket / "saved")
    check_holds(ag.open_source("s3://corpus/saved", split="train", cache_limit=0), EXAMPLES)


@pytest.mark.parametrize("name", ["", "/", "/*", "/**/*.parquet", "/*/", "/sub/*/c.*", "/[a].*"])
def test_a_path_means_the_same_files_as_on_a_disk(bucket, name):
    (bucket / "data/sub/deep").mkdir(parents=True)
    for number, path in enumerate(["a", "sub/b", "sub/deep/c", "sub/.hidden"]):
        writers.write_parquet(bucket / f"data/{path}.parquet", EXAMPLES[number : number + 1])
    expected = plain(ag.open_source(f"{bucket}/data{name}"))
    assert plain(ag.open_source(f"s3://corpus/data{name}")) == expected
    assert len(expected) == {"/*/": 2, "/sub/*/c.*": 1, "/[a].*": 1}.get(name, 3)


def test_a_web_server_gives_pairs_of_files_and_stores(server, bucket):
    writers.write_indexed(bucket / "a", DOCUMENTS)
    ag.write_store(bucket / "store", EXAMPLES)
    for name in ("a", "a.bin?signature=secret", "store"):
        check_holds(ag.open_source(f"http://127.0.0.1:{server.port}/corpus/{name}"), EXAMPLES)
    with pytest.raises(FileNotFoundError, match="No file or folder matches") as raised:
        ag.open_source(f"http://127.0.0.1:{server.port}/corpus/b?signature=secret")
    assert "secret" not in str(raised.value)


def test_an_open_source_cannot_be_given_another_limit(bucket):
    writers.write_indexed(bucket / "a", DOCUMENTS)
    with pytest.raises(ValueError, match="open already"):
        ag.open_source(ag.open_source("s3://corpus/a"), cache_limit=0)
