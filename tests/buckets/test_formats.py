"""Every format gives the same examples and batches from a bucket as from a disk."""

import http.server
import multiprocessing
import pickle
import shutil
import threading
from functools import partial

import fsspec
import numpy as np
import pytest

import agnoload as ag
from tests.sources import writers
from tests.sources.test_store import write_shards
from tests.sources.writers import check_holds, plain, prefetch

EXAMPLES = [{"tokens": np.append(ids + 2, 2)} for ids in writers.sequences(30, longest=200)]


def tokens_of(examples):
    return [example["tokens"].astype(np.uint16) for example in examples]


BY_RANGE = {
    "store": ag.write_store,
    "megatron": lambda path, some: writers.write_indexed(path, tokens_of(some)),
    "fairseq": lambda path, some: writers.write_indexed(path, tokens_of(some), "fairseq"),
    "flat": lambda path, some: writers.write_flat(path, np.concatenate(tokens_of(some))),
    "arrow": writers.write_arrow,
    "tfrecord": writers.write_tfrecord,
    "array_record": writers.write_array_record,
    "json": lambda path, some: writers.write_json_lines(path.with_suffix(".jsonl"), some),
}
WHOLE = {
    "arrow_lz4": partial(writers.write_arrow, compression="lz4"),
    "parquet": writers.write_parquet,
}


def write_parts(bucket, kind):
    """Returns the options with which they are opened."""
    (bucket / "dönnées +%20").mkdir()
    for number, some in enumerate([EXAMPLES[:12], EXAMPLES[12:13], EXAMPLES[13:]]):
        (BY_RANGE | WHOLE)[kind](bucket / f"dönnées +%20/part{number}", some)
    return {"dtype": "uint16", "split_at": 2} if kind == "flat" else {}


def batches_of(source):
    plan = ag.pack(source.lengths, max_tokens=512, row_length=128, too_long="split")
    return [{k: np.asarray(v).tobytes() for k, v in b.items()} for b in ag.Batches(source, plan)]


@pytest.mark.parametrize(
    ("kind", "limit"),
    [(kind, 0) for kind in BY_RANGE] + [(kind, None) for kind in BY_RANGE | WHOLE],
)
def test_batches_are_the_same_bytes_as_from_a_disk(server, bucket, kind, limit):
    options = write_parts(bucket, kind)
    remote = ag.open_source("s3://corpus/dönnées +%20/part*", cache_limit=limit, **options)
    local = ag.open_source(bucket / "dönnées +%20/part*", **options)
    assert remote.is_remote or limit is None
    assert remote.identity == local.identity
    assert batches_of(remote) == batches_of(local)
    check_holds(pickle.loads(pickle.dumps(remote)), EXAMPLES)


@pytest.mark.parametrize("kind", BY_RANGE)
def test_a_second_run_fetches_only_the_examples_that_it_reads(server, bucket, kind, tmp_path):
    options = write_parts(bucket, kind)
    url = "gs://corpus/dönnées +%20/part*"
    assert ag.open_source(url, cache_limit=0, **options).lengths
    source = ag.open_source(url, cache_limit=0, **options)
    assert source.lengths
    server.served.clear()
    ids = np.array([20, 3, 27])
    prefetch(source, ids)
    assert plain(source[i] for i in ids) == plain(EXAMPLES[i] for i in ids)
    assert len(server.served) == 3
    kept = b"".join(file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file())
    assert not any(ids[:8].tobytes() in kept for ids in tokens_of(EXAMPLES) if len(ids) > 8)


@pytest.mark.parametrize("kind", WHOLE)
def test_formats_that_need_a_disk_say_so(bucket, kind):
    write_parts(bucket, kind)
    with pytest.raises(ValueError, match=r"cannot be read by range.*cache_limit is 100\b"):
        assert ag.open_source("s3://corpus/dönnées +%20", cache_limit=100).lengths


@pytest.mark.parametrize("root", ["gs://corpus", "az://corpus", "http", "file", "memory://corpus"])
def test_every_scheme_reads_a_sharded_store(server, bucket, root):
    examples = [{"tokens": e["tokens"] * n, "label": np.int8(n)} for n, e in enumerate(EXAMPLES)]
    write_shards(bucket / "web", [examples[:2], examples[2:20], examples[20:]], {})
    if root == "memory://corpus":
        fsspec.filesystem("memory").put(f"{bucket}/web/", "/corpus/web", recursive=True)
    root = {"http": f"http://127.0.0.1:{server.port}/corpus", "file": bucket.as_uri()}.get(
        root, root
    )
    for limit in (0, None):
        check_holds(ag.open_source(f"{root}/web", cache_limit=limit), examples)


@pytest.mark.parametrize("kind", ["array_record", "tfrecord"])
def test_a_tfds_folder_is_read_by_range(bucket, tmp_path, kind):
    import tensorflow_datasets as tfds

    from tests.sources.test_tfds import NestedPairs

    builder = NestedPairs(data_dir=tmp_path / "built", file_format=kind)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    builder.download_and_prepare(download_config=config)
    shutil.copytree(tmp_path / "built", bucket / "tfds")
    remote = ag.open_source("gs://corpus/tfds/nested_pairs", split="train[3:]", cache_limit=0)
    local = ag.open_source(builder, split="train[3:]")
    assert plain(pickle.loads(pickle.dumps(remote))) == plain(local)
    assert plain([remote.lengths]) == plain([local.lengths])
    assert remote.identity == local.identity


@pytest.mark.parametrize("options", ["group_size:7,brotli", "group_size:1,uncompressed"])
def test_array_records_across_blocks_are_read_by_range_and_checked(bucket, options):
    random = np.random.default_rng(0)
    examples = [{"x": random.integers(0, 2**60, n)} for n in [20_000, *range(0, 300, 7)]]
    path = writers.write_array_record(bucket / "data", examples, options)
    assert plain(ag.open_source("s3://corpus/data", cache_limit=0)) == plain(examples)
    writers.flip_byte(path, 70_000)
    with pytest.raises(ValueError, match="s3://corpus/data is truncated or corrupt"):
        ag.open_source("s3://corpus/data", cache_limit=0)[0]


def read_in_child(source, answers):
    answers.put(plain(source))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("method", "limit"), [("fork", 0), ("fork", None), ("spawn", 0)])
def test_a_child_reads_after_its_parent_has(documents, method, limit):
    source = ag.open_source("s3://corpus/web", cache_limit=limit)
    prefetch(source, np.arange(50))
    assert plain([source[0]]) == plain(documents[:1])
    context = multiprocessing.get_context(method)
    answers = context.Queue()
    child = context.Process(target=read_in_child, args=(source, answers), daemon=True)
    child.start()
    assert answers.get(timeout=60) == plain(documents)
    child.join()
    assert plain(source) == plain(documents)


def test_a_plain_web_server_is_read_in_whole_files_or_not_at_all(documents, bucket):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=bucket)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}/web"
        try:
            assert plain(ag.open_source(url)) == plain(documents)  # One block is the whole file.
            with pytest.raises(ValueError, match="does not serve byte ranges"):
                ag.open_source(url, cache_limit=0)[3]
        finally:
            web.shutdown()
