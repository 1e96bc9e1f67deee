"""A loss mask that the data declare stays declared, however they are joined and selected."""

import numpy as np
import pytest

import agnoload as ag
from agnoload.sources import selection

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
        (["tokens"], {}),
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


def test_tokens_chosen_without_their_mask_are_warned_of(stores, caplog):
    selection._warn_of_lost_mask.cache_clear()
    ag.open_source(stores[0], features=["tokens", "loss_mask"])
    assert not caplog.text
    ag.open_source({"tokens": stores[0], "other": [[1], [2]]})
    assert "'tokens' was chosen without its loss mask 'loss_mask'" in caplog.text
