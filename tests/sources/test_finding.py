import gzip
import os

import pytest

from agnoload.formats.opening import open_source
from tests.sources.writers import check_holds, cut, flip_byte, pairs, write_arrow, write_parquet

PAIRS = pairs(12)


@pytest.fixture
def folder(tmp_path):
    """Laid out as a Hugging Face repository is."""
    data = tmp_path / "corpus [v2]" / "data"
    data.mkdir(parents=True)
    for shard in range(3):
        write_parquet(data / f"train-0000{shard}-of-00003.parquet", PAIRS[4 * shard :][:4])
    (data.parent / "README.md").write_text("# A corpus")
    (data / "_SUCCESS").touch()
    (data / ".train-00000-of-00003.parquet.crc").write_bytes(b"crc\0")
    return data.parent


def test_a_folder_stands_for_the_data_files_below_it(folder, monkeypatch):
    (folder / "data" / "loop").symlink_to(folder)
    monkeypatch.chdir(folder)
    source = open_source(".")
    monkeypatch.chdir(folder.parent)
    check_holds(source, PAIRS)
    check_holds(open_source(folder), PAIRS)
    check_holds(open_source(folder.glob("data/*.parquet")), PAIRS)


def test_splits_are_never_joined_unasked(folder):
    write_parquet(folder / "data" / "test.parquet", PAIRS[:1])
    with pytest.raises(ValueError, match="Choose one with split="):
        open_source(folder)
    check_holds(open_source(folder, split="train"), PAIRS)
    with pytest.raises(ValueError, match=r"No file in .* has 'dev' in its name"):
        open_source(folder, split="dev")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: flip_byte(path, 0), "00001-of-00003.parquet is binary .* corrupt"),
        (lambda path: cut(path, 0), "00001-of-00003.parquet is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "lfs pull"),
        (os.unlink, "Only 2 of the 3 shards"),
    ],
)
def test_a_damaged_or_missing_shard_is_never_passed_over(folder, damage, message):
    damage(folder / "data" / "train-00001-of-00003.parquet")
    with pytest.raises(ValueError, match=message):
        open_source(folder)


def test_formats_are_not_mixed_and_files_are_not_repeated(tmp_path):
    files = write_parquet(tmp_path / "a", PAIRS), write_arrow(tmp_path / "b", PAIRS)
    with pytest.raises(ValueError, match=r"a is Parquet data, but .*b is Arrow data"):
        open_source(files)
    with pytest.raises(ValueError, match="is named twice"):
        open_source([files[0], tmp_path / "a*"])


TEXT = "Grüße\r\n" * 9


@pytest.mark.parametrize(
    "text", [TEXT.encode(), TEXT.encode("utf-16"), gzip.compress(TEXT.encode())]
)
def test_text_is_sent_to_prepare(tmp_path, text):
    (tmp_path / "corpus").write_bytes(text)
    for path in (tmp_path, tmp_path / "corpus"):
        with pytest.raises(ValueError, match="`agnoload prepare`"):
            open_source(path)


def test_what_is_not_a_regular_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"No file or folder matches .*nothing"):
        open_source(tmp_path / "nothing*")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is not a regular file"):
        open_source(tmp_path / "pipe")
