"""Data that the user already holds as Python objects."""

import collections
import dataclasses

import grain
import numpy as np
import pytest
import torch

from agnoload import open_source, write_store
from tests.sources.writers import check_holds, pairs, plain, sequences

PAIRS = pairs(30)


def test_lists_become_arrays_and_an_empty_one_holds_integers():
    source = open_source([[], [1, 2]])
    check_holds(source, [{"tokens": np.array([])}, {"tokens": np.array([1, 2])}])
    assert source[0]["tokens"].dtype == np.int64


@pytest.mark.parametrize(
    "kind", [collections.namedtuple("Pair", "a b"), dataclasses.make_dataclass("Pair", "ab"), dict]
)
def test_fields_become_features(kind):
    source = open_source([kind(a=[1], b={"c": [2, 3], "d": "text"})])
    check_holds(source, [{"a": np.array([1]), "b/c": np.array([2, 3]), "b/d": "text"}])


def test_a_grain_dataset_is_read_through_its_steps():
    dataset = grain.MapDataset.source(PAIRS).shuffle(seed=1).map(lambda e: {"x": e["inputs"]})
    source = open_source(dataset)
    check_holds(source, list(dataset))
    with pytest.raises(IndexError):
        source[30]


def test_a_grain_dataset_that_repeats_or_filters_is_refused():
    dataset = grain.MapDataset.source(PAIRS)
    with pytest.raises(ValueError, match=r"is infinite.* num_epochs="):
        open_source(dataset.repeat())
    with pytest.raises(ValueError, match=r"Example .* is None, as from a filter"):
        _ = open_source(dataset.filter(lambda e: len(e["inputs"]) > 5)).lengths


def test_a_torch_dataset_of_tuples_is_named_by_position():
    tokens, labels = torch.arange(12).view(4, 3), torch.arange(4.0, requires_grad=True)
    dataset = torch.utils.data.Subset(torch.utils.data.TensorDataset(tokens, labels), [3, 1])
    source = open_source(dataset, features={"tokens": "0", "label": "1"})
    check_holds(source, [{"tokens": tokens[i].numpy(), "label": float(i)} for i in (3, 1)])


def test_a_transform_gets_items_as_they_are_and_its_errors_name_the_example():
    source = open_source([7, 2, 0], transform=lambda n: [14 // n] * n)
    assert plain([source[1]]) == [{"tokens": [7, 7]}]
    with pytest.raises(ZeroDivisionError, match="Example 2 was being transformed"):
        _ = source.lengths


def test_lengths_are_not_measured_until_they_are_asked_for():
    seen = []
    source = open_source(PAIRS, transform=lambda example: seen.append(1) or example)
    source[3]
    assert len(seen) == 1


def test_a_transform_with_random_lengths_is_refused():
    random = np.random.default_rng(0)
    source = open_source(PAIRS, transform=lambda e: e["inputs"][: random.integers(9)])
    with pytest.raises(ValueError, match="twice gave different lengths"):
        _ = source.lengths


def test_sources_are_joined_in_the_order_given(tmp_path):
    write_store(tmp_path / "store", PAIRS[:10])
    joined = open_source([open_source(PAIRS[10:]), open_source(tmp_path / "store")])
    check_holds(joined, PAIRS[10:] + PAIRS[:10])


def test_a_dict_pairs_up_anything(tmp_path):
    write_store(tmp_path / "store", PAIRS)
    extra = sequences(30, seed=5)
    source = open_source({"targets": tmp_path / "store", "extra": extra})
    expected = [{"targets": p["targets"], "extra": e} for p, e in zip(PAIRS, extra, strict=True)]
    check_holds(source, expected)
    with pytest.raises(ValueError, match="The data for 'x' have the features"):
        open_source({"x": PAIRS})


def test_a_mask_follows_its_tokens_through_a_renaming(tmp_path):
    examples = [{"tokens": tokens, "mask": tokens > 50} for tokens in sequences(9)]
    write_store(tmp_path / "store", examples, aligned={"mask": "tokens"})
    both = open_source(tmp_path / "store", features={"ids": "tokens", "loss": "mask"})
    assert (both.aligned, list(both.lengths)) == ({"loss": "ids"}, ["ids"])
    check_holds(
        open_source(tmp_path / "store", features=["mask"]), [{"mask": e["mask"]} for e in examples]
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PAIRS, {"features": "inputs"}, "features='inputs' is not a list"),
        (PAIRS, {"features": []}, "one or more names"),
        (PAIRS, {"transform": "gpt2"}, "cannot be called"),
        (PAIRS, {"cache_key": 3}, "is not a name"),
        (PAIRS, {"split": "train"}, "has no splits"),
        ({"train": PAIRS, "test": PAIRS}, {}, "Choose one with split="),
        (iter(PAIRS), {}, "needs random access"),
        (None, {}, "is not a path"),
        ({}, {}, "names of features"),
        ([], {}, "has no examples"),
        (["path", PAIRS[0]], {}, "both paths and other things"),
        ([{"a/b": [1], "a": {"b": [2]}}], {}, "both called 'a/b'"),
        ([{"text": "Hi", "label": 1}], {}, "Pass transform=.* `agnoload prepare`"),
        ([[1], [0.5]], {}, r"Example 1 has float64\[1\] .* one dtype"),
        ([[[1, 2]], [[1, 2, 3]]], {}, "differs only in its first dimension"),
        ([{"a": [1]}, {"a": None}], {}, "Example 1 has the sequence features"),
    ],
)
def test_bad_arguments_say_what_to_do(data, options, message):
    with pytest.raises(ValueError, match=message):
        _ = open_source(data, **options).lengths


def test_a_transform_that_stops_does_not_pass_for_the_end_of_the_data(tmp_path):
    def transform(example):
        if example["tokens"][0] == 2:
            raise StopIteration("ran dry")
        return example

    stored = write_store(tmp_path / "store", [{"tokens": [n]} for n in range(5)])
    source = open_source(stored, transform=transform)
    for read in (list, lambda source: source.__getitems__([1, 2, 3])):
        with pytest.raises(RuntimeError, match=r"Example 2.*: the transform raised StopIteration"):
            read(source)


def test_a_sequence_that_stops_does_not_pass_for_the_end_of_the_data():
    class Dry(list):
        def __getitem__(self, index):
            if index == 2:
                raise StopIteration("ran dry")
            return super().__getitem__(index)

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(open_source(Dry([{"tokens": [1]}] * 5)))
