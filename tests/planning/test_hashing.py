import numpy as np
import pytest

from agnoload.planning.ordering.hashing import keys_for, permute, unpermute


def test_every_size_gives_a_permutation_alone_or_among_others():
    sizes = np.array([*range(1, 140), 1023, 1024, 1025, 65_537])
    slots = np.concatenate([np.arange(size) for size in sizes])
    each = np.repeat(sizes, sizes)
    together = np.split(permute(slots, each, keys_for(7, each)), np.cumsum(sizes)[:-1])
    for size, moved in zip(sizes.tolist(), together, strict=True):
        assert np.array_equal(np.sort(moved), np.arange(size))
        assert np.array_equal(moved, permute(np.arange(size), np.array([size]), keys_for(7, size)))


@pytest.mark.parametrize("size", [2, 3, 5, 7, 13, 31, 33, 37, 49, 101])
@pytest.mark.parametrize("other", [1, -1])
def test_two_slots_land_on_every_pair_of_places_equally_often(size, other):
    trials = max(20 * size * size, 20_000)
    keys = keys_for(size, np.arange(trials))
    first, second = (permute(np.full(trials, k % size), np.array([size]), keys) for k in (0, other))
    counts = np.bincount(first * size + second, minlength=size * size)
    counts = counts[~np.eye(size, dtype=bool).ravel()]
    chi_square, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5 + 4


def test_unpermute_undoes_permute_at_every_size():
    sizes = np.repeat([*range(1, 70), 1000, 2**40], 20)
    slots, keys = np.random.default_rng(0).integers(sizes), keys_for(np.arange(len(sizes)))
    assert np.array_equal(unpermute(permute(slots, sizes, keys), sizes, keys), slots)
