import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import agnoload as ag

EXAMPLES = [{"tokens": [n + 1] * (n % 5 + 1) + [0]} for n in range(200)]


def firsts(source):
    return [int(example["tokens"][0]) - 1 for example in source]


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    ag.write_store(folder / "store", EXAMPLES)
    pq.write_table(pa.Table.from_pylist(EXAMPLES), folder / "all.parquet")
    (folder / "splits").mkdir()
    for name, part in {
        "train-0": EXAMPLES[:70],
        "train-1": EXAMPLES[70:],
        "test": EXAMPLES[:3],
    }.items():
        (folder / f"splits/{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    return {
        "list": (EXAMPLES, ""),
        "dict": ({"train": EXAMPLES, "test": EXAMPLES[:3]}, "train"),
        "store": (folder / "store", ""),
        "open": (ag.open_source(folder / "store"), ""),
        "parquet": (folder / "all.parquet", ""),
        "folder": (folder / "splits", "train"),
    }


@pytest.mark.parametrize("form", ["list", "dict", "store", "open", "parquet", "folder"])
def test_any_source_is_held_out(forms, form):
    data, name = forms[form]
    train, held = (
        ag.open_source(data, split=name + part, bos=999) for part in ("[:90%]", "[90%:]")
    )
    assert len(train) == 180 and (train.identity is None or train.identity != held.identity)
    held = pickle.loads(pickle.dumps(held))
    assert held.lengths["tokens"].tolist() == [len(e["tokens"]) + 1 for e in EXAMPLES[180:]]
    plan = ag.bucket(held.lengths, max_tokens=999, max_shapes=1, shuffle=False)
    assert ag.Batches(held, plan)[0]["tokens"][:20, 1].tolist() == list(range(181, 201))


@pytest.mark.parametrize(
    ("split", "wanted"),
    [
        ("train[5:8]", [5, 6, 7]),
        ("train[-2:]", [198, 199]),
        ("train[99.5%:]", [199]),
        (" train[ -1% : 1_000 ] ", [198, 199]),
        ("train[:1%] + train[-1:]+test", [0, 1, 199, 0, 1, 2]),
    ],
)
def test_the_notation(forms, split, wanted):
    assert firsts(ag.open_source(forms["folder"][0], split=split)) == wanted


def test_slices_meet_without_a_gap_at_any_size():
    for size in range(4, 60):
        parts = ("[:25%]", "[25%:-25%]", "[75%:]")
        found = [n for part in parts for n in firsts(ag.open_source(EXAMPLES[:size], split=part))]
        assert found == list(range(size))


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("[:0.1%]", "holds none of the 200 examples"),
        ("[:101%]", "past 100%"),
        ("[:0.99]", "is no slice"),
        ("[::2]", "is no slice"),
        ("train[:5]", "has no splits"),
    ],
)
def test_a_slice_that_cannot_be(forms, split, message):
    with pytest.raises(ValueError, match=message):
        ag.open_source(forms["store"][0], split=split)


@pytest.mark.parametrize(
    ("split", "start", "stop"),
    [("[:99%]", 0, 990), ("[99%:]", 990, 1000), ("[10%:300]", 100, 300), ("[250:-50]", 250, 950)],
)
def test_concatenated_files_are_sliced_by_tokens(tmp_path, split, start, stop):
    tokens = np.arange(1, 1001, dtype=np.uint16)
    tokens[9::10] = 0
    for number, part in enumerate(np.split(tokens, [100, 300])):
        np.save(tmp_path / f"{number}.npy", part)
    source = ag.open_source(tmp_path / "*.npy", concatenate=True, split_at=0, split=split)
    assert np.array_equal(np.concatenate([e["tokens"] for e in source]), tokens[start:stop])
    batches = ag.Batches(source, ag.chunk(source.lengths, max_tokens=64, row_length=16))
    seen = np.concatenate([batch["tokens"][batch["tokens_segment_ids"] > 0] for batch in batches])
    assert np.array_equal(np.sort(seen), np.sort(tokens[start:stop]))
    assert max(batch["tokens_positions"].max() for batch in batches) <= 9


@pytest.mark.parametrize("form", ["list", "store", "folder"])
def test_a_transform_runs_only_on_the_slice_and_each_has_its_own_lengths(forms, form, tmp_path):
    (data, name), seen = forms[form], set()

    def repeated(example):
        seen.add(first := int(example["tokens"][0]))
        return {"tokens": [first] * first}

    for start in (10, 20):
        options = {"transform": repeated, "cache_key": "v1", "cache_dir": tmp_path}
        source = ag.open_source(data, split=f"{name}[{start}:{start + 3}]", **options)
        assert source.lengths["tokens"].tolist() == [start + 1, start + 2, start + 3]
        again = ag.open_source(ag.open_source(data, split=f"{name}[{start}:]"), split="[1:2]")
        assert firsts(again) == [start + 1]
    assert seen == {11, 12, 13, 21, 22, 23}
