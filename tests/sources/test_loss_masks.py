"""A loss mask that the data declare stays declared, however they are joined and selected."""

import numpy as np
import pytest

import agnoload as ag

ROWS = [{"tokens": np.array([5, 6, 7]), "loss_mask": np.array([False, True, True])}] * 2


@pytest.fixture
def stores(tmp_path):
    return [ag.write_store(tmp_path / name, ROWS, aligned={"loss_mask": "tokens"}) for name in "ab"]


def test_through_joining_and_added_ids(stores, tmp_path):
    for data in (stores, tmp_path / "*"):
        assert ag.open_source(data).loss_masks == {"loss_mask": "tokens"}
        assert ag.open_source(data, eos=2).loss_masks == {"loss_mask": "tokens"}


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"input_ids": "tokens", "answer": "loss_mask"}, {"answer": "input_ids"}),
        (["tokens"], {"loss_mask": "tokens"}),
        ({"ids": "tokens"}, {"loss_mask": "ids"}),
        (["loss_mask"], {}),
    ],
)
def test_through_selecting_and_renaming(stores, tmp_path, features, expected):
    for data in (stores[0], stores, tmp_path / "*", ag.open_source(stores)):
        assert ag.open_source(data, features=features).loss_masks == expected


def test_through_pairing(stores, tmp_path):
    for data in (stores[0], tmp_path / "a"):
        paired = ag.open_source({"tokens": data, "loss_mask": data, "other": [[1], [2]]})
        assert paired.loss_masks == {"loss_mask": "tokens"}


def test_a_side_brings_its_mask_along(stores):
    paired = ag.open_source({"inputs": [[1], [2]], "targets": stores[0]})
    assert paired.loss_masks == {"targets_loss_mask": "targets"}
    assert list(paired.lengths) == ["inputs", "targets"]
