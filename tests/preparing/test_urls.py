"""Input and output in a bucket, against moto's S3 on loopback, with Beam and without."""

import gzip
import json
import shutil

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions

from agnoload import open_source
from agnoload.files.locations import locate
from agnoload.files.remote.url import Url
from agnoload.preparing import Corpus, prepare, prepare_on_beam
from agnoload.preparing.beam import locate_on_beam
from agnoload.preparing.inputs.files import find_parts
from tests.buckets.conftest import bucket, moto_port, point_clients_at, server  # noqa: F401
from tests.commands import main
from tests.preparing.templates import PLAIN
from tests.preparing.texts import PAIRS, contents, decoded, watch_tokeniser, write, write_lines
from tests.sources.writers import plain, write_tfrecord


@pytest.fixture
def s3(moto_port, monkeypatch, tmp_path):  # noqa: F811
    """A client with the empty bucket "corpus". Every other client is pointed at it too."""
    point_clients_at(moto_port, monkeypatch)
    monkeypatch.setenv("AGNOLOAD_CACHE", str(tmp_path / "cache"))
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{moto_port}")
    client.create_bucket(Bucket="corpus")
    yield client
    for key in keys(client):
        client.delete_object(Bucket="corpus", Key=key)


def keys(s3, prefix=""):
    found = s3.list_objects_v2(Bucket="corpus", Prefix=prefix).get("Contents", [])
    return [entry["Key"] for entry in found]


def upload(s3, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            key = path.relative_to(folder.parent).as_posix()
            s3.put_object(Bucket="corpus", Key=key, Body=path.read_bytes())


def test_a_store_in_a_bucket_has_the_bytes_of_a_local_one(s3, tmp_path, capsys):
    rows = [{"en": en, "de": de} for en, de in PAIRS]
    write(tmp_path / "in/1.json.gz", gzip.compress(json.dumps(rows).encode()))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in/2.parquet")
    encoded = [{name: text.encode() for name, text in row.items()} for row in rows]
    write_tfrecord(tmp_path / "in/3.tfrecord", encoded)
    upload(s3, tmp_path / "in")
    here = prepare(Corpus(tmp_path / "in", text=["en", "de"]), tmp_path / "here", tokenizer="bytes")
    job = ["prepare", "s3://corpus/in", "-o", "s3://corpus/out", "--tokenizer", "bytes"]
    job += ["--text", "en", "--text", "de"]
    assert main(job) == 0
    assert "Wrote 15 examples to s3://corpus/out" in capsys.readouterr().out
    stored = {key[4:]: s3.get_object(Bucket="corpus", Key=key) for key in keys(s3, "out/")}
    assert {name: got["Body"].read() for name, got in stored.items()} == contents(here.path)
    assert not list((tmp_path / "cache").glob(".unfinished*"))

    assert main(job) == 1
    assert "already holds a store" in capsys.readouterr().err
    corpus = Corpus("s3://corpus/in/*.gz", text="de")
    store = prepare(corpus, "s3://corpus/out", tokenizer="bytes", overwrite=True)
    assert decoded(store) == [(de,) for _, de in PAIRS]
    assert len(keys(s3, "out/")) == 7


def test_a_failed_upload_leaves_no_store_and_keeps_the_shards_before(s3, tmp_path, monkeypatch):
    def upload(url, *arguments, real=Url.upload, **options):
        if url.name == "manifest.json":
            raise OSError("The network is down.")
        real(url, *arguments, **options)

    text = write(tmp_path / "t.txt", "a\nb\n")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="network is down"):
        patch.setattr(Url, "upload", upload)
        prepare(text, "s3://corpus/out", tokenizer="bytes")
    with pytest.raises(ValueError, match="was interrupted"):
        open_source("s3://corpus/out")
    encoded = watch_tokeniser(monkeypatch)
    assert decoded(prepare(text, "s3://corpus/out", tokenizer="bytes")) == [("a",), ("b",)]
    assert not encoded


GLOBS = {
    "": "a b c",
    "/**/*.jsonl": "a b c",
    "/*.jsonl": "a",
    "/*/*.jsonl": "b",
    "/s?b/": "b c",
}


def test_a_glob_means_the_same_files_on_a_disk_in_a_bucket_and_on_beam(s3, tmp_path, monkeypatch):
    for name in ("a.jsonl", "sub/b.jsonl", "sub/deep/c.jsonl", ".hidden.jsonl", "_SUCCESS"):
        write_lines(tmp_path / "in" / name, [{"text": name.split("/")[-1].split(".")[0]}])
    write_lines(tmp_path / "in-too/d.jsonl", [{"text": "d"}])
    upload(s3, tmp_path / "in"), upload(s3, tmp_path / "in-too")
    # Beam would build a new client for each request, which takes most of a second.
    monkeypatch.setattr(boto3.session.Session, "client", lambda *_, **__: s3)
    FileSystems.set_options(options := PipelineOptions([]))
    for pattern, expected in GLOBS.items():
        for top, find in [
            (tmp_path, locate),
            ("s3://corpus", locate),
            ("s3://corpus", locate_on_beam),
        ]:
            parts = find_parts(Corpus(f"{top}/in{pattern}"), find)
            assert [file.found.path.name for (file,) in parts] == [
                f"{n}.jsonl" for n in expected.split()
            ]

    prepare(write(tmp_path / "old.txt", "old"), "s3://corpus/out", tokenizer="bytes")
    job = {"tokenizer": "bytes", "options": options, "overwrite": True}
    prepare_on_beam("s3://corpus/in", "s3://corpus/out/", **job)
    assert decoded(open_source("s3://corpus/out")) == [("a",), ("b",), ("c",)]
    assert len(keys(s3, "out/")) == 11


def test_the_tokeniser_and_the_template_may_be_in_a_bucket(bucket, tmp_path, byte_level):  # noqa: F811
    shutil.copytree(byte_level, bucket / "model")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Blue"}]
    write_lines(bucket / "t.jsonl", [{"messages": turns}]), write(bucket / "t.jinja", PLAIN)
    stores = []
    for number, top in enumerate(["gs://corpus", bucket, bucket.as_uri()]):
        corpus = Corpus(f"{top}/t.jsonl", chat="messages", chat_template=f"{top}/t.jinja")
        output = (tmp_path / str(number)).as_uri()
        prepare(corpus, output, tokenizer=f"{top}/model", bos=True)
        stores.append(plain(open_source(tmp_path / str(number))))
    assert stores[0] == stores[1] == stores[2]


def test_a_saved_data_set_is_read_from_a_bucket(bucket, tmp_path):  # noqa: F811
    from datasets import Dataset

    Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(str(bucket / "saved"))
    store = prepare("s3://corpus/saved", tmp_path / "store", tokenizer="bytes")
    assert decoded(store) == [("a",), ("b",)]


def test_no_message_holds_the_secrets_of_a_url(server, bucket, tmp_path):  # noqa: F811
    write(bucket / "bad.jsonl", '{"text": "a"}\n{')
    for name, message in [("none.txt", "No file or folder matches"), ("bad.jsonl", "line 2")]:
        url = f"http://me:secret@127.0.0.1:{server.port}/corpus/{name}?signature=secret"
        with pytest.raises((ValueError, OSError), match=message) as caught:
            prepare(url, tmp_path / "store", tokenizer="bytes")
        assert "secret" not in str(caught.value)
