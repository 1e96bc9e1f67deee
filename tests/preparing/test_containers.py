"""Text in Parquet, TFRecord, ArrayRecord, TFDS and Hugging Face files, from the real writers."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow_datasets as tfds

from tests.preparing.texts import PAIRS, read
from tests.sources.writers import cut, flip_byte, write_array_record, write_tfrecord

NESTED = {"text": ["pair.en", "pair.de"]}
ROWS = [{"id": n, "pair": {"en": en, "de": de}} for n, (en, de) in enumerate(PAIRS)]
EXAMPLES = [{"pair/en": en.encode(), "pair/de": de.encode()} for en, de in PAIRS]


def test_parquet_is_read_in_order_whatever_its_name(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "data", row_group_size=2)
    assert read(tmp_path, tmp_path / "data", **NESTED) == PAIRS


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (pa.array(["a", "b", None]), {}, "row 2: 'text' is null"),
        (pa.array([b"a", b"\xff"]), {}, "row 1: 'text' is not valid UTF-8"),
        (pa.array([b"a", b"\xff"]).view(pa.string()), {}, "row 1: invalid UTF-8"),
        (pa.array(["a"]), {"text": "body"}, "no column 'body', only 'text'"),
        (pa.array(["a" * 9999]), {"max_record_bytes": 999}, "row 0 .*longer than"),
        (pa.array([""] * 99 + ["a" * 9999]), {"max_record_bytes": 999}, "row 99: it is longer"),
    ],
)
def test_a_bad_parquet_row_is_named(tmp_path, column, options, message):
    pq.write_table(pa.table({"text": column}), tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=f"t.parquet.*{message}"):
        read(tmp_path, tmp_path / "t.parquet", **options)


def test_damaged_parquet_is_named(tmp_path):
    path = tmp_path / "t.parquet"
    for damage in (lambda: cut(path, 200), lambda: flip_byte(path, 40)):
        pq.write_table(
            pa.table({"text": ["a" * 99]}), path, compression="none", write_page_checksum=True
        )
        damage()
        with pytest.raises(ValueError, match=r"t.parquet is truncated or corrupt"):
            read(tmp_path, path)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tfrecords_are_read_compressed_or_not(tmp_path, compression):
    path = write_tfrecord(tmp_path / "train-00000-of-00001", EXAMPLES, compression)
    assert read(tmp_path, path, **NESTED) == PAIRS
    cut(path, path.stat().st_size - 6)
    with pytest.raises(ValueError, match=r"train-00000-of-00001 is .*truncated"):
        read(tmp_path, path, **NESTED)


def test_records_of_plain_text_need_no_field(tmp_path):
    for write in (write_tfrecord, write_array_record):
        path = write(tmp_path / write.__name__, [b"one text", b"and another"])
        assert read(tmp_path, path) == [("one text",), ("and another",)]


def test_a_saved_hugging_face_data_set_is_read_by_split(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {"train": Dataset.from_list(ROWS), "test": Dataset.from_list(ROWS[:1])}
    DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert read(tmp_path, tmp_path / "saved", split="train", **NESTED) == PAIRS


class TextPairs(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "pair": tfds.features.Translation(["en", "de"]),
            "turns": tfds.features.Sequence(tfds.features.Text()),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(ROWS), "test": self._generate_examples(ROWS[:1])}

    def _generate_examples(self, rows):
        for row in rows:
            yield row["id"], {"pair": row["pair"], "turns": list(row["pair"].values())}


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_tfds_text_is_read_by_split_and_slice(tmp_path, file_format):
    builder = TextPairs(data_dir=tmp_path / "tfds", file_format=file_format)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    train = read(tmp_path, builder.data_dir, split="train", **NESTED)
    assert sorted(train) == sorted(PAIRS)
    folder = tmp_path / "tfds/text_pairs"
    assert read(tmp_path, folder, split="train[1:3]", text=["turns.1", "turns.2"]) == train[1:3]
    with pytest.raises(ValueError, match=r"record 0: there is no field 'fr', only 'pair/de'"):
        read(tmp_path, folder, split="test", text="fr")
    with pytest.raises(ValueError, match="'dev'"):
        read(tmp_path, folder, split="dev", **NESTED)
