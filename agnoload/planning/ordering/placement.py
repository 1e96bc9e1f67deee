"""The order of a step's rows, such that equal slices of it get equal work."""

import math

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.planning.ordering.hashing import Keys
from agnoload.planning.packing.problem import sort_order

_MANY = 128


def spread(used: int, rows: int) -> Ints:
    """Places for `used` rows among `rows`, with filler evenly between so that no shard is empty.

    >>> spread(3, 8)
    array([0, 2, 5])
    """
    return np.arange(rows) if used == rows else np.arange(0, used * rows, rows) // used


def balance(costs: Ints, rows: int, row_multiple: int) -> Ints:
    """Places for rows of these costs, such that every shard's sum is about the same.

    The costliest row is paired with the cheapest, then the pairs with each other, and so on.
    That levels every split into a power of two at once, so the shard count is never needed.
    `costs` and the result are [steps, used rows], since many steps take no longer than one.

    >>> balance(np.array([[1, 9, 2, 8]]), 4, 1)
    array([[1, 0, 3, 2]])
    """
    # Filler costs 0 and any real row more, so filler is dealt out first and leaves no shard empty.
    steps, used = costs.shape
    load = np.zeros((steps, rows), np.int64)
    load[:, :used] = costs + 1
    # A bundle is rows that stay together. Rows and bundles are numbered on through the steps.
    bundles = np.arange(steps * rows)[:, None]
    finest = math.lcm(row_multiple, rows & -rows)
    if 1 < finest < rows:
        bundles, load = _deal(load, finest)
    while (count := load.shape[1]) % 2 == 0:
        order = _ranked(-load)
        pairs = np.empty((steps, count // 2, 2), np.int64)
        pairs[..., 0], pairs[..., 1] = order[:, : count // 2], order[:, : count // 2 - 1 : -1]
        bundles = bundles.take(pairs, axis=0).reshape(steps * count // 2, -1)
        both = load.take(pairs)
        load = both[..., 0] + both[..., 1]
    places = np.empty((steps, rows), np.int64)
    places.ravel()[bundles.reshape(steps, rows)] = np.arange(rows)
    return places[:, :used]


def _ranked(values: Ints) -> Ints:
    """For each step, the places of its values in ascending order, counted on through the steps."""
    count = values.shape[1]
    bits = count.bit_length()
    if count >= _MANY and np.abs(values).max() < 1 << 62 - bits:
        # With its place in the low bits, each value is distinct. Sorting those is much faster.
        order: Ints = np.sort(values << bits | np.arange(count), axis=1) & (1 << bits) - 1
    else:
        order = values.argsort(axis=1, kind="stable")
    if len(values) > 1:
        order += np.arange(0, values.size, count)[:, None]
    return order


def shuffle_shards(places: Ints, rows: int, row_multiple: int, keys: Keys) -> Ints:
    """Move the places from `balance` by each step's key, keeping shards as level.

    Without this, the first shard always gets the costliest row.
    """
    halvings = rows & -rows
    finest = math.lcm(row_multiple, halvings)
    bundle, within = np.divmod(places, rows // finest)
    top, path = np.divmod(bundle, halvings)
    turn, swaps = np.divmod((keys % np.uint64(finest)).view(np.int64)[:, None], halvings)
    moved = (top + turn) % (finest // halvings) * halvings + (path ^ swaps)
    shuffled: Ints = moved * (rows // finest) + within
    return shuffled


def rotate_sources(sources: Ints, key: int) -> Ints:
    """An order for rows of these sources that rotates their pattern by a key.

    Sources take turns at regular intervals, so a rare one could fall to the same host in every
    step. The rows of each source stay in their own order.

    >>> rotate_sources(np.array([0, 0, 1, 0]), key=1)
    array([0, 2, 1, 3])
    """
    turn = key % len(sources)
    rotated = np.concatenate([sources[turn:], sources[:turn]])
    order = np.empty_like(sources)
    order[sort_order(rotated)] = sort_order(sources)
    return order


def _deal(load: Ints, count: int) -> tuple[Ints, Ints]:
    """Deal rows into `count` bundles. In each round, the lightest takes the costliest row."""
    rounds = _ranked(-load).reshape(len(load), -1, count).transpose(1, 0, 2)
    bundles = np.empty((len(rounds), len(load) * count), np.int64)
    totals = np.zeros((len(load), count), np.int64)
    for dealt, rows in zip(bundles, rounds, strict=True):
        dealt[_ranked(totals)] = rows
        totals += load.take(dealt).reshape(totals.shape)
    return bundles.T, totals
