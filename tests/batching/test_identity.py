"""A state names the data, and a resume on any other is refused."""

import json
import pickle

import numpy as np
import pytest

import agnoload as ag

DOCS = [{"tokens": np.full(16, k + 5), "loss_mask": np.arange(16) // 8} for k in range(100)]
SWAPPED = [*DOCS[:40], DOCS[41], DOCS[40], *DOCS[42:]]


class DataSet:
    def __init__(self, examples, noise=lambda: 0):
        self.examples, self.noise = examples, noise

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return {**self.examples[index], "tokens": self.examples[index]["tokens"] + self.noise()}


def batches(source, plan=None, **options):
    lengths = ag.open_source(source).lengths["tokens"]
    return ag.Batches(source, plan or ag.bucket(lengths, max_tokens=170), **options)


def shifted(source, by, **options):
    return ag.open_source(source, transform=lambda e: {**e, "tokens": e["tokens"] + by}, **options)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("stores"), {"a": DOCS, "copy": DOCS, "b": SWAPPED}
    return {name: ag.write_store(folder / name, docs) for name, docs in kinds.items()}


OTHER = {
    "store": lambda s: (s["a"], s["b"]),
    "list": lambda s: (DOCS, SWAPPED),
    "list to store": lambda s: (DOCS[::-1], s["a"]),
    "data set": lambda s: (DataSet(DOCS), DataSet(DOCS[::-1])),
    "transform": lambda s: (shifted(s["a"], 1), shifted(s["a"], 2)),
    "eos": lambda s: (ag.open_source(s["a"], eos=2), ag.open_source(s["a"], eos=3)),
    "eos of a list": lambda s: (ag.open_source(DOCS, eos=2), ag.open_source(DOCS, eos=3)),
    "mask": lambda s: (DOCS, [{**doc, "loss_mask": np.arange(16) // 9} for doc in DOCS]),
}


@pytest.mark.parametrize("name", OTHER)
def test_other_data_is_refused_by_every_way_of_resuming_unless_it_is_accepted(stores, name):
    old, new = OTHER[name](stores)
    state = json.loads(json.dumps(batches(old).state(5)))
    assert batches(old).resume(state)[1] == 5
    plan = batches(new).plan.resume(state)[0]
    for resume in (
        lambda: batches(new).resume(state),
        lambda: batches(new).resume(plan.state(7)),
        lambda: batches(new).with_plan(plan),
        lambda: batches(new, pickle.loads(pickle.dumps(plan.skip(at_step=5, steps=1)))),
    ):
        with pytest.raises(ValueError, match=r"other content.*accept_other_data=True"):
            resume()
    accepted = batches(new, accept_other_data=True).resume(state)[0]
    for later in (accepted.state(6), accepted.plan.state(6)):
        assert batches(new).resume(later)[1] == 6


@pytest.mark.parametrize("options", [{}, {"eos": 2}, {"split": "[:90%]"}])
def test_a_random_transform_is_known_by_its_cache_key(stores, tmp_path, options):
    rng = np.random.default_rng(0)

    def noisy(example):
        return {**example, "tokens": example["tokens"] + rng.integers(1000)}

    old, same, other = (
        batches(
            ag.open_source(
                stores["a"], transform=noisy, cache_key=key, cache_dir=tmp_path, **options
            )
        )
        for key in ("v1", "v1", "v2")
    )
    assert same.resume(old.state(5))[1] == 5 and same.facts == old.facts != other.facts
    with pytest.raises(ValueError, match="a transform with another cache_key"):
        other.resume(old.state(5))


def test_other_masks_are_refused(stores):
    with pytest.raises(ValueError, match="other masks"):
        batches(stores["a"], loss_mask=False).resume(batches(stores["a"]).state(5))


def test_the_same_data_in_another_place_or_form_resumes(stores):
    state = batches(stores["a"]).state(5)
    for same in (stores["copy"], DOCS, DataSet(DOCS)):
        assert batches(same, pad_value=1, extra_keys=["epoch"]).resume(state)[1] == 5


def test_a_random_data_set_resumes_and_a_checkpoint_draws_nothing_from_it():
    rng = np.random.default_rng(0)
    old, new = (batches(DataSet(DOCS, lambda: rng.integers(1000))) for _ in range(2))
    before = rng.bit_generator.state
    assert new.resume(old.state(5))[1] == 5 and rng.bit_generator.state == before


def test_a_source_counts_from_the_step_at_which_it_joins():
    plan = ag.bucket(ag.mix({"a": [16] * 100}), max_tokens=170, num_steps=30)
    more = plan.remix(at_step=10, weights=[1, 1], add={"b": [16] * 100})
    plain = [{"tokens": doc["tokens"]} for doc in DOCS]
    old, new = (ag.Batches({"a": plain, "b": b}, more) for b in (DOCS, SWAPPED))
    assert new.resume(ag.Batches({"a": plain}, plan).state(5))[0].plan == more
    assert new.resume(old.state(10))[1] == 10
    with pytest.raises(ValueError, match=r"\['b'\] have other content"):
        new.resume(old.state(11))
