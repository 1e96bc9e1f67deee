import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import agnoload as ag
from tests.sources.writers import write_indexed

EXAMPLES = [{"tokens": [n + 1] * (n % 5 + 1) + [0]} for n in range(200)]
SIDES = ["after", "before"]


def tokens_of(source):
    return np.concatenate([example["tokens"] for example in source]).tolist()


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
    ("kind", "begins"), [("store", False), ("idx", False), ("npy", False), ("npy", True)]
)
def test_a_slice_holds_the_same_documents_when_concatenated(tmp_path, kind, begins):
    # Later documents are longer, so that a share of the tokens is another of the documents.
    docs = [np.array([*[n + 10] * (1 + n // 5), 1], np.uint16) for n in range(30)]
    docs = [doc[::-1] for doc in docs] if begins else docs
    for number, part in enumerate([docs[:9], docs[9:10], docs[10:]]):
        if kind == "store":
            ag.write_store(tmp_path / f"{number}", [{"tokens": doc} for doc in part])
        elif kind == "idx":
            write_indexed(tmp_path / f"{number}", part)
        else:
            np.save(tmp_path / f"{number}.npy", np.concatenate(part))
    path, at = tmp_path / ("*" if kind == "store" else f"*.{kind}"), {SIDES[begins]: 1}
    wholes = (
        ag.open_source(path, concatenate=True, split_at=at),
        ag.open_source(path, split_at=at if kind == "npy" else None),
    )
    for share in np.arange(3, 95, 0.7):
        train, held = (
            tokens_of(ag.open_source(whole, split=split))
            for whole, split in zip(wholes, [f"[:{share:.1f}%]", f"[{share:.1f}%:]"], strict=True)
        )
        assert train + held == np.concatenate(docs).tolist()
        assert kind != "npy" or abs(len(train) - share / 100 * len(train + held)) <= 7

    source = ag.open_source(path, concatenate=True, split_at=at, split="[10%:90%]")
    wanted = tokens_of(ag.open_source(wholes[1], split="[10%:90%]"))
    source = pickle.loads(pickle.dumps(source))
    batches = ag.Batches(source, ag.chunk(source.lengths, max_tokens=64, row_length=16))
    seen = np.concatenate([batch["tokens"][batch["tokens_segment_ids"] > 0] for batch in batches])
    assert sorted(seen) == sorted(wanted)
    with pytest.raises(ValueError, match="in the call that opens its files"):
        ag.open_source(source, split="[:50%]")
    again = pickle.loads(pickle.dumps(wholes[0]))
    if kind == "npy":
        with pytest.raises(ValueError, match="Write percentages"):
            ag.open_source(again, split="[-2:]")
    else:
        assert tokens_of(ag.open_source(again, split="[-2:]")) == [*docs[-2], *docs[-1]]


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
