import numpy as np
import pytest

from agnoload.planning.ordering.step_index import GroupTurns, NestedTurns

STEPS = [[5], [1, 1, 1], [0, 7, 0, 0, 300, 2], [40] * 16, [3000, 1, 29, 700, 0, 88, 13]]


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("seed", [None, 0, 1])
@pytest.mark.parametrize("nested", [False, True])
def test_each_group_takes_its_turns_in_order_and_evenly(steps, seed, nested):
    steps = np.array(steps)
    order = np.arange(len(steps))[::-1]
    turns = NestedTurns(steps, order + 1, order, seed) if nested else GroupTurns(steps, seed, 0)
    taken = np.zeros_like(steps)
    for step in range(steps.sum()):
        assert np.array_equal(turns.taken_before(step), taken)
        assert np.abs(taken - steps * step / steps.sum()).max() < 3
        group, turn = turns[step]
        assert turn == taken[group]
        taken[group] += 1
    assert np.array_equal(taken, steps)
