import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds

from agnoload import open_source
from tests.sources.writers import check_holds, plain, sequences

TOKENS = sequences(40)


class NestedPairs(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "id": np.int64,
            "pair": {"en": tfds.features.Text(), "ids": tfds.features.Sequence(np.int32)},
            "frames": tfds.features.Tensor(shape=(None, 2), dtype=np.float32),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(40), "test": self._generate_examples(3)}

    def _generate_examples(self, count):
        for n in range(count):
            flat = expected(n)
            pair = {"en": flat["pair/en"], "ids": flat["pair/ids"]}
            yield n, {"id": n, "pair": pair, "frames": flat["frames"]}


def expected(n):
    frames = np.full((n % 5 + 1, 2), n, np.float32)
    return {"id": n, "pair/en": f"é {n}".encode(), "pair/ids": TOKENS[n], "frames": frames}


@pytest.fixture(scope="module")
def builders(tmp_path_factory):
    built = {}
    for kind in ("array_record", "tfrecord"):
        built[kind] = NestedPairs(data_dir=tmp_path_factory.mktemp(kind), file_format=kind)
        config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
        built[kind].download_and_prepare(download_config=config)
    return built


@pytest.fixture(params=["array_record", "tfrecord"])
def builder(request, builders):
    return builders[request.param]


@pytest.mark.parametrize("split", ["train", "train[25%:80%]", "train[-3:]+test"])
def test_a_split_has_the_examples_that_tfds_gives_in_its_order(builders, builder, split):
    # TFDS shuffles by a hash of the keys, so both builds have one order.
    ids = [example["id"] for example in builders["array_record"].as_data_source(split=split)]
    for data in (builder, builder.data_dir):
        check_holds(open_source(data, split=split), [expected(n) for n in ids])


def test_a_data_source_is_read_from_its_files_so_that_its_lengths_are_cached(builders, tmp_path):
    for split in ("train[:10]", "train[10:20]"):
        data = builders["array_record"].as_data_source(split=split)
        source = open_source(data, cache_dir=tmp_path)
        check_holds(source, [expected(example["id"]) for example in data])
    assert len(list(tmp_path.glob("*.lengths"))) == 2
    assert len(open_source(builders["array_record"].as_data_source(), split="test")) == 3


def test_the_decoding_that_a_data_source_was_given_is_kept(builders):
    raw = tfds.decode.DeserializeMethod.RAW_BYTES
    data = builders["array_record"].as_data_source(split="test", deserialize_method=raw)
    assert list(open_source(data)) == [{"record": record} for record in data]


def test_nested_features_are_selected_and_survive_pickling(builder):
    above = builder.data_path.parent
    source = open_source(above, split="test", features={"n": "id", "tokens": "pair/ids"})
    examples = [{"n": e["n"], "tokens": TOKENS[e["n"]]} for e in source]
    assert sorted(e["n"] for e in plain(examples)) == [0, 1, 2]
    check_holds(pickle.loads(pickle.dumps(source)), examples)
    assert source[0]["tokens"].dtype == np.int32


def test_features_that_were_not_chosen_are_not_decoded(builder, monkeypatch):
    def refuse(self, value):
        raise RuntimeError("Text was decoded.")

    monkeypatch.setattr(tfds.features.Text, "decode_example_np", refuse)
    assert len(open_source(builder, split="test", features=["frames"]).lengths["frames"]) == 3
    with pytest.raises(ValueError, match=r"Record 0 of .* cannot be decoded.* Text was decoded"):
        open_source(builder, split="test")[0]


class Sentences(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"pair": tfds.features.Translation(["de", "en"]), "title": tfds.features.Text()}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for n in range(4):
            yield n, {"pair": {"de": "ü" * n, "en": f"u {n}"}, "title": str(n)}


def test_plain_text_is_read_as_tfds_reads_it(tmp_path):
    built = Sentences(data_dir=tmp_path, file_format="array_record")
    built.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    theirs = list(built.as_data_source(split="train"))
    pairs = [{f"pair/{name}": text for name, text in e["pair"].items()} for e in theirs]
    assert list(open_source(built, features=["pair"])) == pairs
    titled = [{**pair, "title": e["title"]} for pair, e in zip(pairs, theirs, strict=True)]
    assert list(open_source(built)) == titled


def test_tensorflow_is_not_imported(builders):
    script = """if True:
        import sys
        from agnoload import open_source
        for folder in sys.argv[1:]:
            print(open_source(folder, split="train").lengths["pair/ids"].sum())
            assert "tensorflow" not in sys.modules
    """
    folders = [builder.data_dir for builder in builders.values()]
    output = subprocess.check_output([sys.executable, "-c", script, *folders], text=True)
    assert output.split() == [str(sum(map(len, TOKENS)))] * 2


@pytest.mark.parametrize("split", [None, "dev", "train[nonsense]", "train[0:0]"])
def test_a_split_that_is_not_there_is_refused(builder, split):
    with pytest.raises(ValueError, match="split="):
        open_source(builder, split=split)


def test_a_builder_must_be_prepared(tmp_path):
    with pytest.raises(ValueError, match=r"Call download_and_prepare\(\)"):
        open_source(NestedPairs(data_dir=tmp_path), split="train")


def test_damage_to_a_build_is_named(builder, tmp_path):
    folder = shutil.copytree(builder.data_dir, tmp_path / "copy")
    shard = next(folder.glob("*train*00001-of-00003"))
    shutil.copy(next(folder.glob("*test*00000-of-*")), shard)
    with pytest.raises(
        ValueError, match=r"00001-of-00003 has . records, but dataset_info.json says"
    ):
        open_source(folder, split="train")
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="00001-of-00003 is missing"):
        open_source(folder, split="train")
    (folder / "dataset_info.json").write_text("{")
    with pytest.raises(ValueError, match="TFDS cannot read the description"):
        open_source(folder, split="train")
