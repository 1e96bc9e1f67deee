import glob
import os
from pathlib import Path

import pytest

from agnoload.formats.listing import ListedPath, expand, files_below

NAMES = [
    "a.jsonl",
    "b.txt",
    ".hidden.jsonl",
    "_SUCCESS",
    "sub/b.jsonl",
    "sub/deep/c.jsonl",
    "sub/.git/d.jsonl",
    "sub2/B.JSONL",
]
PATTERNS = [
    "*",
    "*.jsonl",
    "**/*.jsonl",
    "**",
    "*/*",
    "s?b/**/[bc].*",
    ".*",
    "**/deep",
    "x*",
    "x/*",
]


@pytest.fixture
def root(tmp_path):
    for name in NAMES:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).touch()
    return tmp_path / "data"


def children(folder):
    """A bucket, which has keys and no folders."""
    keys = [f"s3://bucket/data/{name}" for name in NAMES]
    below = [key.removeprefix(f"{folder}/") for key in keys if key.startswith(f"{folder}/")]
    return {key.split("/")[0]: "/" in key for key in below}


def relative(paths, root):
    return [os.path.relpath(str(path), str(root)) for path in paths]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_glob_means_the_same_on_a_disk_and_in_a_bucket(root, pattern):
    expected = relative(sorted(map(Path, glob.glob(f"{root}/{pattern}", recursive=True))), root)
    assert sorted(relative(expand(root / pattern), root)) == sorted(expected)
    bucket = ListedPath("s3://bucket/data", children)
    assert relative(expand(bucket / pattern), bucket) == relative(expand(root / pattern), root)


def test_a_folder_means_the_same_on_a_disk_and_in_a_bucket(root):
    expected = ["a.jsonl", "b.txt", "sub/b.jsonl", "sub/deep/c.jsonl", "sub2/B.JSONL"]
    for folder in (root, ListedPath("s3://bucket/data", children)):
        assert relative(files_below(folder, lambda _: False), folder) == expected


def test_a_link_back_up_repeats_no_file(root):
    (root / "sub" / "up").symlink_to(root)
    assert relative(expand(root / "**/c.jsonl"), root) == ["sub/deep/c.jsonl"]
