"""The planner for one batch whose lengths have only just arrived, as in reinforcement learning.

Examples are dealt to rows, costliest first, and pairs of rows then swap examples until each is near
its target. The same two steps share groups out among shards. All sorts are stable and all sums are
of whole numbers, so every host gets the same answer.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field, replace
from heapq import heapify, heappop, heapreplace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agnoload.core.checks import whole_number
from agnoload.core.ragged import Ints, ceil_div, offsets_of
from agnoload.planning.inputs.items import ItemTable, LengthLosses
from agnoload.planning.inputs.lengths import (
    LONGEST,
    LengthsLike,
    check_lengths,
    digest_lengths,
)
from agnoload.planning.inputs.measured import LengthHistogram, measure
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.options import Budget, Run
from agnoload.planning.ordering.hashing import Keys
from agnoload.planning.ordering.item_rows import ItemRows
from agnoload.planning.ordering.row_supply import Entries, RowSupply
from agnoload.planning.plan import Plan
from agnoload.planning.planner import (
    ItemPlanner,
    Passes,
    PlannerOptions,
    Shapes,
    ShapesInUse,
    Streams,
)
from agnoload.planning.tables import make_recipe

Floats = NDArray[np.float64]

# Costs are whole numbers that add up to about this, which floats add exactly in any order.
_TOTAL_COST = 2.0**40
# Swapping ends after this many rounds, or when no bin is heavier than the mean by this share.
_ROUNDS, _EVEN_ENOUGH = 12, 0.002
# The most items that a bin offers for a swap in one round.
_OFFERS = 10


def balance(
    lengths: LengthsLike,
    *,
    row_length: int,
    row_multiple: int = 1,
    quadratic_length: int | None = None,
    groups: ArrayLike | None = None,
    max_segments: int | None = None,
) -> Plan:
    """Plan one step that holds every example, in rows of even cost. A row is a microbatch.

    Every shard gets equally many rows, as few as `row_length` allows or nearly. A row is empty only
    if its shard has fewer examples than rows. Cost is even over shards, and over the rows that have
    the same place in their shards and so run at the same time.

    The plan has no budget to change, no weights and no steps to skip: call `balance` for each
    batch.

    Args:
        lengths: the tokens of each example, as one array or as `{feature: array}`.
        row_length: the most tokens in a row, and the width of every row. A longer example is an
            error.
        row_multiple: the number of shards.
        quadratic_length: an example of n tokens costs `n + n * n / quadratic_length`, or else n.
            For a dense Transformer it is about 6 times the hidden size.
        groups: an integer or a string for each example. Those with the same one share a shard, so
            there must be at least as many groups as shards.
        max_segments: the most examples in a row, and the width of per-example arrays. By default
            there is no limit, and the fullest row sets the width.

    >>> (step,) = balance([6, 5, 4, 3, 2], row_length=16, row_multiple=2)
    >>> [step.shard(rank, 2).lengths["tokens"].tolist() for rank in range(2)]
    [[5, 3, 2], [6, 4]]
    """
    row_length = whole_number("row_length", row_length, most=LONGEST)
    shards = whole_number("row_multiple", row_multiple)
    if quadratic_length is not None:
        quadratic_length = whole_number("quadratic_length", quadratic_length)
    if max_segments is not None:
        max_segments = whole_number("max_segments", max_segments)
    sizes = _checked_sizes(lengths, row_length)
    group_of = None if groups is None else _group_numbers(groups, len(sizes), shards)

    costs = sizes + sizes * (sizes / (quadratic_length or np.inf))
    costs = np.floor(costs * (_TOTAL_COST / max(costs.max(), 1) / len(costs))) + 1
    examples = _Items(costs, sizes, row_length, max_segments or len(sizes))
    row_of, each = _assign(examples, group_of, shards)

    histogram, num_rows = measure(lengths), each * shards
    features, per_row = histogram.features, np.bincount(row_of, minlength=num_rows)
    options: PlannerOptions = {
        "row_length": (row_length,) * len(features),
        "max_rows": num_rows,
        "max_segments": max_segments,
        "quadratic_length": quadratic_length,
        "groups": None if group_of is None else digest_lengths([{"groups": group_of}]),
        "shards": shards,
        "filler_rows": tuple(np.flatnonzero(per_row == 0).tolist()),
    }
    planner = BalancePlanner(features, options, rows=_item_rows(sizes, row_of, len(features)))
    run = Run.check(num_rows * row_length, features, shards, "pad", False, 0, None, None)
    return Plan(make_recipe(planner, lengths, histogram, run, None))


def _checked_sizes(lengths: LengthsLike, row_length: int) -> Ints:
    if isinstance(lengths, Mixture):
        raise ValueError("balance takes one batch, not a mixture. Pass its lengths as one array.")
    (name, sizes), *others = check_lengths(lengths).items()
    for other, values in others:
        if not np.array_equal(sizes, values):
            raise ValueError(
                f"balance plans one sequence an example, but {name!r} and {other!r} differ in "
                "length. Pass one feature's lengths. For prompts and responses, pass their sums, "
                "and join them with Batches(..., join=)."
            )
    if over := np.count_nonzero(sizes > row_length):
        raise ValueError(
            f"{over:,} {'example is' if over == 1 else 'examples are'} longer than "
            f"row_length={row_length} (longest: example {sizes.argmax()}, {sizes.max()} tokens). "
            "Raise row_length, or shorten or remove them first."
        )
    return sizes.astype(np.int64)


def _group_numbers(groups: ArrayLike, count: int, shards: int) -> Ints:
    """Each example's group, numbered in the order of first appearance, whatever the labels are."""
    labels = np.asarray(groups)
    if labels.dtype == object:
        labels = np.array(labels.tolist())
    if labels.shape != (count,) or labels.dtype.kind not in "iuUS":
        raise ValueError(
            f"groups is {labels.dtype} of shape {labels.shape}. Pass an integer or a string for "
            f"each of the {count:,} examples, such as the id of its prompt."
        )
    _, firsts, group_of = np.unique(labels, return_index=True, return_inverse=True)
    if len(firsts) < shards:
        raise ValueError(
            f"There are fewer groups ({len(firsts)}) than shards (row_multiple={shards}), so some "
            "shard would get nothing. Pass more groups or fewer shards, or leave groups out."
        )
    return firsts.argsort().argsort()[group_of]


class _Items(NamedTuple):
    """Things to share out among bins: examples among rows, or groups among shards.

    Bins come in *pools* of equally many, and an item never leaves its pool.

    Attributes:
        costs: what is to be even.
        sizes: the tokens of each item.
        most_tokens: the most tokens in a bin.
        most_items: the most items in a bin.
    """

    costs: Floats
    sizes: Ints
    most_tokens: int
    most_items: int


def _assign(examples: _Items, group_of: Ints | None, shards: int) -> tuple[Ints, int]:
    """Each example's row in the step, and the number of rows in a shard."""
    if group_of is None:
        pool_of, pools = np.zeros_like(examples.sizes), 1
    else:
        costs = np.bincount(group_of, examples.costs).astype(float)
        groups = _Items(costs, np.zeros(len(costs), np.int64), 0, len(costs))
        alike = np.full((1, shards), costs.sum() // shards)
        dealt = _deal(groups, [np.argsort(-costs, kind="stable")], alike)
        pool_of, pools = _swap(groups, dealt, alike, effort=4)[group_of], shards
    bin_of, each = _fill_rows(examples, pool_of, shards // pools)
    row_of = bin_of if pools > 1 else _share_rows(examples, bin_of, shards, each)
    # Every shard runs its costliest row first, so the rows that run together are alike.
    loads = np.bincount(row_of, examples.costs, shards * each).reshape(shards, each)
    rows = np.argsort(-loads, kind="stable") + each * np.arange(shards)[:, None]
    return rows.ravel().argsort()[row_of], each


def _share_rows(examples: _Items, bin_of: Ints, shards: int, each: int) -> Ints:
    """Each example's row in the step, when any bin may go to any shard."""
    # A tier has a bin for each shard, and they run at the same time. Bins that are full may have
    # fallen short of their targets, so each tier is evened out on its own.
    loads = np.bincount(bin_of, examples.costs, shards * each)
    order = np.argsort(-loads, kind="stable")
    means = loads[order].reshape(each, shards).sum(1, keepdims=True) // shards
    bin_of = _swap(examples, order.argsort()[bin_of], means.repeat(shards, axis=1))
    # The costliest of a tier goes to the shard that has least so far.
    loads, totals = np.bincount(bin_of, examples.costs, shards * each), np.zeros(shards)
    tiers = np.argsort(-loads, kind="stable").reshape(each, shards)
    for tier in np.argsort(loads[tiers[:, -1]] - loads[tiers[:, 0]], kind="stable").tolist():
        tiers[tier, totals.argsort(kind="stable")] = tiers[tier].copy()
        totals += loads[tiers[tier]]
    row_of: Ints = tiers.T.ravel().argsort()[bin_of]
    if each == 1 or totals.max() * shards <= totals.sum() * (1 + _EVEN_ENOUGH):
        return row_of
    # Rows cannot all meet their targets. Those that hold several examples make up for the others.
    can_give = np.bincount(row_of, minlength=shards * each).reshape(shards, each) > 1
    changes = (totals.sum() // shards - totals) // np.maximum(can_give.sum(1), 1)
    targets = loads[tiers.T] + changes[:, None] * can_give
    swapped = _swap(examples, row_of, targets.reshape(1, -1))
    is_better = np.bincount(swapped // each, examples.costs).max() < totals.max()
    return swapped if is_better else row_of


def _fill_rows(examples: _Items, pool_of: Ints, shards: int) -> tuple[Ints, int]:
    """Each example's bin, and the rows that a shard needs. A pool has the rows of `shards`."""
    costs, sizes, most_tokens, most_items = examples
    counts = np.bincount(pool_of)
    members = np.split(np.lexsort((-costs, pool_of)), counts.cumsum()[:-1])
    needs = (
        ceil_div(int(np.bincount(pool_of, sizes).max()), most_tokens),
        ceil_div(int(counts.max()), most_items),
        int(np.bincount(pool_of, 2 * sizes > most_tokens).max()),
    )

    def dealt_evenly(each: int) -> Ints | None:
        targets = _targets(examples, members, each, shards)
        bin_of = _swap(examples, _deal(examples, members, targets), targets)
        return bin_of if np.bincount(bin_of, sizes).max() <= most_tokens else None

    fewest = ceil_div(max(needs), shards)
    if (bin_of := dealt_evenly(fewest)) is not None:
        return bin_of, fewest
    # The rows are too tight for that. Best fit gives a number of rows that is sure to do.
    tight = [_best_fit(examples, own) for own in members]
    each = ceil_div(max(int(bins.max()) + 1 for bins in tight), shards)
    if each > fewest and (bin_of := dealt_evenly(each)) is not None:
        return bin_of, each
    bin_of = np.empty_like(sizes)
    for pool, (own, bins) in enumerate(zip(members, tight, strict=True)):
        # The rows that it left empty each take an example that shares a row.
        sharing = np.delete(np.arange(len(bins)), np.unique(bins, return_index=True)[1])
        empty = np.arange(bins.max() + 1, each * shards)[: len(sharing)]
        bins[sharing[: len(empty)]] = empty
        bin_of[own] = pool * each * shards + bins
    means = np.bincount(pool_of, costs).astype(float) // (each * shards)
    return _swap(examples, bin_of, means[:, None].repeat(each * shards, axis=1)), each


def _targets(examples: _Items, members: list[Ints], each: int, shards: int) -> Floats:
    """[pools, bins]: what each bin should cost, if bin i starts with its pool's member i.

    They are all alike, unless one example costs more than a row should. The rows that run beside
    it then take as much, where they can hold it, and later rows make up for that.
    """
    firsts = np.zeros((len(members), each, shards))
    for found, own in zip(firsts.reshape(len(members), -1), members, strict=True):
        found[: len(own)] = examples.costs[own[: len(found)]]
    # A row that costs no more than this is within its limit, whatever it holds.
    full = examples.most_tokens * (examples.costs / np.maximum(examples.sizes, 1e-9)).min()
    least = np.maximum(firsts, np.minimum(firsts.max((0, 2), keepdims=True), np.floor(full)))
    shares = np.array([examples.costs[own].sum() // shards for own in members])[:, None, None]
    levels = (shares - least.cumsum(1) + least) // np.arange(each, 0, -1)[:, None]
    targets: Floats = np.maximum(least, levels.min(1, keepdims=True))
    return targets.reshape(len(members), -1)


def _deal(items: _Items, members: list[Ints], targets: Floats) -> Ints:
    """Give each bin one of its pool's `members`, and the rest to whichever is most under target."""
    bin_of, bins = np.empty_like(items.sizes), targets.shape[1]
    for pool, own in enumerate(members):
        costs = items.costs[own].astype(np.int64) * bins
        chosen, room = list(range(min(bins, len(own)))), [items.most_items - 1] * bins
        # One number holds how far a bin is over its target, and below that its place.
        heap = (costs[:bins] - targets[pool, chosen].astype(np.int64) * bins + chosen).tolist()
        heapify(heap)
        for cost in costs[bins:].tolist():
            place = heap[0] % bins
            chosen.append(place)
            room[place] -= 1
            if room[place]:
                heapreplace(heap, heap[0] + cost)
            else:
                heappop(heap)
        bin_of[own] = pool * bins + np.array(chosen)
    return bin_of


def _best_fit(items: _Items, own: Ints) -> Ints:
    """Give these items, in turn, to the fullest bin that has room, or else to a new one."""
    spaces: list[tuple[int, int, int]] = []  # A bin's free tokens, its number and its free places.
    chosen, used = [], 0
    for size in items.sizes[own].tolist():
        at = bisect_left(spaces, (size,))
        if at < len(spaces):
            tokens, number, places = spaces.pop(at)
        else:
            tokens, number, places, used = items.most_tokens, used, items.most_items, used + 1
        chosen.append(number)
        if places > 1:
            insort(spaces, (tokens - size, number, places - 1))
    return np.array(chosen)


def _swap(items: _Items, bin_of: Ints, targets: Floats, effort: int = 1) -> Ints:
    """Bring bins near their `targets`, [pools, bins], and under their limit on tokens if swaps can.

    A round pairs each heavy bin with a light one, and every pair makes its best swap or move.
    That never empties a bin, and never adds to the tokens by which the pair is over the limit.
    `effort` multiplies the rounds, and divides what is left uneven.
    """
    count, (pools, bins) = len(bin_of), targets.shape
    half, firsts = bins // 2, bins * np.arange(pools)[:, None]
    enough = targets.sum(1) * _EVEN_ENOUGH / effort
    # One more item stands for nothing. To swap with it is to move.
    costs, sizes = np.append(items.costs, 0), np.append(items.sizes, 0.0)
    bin_of = np.append(bin_of, pools * bins).astype(np.min_scalar_type(pools * bins))
    for number in range(effort * _ROUNDS if half else 0):
        loads = np.bincount(bin_of, costs)[:-1] - targets.ravel()
        excess = np.bincount(bin_of, sizes)[:-1] - items.most_tokens
        by_pool, is_over = loads.reshape(pools, bins), excess.max() > 0
        if not is_over and (by_pool.max(1) * bins - by_pool.sum(1) <= enough).all():
            break
        ranked = (excess if is_over else loads).reshape(pools, bins).argsort(kind="stable") + firsts
        # Partners change from round to round, but the heaviest bins meet light ones.
        heavy = ranked[:, : -half - 1 : -1].ravel()
        light = ranked[:, (np.arange(half) + number) % (bins - half)].ravel()

        held, order = np.bincount(bin_of), bin_of.argsort(kind="stable")
        pair = np.array([heavy, light])[..., None]
        own, slots = held[pair], np.arange(min(held.max(), _OFFERS) + 1)
        places = (slots + number * _OFFERS) % np.maximum(own, 1) + (held.cumsum() - held)[pair]
        # A bin offers nothing in its last slot if it can take an item that the other can spare.
        has_room = (own < items.most_items) & (own[::-1] > 1)
        is_nothing = (own == 0) | ((slots == slots[-1]) & has_room)
        given, taken = np.where(is_nothing, count, order[places])

        gap, excess = (loads[heavy] - loads[light]) / 2, excess[pair][..., None]
        score = np.abs((costs[given] - gap[:, None])[:, :, None] - costs[taken][:, None])
        moved = sizes[given][:, :, None] - sizes[taken][:, None]
        score += (np.maximum(excess[0] - moved, 0) + np.maximum(excess[1] + moved, 0)) * _TOTAL_COST
        score, now = score.reshape(len(gap), -1), np.maximum(excess, 0).sum(0).ravel() * _TOTAL_COST
        best = score.argmin(1)
        better = np.flatnonzero(score[np.arange(len(gap)), best] < now + np.abs(gap))
        gives, takes = np.divmod(best[better], len(slots))
        bin_of[given[better, gives]], bin_of[taken[better, takes]] = light[better], heavy[better]
        bin_of[count] = pools * bins
    return bin_of[:-1].astype(np.int64)


def _item_rows(sizes: Ints, row_of: Ints, num_features: int) -> ItemRows:
    """The rows that are not empty, as one stream in which no example can take another's place."""
    order, per_row = row_of.argsort(kind="stable"), np.bincount(row_of)
    per_row, ones, pools = per_row[per_row > 0], np.ones_like(order), np.arange(len(order))
    rows = ItemRows.build(
        ItemTable.whole(ones - 1, ones, sizes[order, None].repeat(num_features, axis=1)),
        None,
        None,
        pool_of=pools,
        repeats=np.ones_like(per_row),
        segment_edges=offsets_of(per_row),
        segment_pool=pools,
        stream_of=np.zeros_like(per_row),
    )
    return replace(rows, order=order)


@dataclass(frozen=True)
class BalancePlanner(ItemPlanner):
    """Serves the rows that `balance` chose, each in its place.

    Attributes:
        rows: those rows, until the tables hold them. They are never fitted a second time.
    """

    rows: ItemRows | None = field(default=None, compare=False, repr=False)

    name = "balance"

    def items(self, data: LengthHistogram, run: Run) -> tuple[ItemTable, LengthLosses]:
        items = ItemTable.of(data)
        none = (0,) * len(self.features)
        return items, LengthLosses(sum(data.sizes), tokens=items.tokens, tokens_lost=none)

    def fit(
        self, data: LengthHistogram, passes: Passes, run: Run, in_use: ShapesInUse | None
    ) -> Streams:
        assert self.rows is not None
        return Streams(self.rows, np.zeros(1, np.int64), np.zeros(1, np.int64), self.one_shape)

    def most_rows(self, shapes: Shapes, budget: Budget) -> Ints:
        slots = tuple((shapes.max_rows[0] * shapes.widths[0]).tolist())
        if budget != Budget(slots, self.options["shards"]):
            raise ValueError(_NO_CHANGES)
        return shapes.max_rows

    def with_row_length(self, row_length: tuple[int, ...]) -> Self:
        raise ValueError(_NO_CHANGES)

    def arrange(
        self, entries: Entries, steps: int, num_rows: int, row_multiple: int, keys: Keys | None
    ) -> tuple[Entries, Ints]:
        places = np.delete(np.arange(num_rows), list(self.options["filler_rows"]))
        return entries, places.repeat(entries.per_row)

    def max_segments(self, rows: RowSupply) -> int:
        return self.options["max_segments"] or rows.most_entries


_NO_CHANGES = (
    "A plan from `balance` is one step, made for its row_length and row_multiple, so it has no "
    "budget to change. Call balance again with the new values."
)
