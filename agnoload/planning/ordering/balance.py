"""The order of a step's rows, such that equal slices of it get equal work."""

import math

import numpy as np

from agnoload.ragged import Ints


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

    >>> balance(np.array([1, 9, 2, 8]), 4, 1)
    array([1, 0, 3, 2])
    """
    # Filler costs 0 and any real row more, so filler is dealt out first and leaves no shard empty.
    load = np.zeros(rows, np.int64)
    load[: len(costs)] = costs + 1
    bundles = np.arange(rows)[:, None]
    finest = math.lcm(row_multiple, rows & -rows)
    if 1 < finest < rows:
        bundles, load = _deal(load, finest)
    while len(load) % 2 == 0:
        order = (-load).argsort(kind="stable")
        heavy, light = order[: len(order) // 2], order[::-1][: len(order) // 2]
        order = np.array([heavy, light]).T
        bundles = bundles.take(order, axis=0).reshape(len(order), -1)
        load = load[heavy] + load[light]
    places = np.empty(rows, np.int64)
    places[bundles.ravel()] = np.arange(rows)
    return places[: len(costs)]


def shuffle_shards(places: Ints, rows: int, row_multiple: int, key: int) -> Ints:
    """Move the places from `balance` by a key, such that shards stay as level as they were.

    Without this, the first shard always gets the costliest row.
    """
    halvings = rows & -rows
    finest = math.lcm(row_multiple, halvings)
    bundle, within = np.divmod(places, rows // finest)
    top, path = np.divmod(bundle, halvings)
    turn, swaps = divmod(key % finest, halvings)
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
    order[rotated.argsort(kind="stable")] = sources.argsort(kind="stable")
    return order


def _deal(load: Ints, count: int) -> tuple[Ints, Ints]:
    """Deal rows into `count` bundles. In each round, the lightest takes the costliest row."""
    rounds = np.argsort(-load, kind="stable").reshape(-1, count)
    bundles, totals = np.empty_like(rounds), np.zeros(count, np.int64)
    for dealt, rows in zip(bundles, rounds, strict=True):
        dealt[totals.argsort(kind="stable")] = rows
        totals += load[dealt]
    return bundles.T, totals
