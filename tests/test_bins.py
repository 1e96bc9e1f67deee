import numpy as np
import pytest

from agnoload.core.bins import Bins
from agnoload.core.ragged import offsets_of

RANDOM = np.random.default_rng(0)
SIZES = {
    "one bin": [7],
    "one number": [0, 1, 0],
    "even": [160] * 1000,
    "empty bins": RANDOM.integers(0, 3, 5000),
    "empty at both ends": [0] * 300 + [5, 900] + [0] * 300,
    "one huge bin among tiny ones": [1] * 3000 + [2**50] + [1] * 3000,
    "more bins than cells": RANDOM.lognormal(6, 1, 300_000).astype(int),
}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_every_number_falls_between_the_edges_of_its_bin(sizes):
    edges = offsets_of(np.array(sizes))
    anywhere = np.random.default_rng(0).integers(0, edges[-1], 70_000)
    numbers = np.concatenate([anywhere, edges - 1, edges]).clip(0, edges[-1] - 1)
    bins = Bins(edges)
    for some in (numbers[:300], numbers, numbers[:300], numbers[:600].reshape(-1, 2), numbers[:0]):
        found = bins.of(some)
        assert found.dtype == np.int64
        assert ((edges[found] <= some) & (some < edges[found + 1])).all()
