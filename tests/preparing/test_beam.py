"""The Beam pipeline, on FnApiRunner's in-memory workers: its other modes listen on all networks."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from apache_beam.io.filesystem import FileMetadata, MatchResult
from apache_beam.io.localfilesystem import LocalFileSystem
from apache_beam.options.pipeline_options import PipelineOptions

from agnoload import open_source
from agnoload.preparing import Corpus, prepare, prepare_on_beam
from agnoload.preparing.units import Writer
from tests.commands import main
from tests.preparing.texts import PAIRS, command, contents, decoded, write
from tests.sources.writers import write_tfrecord


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    monkeypatch.setattr("agnoload.preparing.inputs.files.READ_BYTES", 300)


def test_several_workers_and_retried_bundles_give_the_local_store(
    tmp_path, tokenizer_json, monkeypatch
):
    for part, count in enumerate([90, 0, 3, *[8] * 9]):
        records = ({"q": f"the cat {part}", "a": f"sat {n} " * (n % 4)} for n in range(count))
        write(tmp_path / f"in/{part}.jsonl", "".join(json.dumps(r) + "\n" for r in records))
    corpus = Corpus(tmp_path / "in", prompt="q", answer="a", separator=" ")
    job = {"tokenizer": tokenizer_json, "bos": False, "eos": True, "shard_bytes": 400}
    here = prepare(corpus, tmp_path / "here", **job)
    written, write_unit = [], Writer.write
    monkeypatch.setattr(Writer, "write", lambda s, u: written.append(u.key) or write_unit(s, u))
    options = PipelineOptions(flags=[], direct_num_workers=3, direct_runner_bundle_repeat=1)
    prepare_on_beam(corpus, tmp_path / "store", options=options, **job)
    assert min(map(written.count, written)) >= 2
    assert contents(tmp_path / "store") == contents(here.path)
    assert len(json.loads((tmp_path / "store/manifest.json").read_text())["shards"]) > 12


def test_a_pipeline_that_died_keeps_its_shards_for_the_next(tmp_path, monkeypatch):
    files = [write(tmp_path / f"{n}.txt", f"text {n}\n" * (9 - n)) for n in range(6)]
    written, write_unit = [], Writer.write

    def die_at_the_fourth(writer, unit):
        written.append(unit.files[0].path)
        if len(written) == 4:
            raise RuntimeError("The worker is gone.")
        write_unit(writer, unit)

    monkeypatch.setattr(Writer, "write", die_at_the_fourth)
    with pytest.raises(OSError, match=r"no store was published.*worker is gone"):
        prepare_on_beam(files, tmp_path / "store", tokenizer="bytes")
    prepare_on_beam(files, tmp_path / "store", tokenizer="bytes")
    assert len(written) == 7 and not set(written[:3]) & set(written[3:])
    here = prepare_whole(files, tmp_path / "here", monkeypatch)
    assert contents(tmp_path / "store") == contents(here.path)


def prepare_whole(files, path, monkeypatch, **options):
    monkeypatch.undo()
    return prepare(files, path, tokenizer="bytes", **options)


def test_a_sample_is_the_one_that_prepare_takes(tmp_path, monkeypatch):
    files = [write(tmp_path / f"{letter}.txt", f"{letter}\n" * 10) for letter in "abcdefghij"]
    prepare_on_beam(files, tmp_path / "store", tokenizer="bytes", stop_after=45)
    here = prepare_whole(files, tmp_path / "here", monkeypatch, stop_after=45)
    assert len(here) == 50 and contents(tmp_path / "store") == contents(here.path)


def test_a_failed_pipeline_keeps_the_old_store_and_the_next_replaces_it(tmp_path):
    prepare(write(tmp_path / "old.txt", "old"), tmp_path / "store", tokenizer="bytes")
    sides = [write(tmp_path / "t.en", "a\nb\n"), write(tmp_path / "t.de", "c\n")]
    job = [*map(str, sides), "--parallel", "-o", str(tmp_path / "store"), "--tokenizer", "bytes"]
    with pytest.raises(FileExistsError, match="already holds a store"):
        prepare_on_beam(sides[0], tmp_path / "store", tokenizer="bytes")
    message = command(*job, "--overwrite", "--beam").communicate()[1]
    assert "Traceback" not in message
    assert message.splitlines()[-1].startswith("agnoload prepare: error: Parallel files need")
    assert message.endswith("or realign the files.\n")
    assert decoded(open_source(tmp_path / "store")) == [("old",)]

    write(sides[1], "c\nd\n")
    write(tmp_path / "store/.unfinished-prepare/1234.part", "from a worker that died")
    assert main(["prepare", *job, "--overwrite", "--beam=--direct_num_workers=2"]) == 0
    assert decoded(open_source(tmp_path / "store")) == [("a", "c"), ("b", "d")]
    assert len(os.listdir(tmp_path / "store")) == 11


def test_no_examples_make_no_store(tmp_path):
    with pytest.raises(ValueError, match="no examples in"):
        prepare_on_beam(write(tmp_path / "t.txt", ""), tmp_path / "store", tokenizer="bytes")
    assert not (tmp_path / "store").exists()


def here(path):
    return path.removeprefix("bucket://")


class Bucket(LocalFileSystem):
    """A Beam file system whose paths Python itself cannot open, as those of an object store."""

    @classmethod
    def scheme(cls):
        return "bucket"

    def split(self, path):
        return tuple(path.rsplit("/", 1))

    def match(self, patterns, limits=None):
        """As an object store does: every name with the prefix, matched by Beam's own rules."""
        results = []
        for pattern in patterns:
            top = Path(re.match(r"[^[*?]*", here(pattern))[0].rpartition("/")[0])
            found = {p: p.stat() for p in top.rglob("*") if p.is_file()}
            files = [FileMetadata(f"bucket://{p}", s.st_size, s.st_mtime) for p, s in found.items()]
            results.append(MatchResult(pattern, list(self.match_files(files, pattern))))
        return results

    def exists(self, path):
        return os.path.isfile(here(path))

    def create(self, path, *options):
        return LocalFileSystem(None).create(here(path), *options)

    def open(self, path, *options):
        return LocalFileSystem(None).open(here(path), *options)

    def rename(self, old, new):
        LocalFileSystem(None).rename(list(map(here, old)), list(map(here, new)))

    def delete(self, paths):
        LocalFileSystem(None).delete(list(map(here, paths)))


def test_input_and_output_may_be_on_any_of_beam_s_file_systems(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"en": en, "de": de} for en, de in PAIRS]
    write(tmp_path / "in/1.json", json.dumps(rows)), write(tmp_path / "in/_SUCCESS", "x")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in/2.parquet")
    encoded = [{name: text.encode() for name, text in row.items()} for row in rows]
    write_tfrecord(tmp_path / "in/3.tfrecord.gz", encoded, "GZIP")
    prepare(write(tmp_path / "old.txt", "old"), tmp_path / "store", tokenizer="bytes")
    corpus = Corpus(f"bucket://{tmp_path}/in", text=["en", "de"])
    prepare_on_beam(corpus, f"bucket://{tmp_path}/store", tokenizer="bytes", overwrite=True)
    assert decoded(open_source(tmp_path / "store")) == PAIRS * 3
    assert not [*(tmp_path / "store").glob("tokens.*"), *(tmp_path / "store").glob(".*/*")]


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [("gs", "apache_beam.io.gcp.gcsio", "gcp"), ("s3", "boto3", "aws")],
)
def test_a_file_system_that_beam_lacks_is_named_with_its_extra(
    tmp_path, monkeypatch, scheme, module, extra
):
    text = write(tmp_path / "t.txt", "a")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'apache-beam\[{extra}\]'"):
        prepare_on_beam(text, f"{scheme}://corpus/store", tokenizer="bytes")
    with pytest.raises(ValueError, match=r"Beam cannot reach other://.*without Beam"):
        prepare_on_beam(text, "other://corpus/store", tokenizer="bytes")


def test_a_mistyped_pipeline_option_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Beam has no option --runer"):
        prepare_on_beam("t.txt", tmp_path / "store", tokenizer="bytes", options=["--runer=Flink"])


def test_a_full_disk_is_explained(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (90_000, 90_000))"
    job = [write(tmp_path / "t.txt", "a" * 99_999), "-o", tmp_path / "s", "--tokenizer", "bytes"]
    message = command(*job, "--beam", setup=limit).communicate()[1].splitlines()[-1]
    assert f"no room to write the store {tmp_path}" in message
