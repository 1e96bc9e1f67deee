"""A Hugging Face repository's README says what its configs and splits are."""

import datasets
import pyarrow as pa
import pytest

import agnoload as ag
from agnoload.preparing import Corpus, prepare
from tests.buckets.conftest import bucket, server  # noqa: F401
from tests.sources.writers import write_parquet

FILES = {
    "every/train-00000-of-00001": [0, 1, 2, 3],
    "sums/train-00000-of-00002": [0],
    "sums/train-00001-of-00002": [1],
    "sums/dev": [4],
    "verse/lines": [2, 3],
}
CONFIGS = """
configs:
- config_name: all
  default: true
  data_files: every/*
- config_name: sums
  data_files:
  - split: train
    path: sums/train-*
  - split: held_out
    path: [./sums/dev.parquet, verse/**]
- config_name: sample
  data_files: [sums/train-00000-*]
- config_name: by_name
  data_dir: sums
- config_name: verse
  data_dir: verse
- config_name: both
  data_dir: sums
  data_files:
  - split: test
    path: "*.parquet"
"""


def write(folder, configs=CONFIGS):
    for name, numbers in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rows = [{"ids": [n], "text": "abcde"[n]} for n in numbers]
        write_parquet(folder / f"{name}.parquet", pa.Table.from_pylist(rows))
    (folder / "README.md").write_text(f"---\nlicense: mit{configs}---\n# A corpus\n\n---\n")
    return folder


def ids(data, split=None):
    return [int(example["ids"][0]) for example in ag.open_source(data, split=split)]


@pytest.mark.parametrize(
    ("config", "split"),
    [
        (None, "train"),
        ("sums", "train"),
        ("sums", "held_out"),
        ("sample", "train"),
        ("by_name", "train"),
        ("by_name", "validation"),
        ("verse", "train"),
        ("both", "test"),
    ],
)
def test_a_split_holds_what_load_dataset_gives(tmp_path, monkeypatch, config, split):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder, name = write(tmp_path / "repo"), f"{config}/{split}" if config else split
    theirs = datasets.load_dataset(str(folder), config, split=split, cache_dir=tmp_path / "hub")
    assert ids(folder, name) == [row["ids"][0] for row in theirs]
    store = prepare(Corpus(folder, split=name), tmp_path / "store", tokenizer="bytes")
    assert [bytes(example["tokens"].tolist()).decode() for example in store] == theirs["text"]


def test_a_lone_split_needs_no_name_and_a_bucket_is_read_alike(bucket):  # noqa: F811
    for folder in (write(bucket / "repo [1]"), "s3://corpus/repo [1]", "s3://corpus"):
        assert ids(folder) == [0, 1, 2, 3]
        assert ids(folder, "verse") == [2, 3]


def test_a_web_server_gives_the_files_that_the_readme_names(server, bucket):  # noqa: F811
    write(bucket / "repo", "\nconfigs:\n- config_name: no\n  data_files: sums/dev.parquet\n")
    assert ids(f"http://127.0.0.1:{server.port}/corpus/repo", "no/train") == [4]


@pytest.mark.parametrize(
    ("configs", "split", "message"),
    [
        (CONFIGS.replace("true", "false"), "train", "no single default.* split='all/train'"),
        (CONFIGS.replace("sample", "default"), None, "no single default"),
        (CONFIGS, "prose/train", "none is called 'prose'"),
        (CONFIGS, "sums", r"\['held_out', 'train'\]. Choose one"),
        (CONFIGS, "test", "has no split 'test'"),
        (CONFIGS.replace("every/*", "../other/*"), None, "outside the repository"),
        (CONFIGS.replace("every/*", "[every"), None, "README.md cannot be read"),
        (CONFIGS.replace("path: sums", "file: sums"), None, "README.md cannot be read"),
    ],
    ids=range(8),
)
def test_what_the_readme_leaves_open_is_refused(tmp_path, configs, split, message):
    with pytest.raises(ValueError, match=message):
        ids(write(tmp_path, configs), split)


def test_a_download_that_lacks_files_is_refused(tmp_path):
    (write(tmp_path) / "sums/train-00000-of-00002.parquet").unlink()
    with pytest.raises(ValueError, match="Only 1 of the 2 shards"):
        ids(tmp_path, "sums/train")
    with pytest.raises(FileNotFoundError, match=r"README lists .*train-00000-"):
        ids(tmp_path, "sample")
