"""Shuffles are fair, shapes take turns evenly, and any step can be read at any time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import agnoload as ag
from tests.plans import build, ids, sentence_pairs

STEPS = [[5], [1, 1, 1], [0, 7, 0, 0, 300, 2], [40] * 16, [3000, 1, 29, 700, 0, 88, 13]]


def test_every_size_gives_a_permutation_alone_or_among_others():
    sizes = [*range(1, 140), 1023, 1024, 1025, 65_537]
    mixture = ag.mix({str(size): size for size in sizes})
    # A step of one row draws from one source alone.
    together, alone = (ag.fixed(mixture, batch_size=rows) for rows in (sum(sizes), 1))
    assert np.array_equal(np.sort(ids(together)), np.arange(sum(sizes)))
    for size in sizes:
        assert np.array_equal(np.sort(ids(ag.fixed(size, batch_size=size))), np.arange(size))
    singly, order = ids(alone[:2000]), ids(together)
    assert np.array_equal(*(by_source(each, sizes, singly) for each in (singly, order)))


def by_source(order, sizes, wanted):
    """The ids in `wanted`, source after source, and within each as they come in `order`."""
    order = order[np.isin(order, wanted)]
    return order[np.cumsum(sizes).searchsorted(order, "right").argsort(kind="stable")]


@pytest.mark.parametrize("size", [2, 3, 5, 7, 13, 31, 33, 37, 49, 101])
def test_two_places_get_every_pair_of_examples_equally_often(size):
    steps = max(size * size // 25, 40)
    plan = ag.fixed(ag.mix({"a": size}), batch_size=500 * size, remainder="drop", num_steps=steps)
    passes = np.concatenate([step.indices.reshape(-1, size)[:, [0, 1, -1]] for step in plan])
    for other in (1, 2):
        counts = np.bincount(passes[:, 0] * size + passes[:, other], minlength=size * size)
        counts = counts[~np.eye(size, dtype=bool).ravel()]
        chi_square, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
        assert chi_square < freedom + 4 * (2 * freedom) ** 0.5 + 4


def test_find_undoes_the_shuffle_at_every_size():
    rng = np.random.default_rng(0)
    for size in [*range(1, 70), 1000, 2**24]:
        plan = ag.fixed(size, batch_size=1, seed=size)
        for number in rng.integers(size, size=3).tolist():
            assert plan.find(plan[number].indices.item()) == [number]
    plan = ag.fixed(2**40, batch_size=2**12)
    assert plan.find(plan[10**8].indices[7]) == [10**8]


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("options", [{"shuffle": False}, {"seed": 0}, {"seed": 1}])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_each_shape_takes_its_turns_evenly(steps, options, is_mixture):
    steps = np.array(steps)
    lengths = np.arange(1, len(steps) + 1).repeat(steps)
    given = ag.mix({"a": lengths[:1], "b": lengths[1:]}) if is_mixture else lengths
    plan = ag.bucket(given, max_tokens=16, max_rows=1, **options)
    order = ids(plan)
    assert np.array_equal(np.sort(order), np.arange(steps.sum()))
    taken = np.cumsum(lengths[order, None] == np.arange(1, len(steps) + 1), axis=0)
    assert np.abs(taken - np.outer(np.arange(len(plan)) + 1, steps / steps.sum())).max() < 3
    for number in {0, 1, len(plan) // 3, min(2048, len(plan) - 1), len(plan) - 1}:
        assert plan.find(order[number]) == [number]


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_a_step_does_not_depend_on_which_were_read_before(planner):
    def fresh():
        return build(planner, sentence_pairs(600), 16, num_epochs=3)

    plan = fresh()
    backwards = [plan[number] for number in reversed(range(len(plan)))][::-1]
    assert list(fresh()) == backwards
    jumps = np.random.default_rng(0).integers(0, len(plan) - 3, 40)
    numbers = (jumps[:, None] + np.arange(3)).ravel().tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fresh().__getitem__, numbers)) == [backwards[n] for n in numbers]
