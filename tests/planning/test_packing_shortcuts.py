"""The packers' shortcuts give what the long way gives."""

import numpy as np
import pytest

from agnoload.planning.packing.greedy import best_fit
from agnoload.planning.packing.problem import Problem
from agnoload.planning.packing.several_features import CornerMaxima, SizeIndex, fill_rows


@pytest.mark.parametrize(
    "shape", [[1, 1], [1, 9], [255, 1], [16, 16], [300, 300], [5, 1, 33], [3, 4, 5, 2, 7, 2]]
)
def test_corner_maxima_are_running_maxima(shape):
    rng, size = np.random.default_rng(0), np.prod(shape)
    table = CornerMaxima(shape, most=size)
    for count in (size, size // 7, 0):
        places, expected = rng.permutation(size)[:count], np.zeros(shape, int)
        expected.ravel()[places] = np.arange(1, count + 1)
        for axis in range(len(shape)):
            expected = np.maximum.accumulate(expected, axis)
        table.number(places)
        found = table.maxima[1 + np.tensordot(table.read_strides, np.indices(shape), 1)]
        assert np.array_equal(found, expected) and table.maxima[0] == 0


def test_the_index_never_offers_a_cell_that_has_run_out():
    rng = np.random.default_rng(0)
    index = SizeIndex(rng.integers(1, 7, (3, 300)))
    ranking = rng.permutation(np.arange(1, len(index.left)))
    index.prefer(ranking)
    while index.left.any():
        rooms = rng.integers(0, 8, (3, 4))
        live = ranking[index.left[ranking] > 0]
        fitting = [live[(room >= index.sizes[:, live].T).all(axis=1)] for room in rooms.T]
        assert index.best(rooms).tolist() == [cells[-1] if len(cells) else 0 for cells in fitting]
        index.take(rng.choice(live, 5))


def test_packers_give_up_only_when_they_have_lost():
    sizes = np.random.default_rng(0).integers(10, 50, (2, 400))
    problem = Problem(sizes, np.ones(400, np.int64), np.array([64, 64]), max_segments=400)
    row_of = fill_rows(problem, lean=0)
    rows = row_of.max() + 1
    assert np.array_equal(fill_rows(problem, lean=0, to_beat=rows + 1), row_of)
    given_up = fill_rows(problem, lean=0, to_beat=problem.bound + 1)
    assert rows < given_up.max() + 1 < 400
    assert max(np.bincount(given_up, lengths).max() for lengths in sizes) <= 64

    packed = best_fit(problem)
    assert np.array_equal(best_fit(problem, max_rows=len(packed)).pools, packed.pools)
    assert len(best_fit(problem, max_rows=len(packed) - 1)) == 400
