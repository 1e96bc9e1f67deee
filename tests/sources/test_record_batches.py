"""Records are decoded a batch at a time, to the same values that protobuf and TFDS give."""

import pickle

import numpy as np
import pytest
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st

import agnoload as ag
from agnoload.core.ragged import Ragged
from agnoload.formats.records import arrayrecord, reader, tfrecord
from agnoload.formats.records.tf_example import Wanted, decode_columns, decode_example
from tests.sources.writers import (
    check_holds,
    flip_byte,
    pairs,
    read_columns,
    same_batches,
    serialise,
    unpacked,
    write_array_record,
    write_tfrecord,
)

WANTED = {"ids": Wanted(np.dtype(np.int64)), "é": Wanted(np.dtype(np.float32))}
SIZES = st.integers(0, 63).flatmap(lambda bits: st.integers(-(2**bits), 2**bits - 1))


def field(tag, *contents):
    content, size = b"".join(contents), []
    left = len(content)
    while left or not size:
        size.append(left & 127 | 128 * (left > 127))
        left >>= 7
    return bytes([tag, *size]) + content


def decoded(records):
    return decode_columns(Ragged.of([np.frombuffer(each, np.uint8) for each in records]), WANTED)


def record_of(ids, floats, order=1):
    values = {
        "ids": np.array(ids, np.int64),
        "é": np.array(floats, np.float32),
        "idx": b"\xff" * 200,
    }
    entries = [serialise({name: value}) for name, value in values.items()][::order]
    # Each of these is one entry, behind a tag and a size.
    return field(
        0x0A, *(each[next(k for k in range(1, 6) if each[k] < 128) + 1 :] for each in entries)
    )


@given(
    st.lists(st.tuples(st.lists(SIZES), st.lists(st.integers(-9, 9)), st.booleans()), min_size=1)
)
def test_any_numbers_in_any_order_of_features_are_decoded(examples):
    columns = decoded([record_of(ids, floats, 1 - 2 * back) for ids, floats, back in examples])
    assert unpacked(columns["ids"]) == [ids for ids, _, _ in examples]
    assert unpacked(columns["é"]) == [floats for _, floats, _ in examples]


def test_a_changed_byte_gives_what_protobuf_gives_or_is_left_to_it():
    sound, agreed = record_of([1, 300, -100, 2**20], [0.5]), 0
    for at in range(60):
        for byte in (0, 1, 0x0A, 0x12, 0x7F, 0x80, 0xFF):
            changed = sound[:at] + bytes([byte]) + sound[at + 1 :]
            if columns := decoded([sound, changed]):
                try:
                    example = decode_example(changed)
                except ValueError:
                    assert at > sound.index(b"idx") - 1  # Features that are not read are skipped.
                    continue
                for name, column in columns.items():
                    np.testing.assert_array_equal(unpacked(column)[1], example[name])
                agreed += 1
    assert agreed > 40
    assert not any(decoded([sound, sound[:size]]) for size in range(len(sound)))


@pytest.fixture
def single_reads(monkeypatch):
    """The records that have been read one by one."""
    read, get = [], reader.Records._decoded
    monkeypatch.setattr(reader.Records, "_decoded", lambda *given: read.append(1) or get(*given))
    return read


@pytest.mark.parametrize("write", [write_tfrecord, write_array_record])
def test_shards_of_records_give_the_batches_of_a_list(tmp_path, write, single_reads):
    examples = [{**each, "weights": each["inputs"].astype(np.float32)} for each in pairs(90)]
    paths = [write(tmp_path / str(n), examples[n : n + 30]) for n in (0, 30, 60)]
    source = ag.open_source(paths, cache_dir=tmp_path / "cache")
    check_holds(source, examples)
    lengths = {name: source.lengths[name] for name in ("inputs", "targets")}
    plan, options = ag.bucket(lengths, max_tokens=128), {"aligned": {"weights": "inputs"}}
    batches = pickle.loads(pickle.dumps(ag.Batches(source, plan, **options)))
    single_reads.clear()
    same_batches(batches, ag.Batches(examples, plan, **options))
    assert not single_reads


def test_unusual_records_among_usual_ones_give_the_same_batches(tmp_path):
    def record(feature):
        return field(0x0A, field(0x0A, field(0x0A, b"tokens"), field(0x12, feature)))

    not_packed, two_runs = b"\x08\x05\x08\x06", field(0x0A, b"\x07") + field(0x0A, b"\x08")
    unusual = [record(field(0x1A, not_packed)), record(field(0x1A, two_runs)), record(b"")]
    examples = [{"tokens": np.array(ids, np.int64)} for ids in ([1, 2], [5, 6], [7, 8], [])]
    source = ag.open_source(write_tfrecord(tmp_path / "a", [examples[0], *unusual]))
    check_holds(source, examples)


def test_every_byte_of_a_tfrecord_is_verified_when_read_by_column(tmp_path):
    path = write_tfrecord(tmp_path / "a", pairs(3))
    frames = Ragged.of([np.fromfile(path, np.uint8)[: 16 + len(serialise(pairs(3)[0]))]])
    assert tfrecord.unframed(frames) is not None
    for at in range(len(frames.values)):
        frames.values[at] ^= 1
        assert tfrecord.unframed(frames) is None
        frames.values[at] ^= 1
    flip_byte(path, -6)
    with pytest.raises(ValueError, match=r"Record 2 of .* does not match its checksum"):
        read_columns(ag.open_source(path), np.arange(3), ["inputs"])


def test_array_records_are_copied_within_the_limit_and_never_depend_on_it(tmp_path, monkeypatch):
    def opened(cache, **options):
        return ag.open_source(path, cache_dir=tmp_path / cache, **options)

    examples = pairs(50)
    path = write_array_record(tmp_path / "a", examples, "group_size:64")
    # The second limit holds the compressed file, but not its copy.
    for limit in (0, path.stat().st_size // 100, 3000):
        check_holds(opened(f"small{limit}", cache_limit=limit), examples)
        assert not list((tmp_path / f"small{limit}").glob("*.records"))
    check_holds(opened("cache"), examples)
    [copy] = (tmp_path / "cache").glob("*.records")
    source = opened("cache")
    with monkeypatch.context() as patch:
        patch.delattr(arrayrecord, "_Reader")
        column = read_columns(source, np.arange(50), ["inputs"])["inputs"]
    assert unpacked(column) == [example["inputs"].tolist() for example in examples]
    flip_byte(copy, 100)
    check_holds(opened("cache"), examples)
    source = opened("cache")
    copy.unlink()
    check_holds(source, examples)


class TokenPairs(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "inputs": tfds.features.Tensor(shape=(None,), dtype=np.int32),
            "more": {"targets": tfds.features.Sequence(np.uint8), "text": tfds.features.Text()},
            "label": tfds.features.ClassLabel(num_classes=3),
            "pair": tfds.features.Tensor(shape=(2,), dtype=np.float32),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for n, each in enumerate(pairs(40)):
            more = {"targets": each["targets"], "text": "é" * n}
            inputs = each["inputs"].astype(np.int32) - 50
            yield n, {"inputs": inputs, "more": more, "label": n % 3, "pair": [n, 0.5]}


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_tfds_tokens_give_the_batches_of_its_own_decoder(tmp_path, kind, single_reads):
    builder = TokenPairs(data_dir=tmp_path, file_format=kind)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    builder.download_and_prepare(download_config=config)
    source = ag.open_source(builder, split="train[5:]+train[:2]")
    examples = list(source)
    check_holds(source, examples)
    plan = ag.bucket({n: source.lengths[n] for n in ("inputs", "more/targets")}, max_tokens=128)
    features = ["inputs", "more/targets", "label", "pair"]
    batches = ag.Batches(source, plan, features=features)
    single_reads.clear()
    same_batches(batches, ag.Batches(examples, plan, features=features))
    assert not single_reads
