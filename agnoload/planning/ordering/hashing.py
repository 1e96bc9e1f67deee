"""Keyed hashes and permutations, in integer arithmetic that no NumPy release can change."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ints

Keys = NDArray[np.uint64]

_MASK = 2**64 - 1
# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_ROUNDS = 8
# Ranges up to this size are permuted by ranking, since a grid with sides under 6 keeps neighbours
# together measurably often.
_TINY = 32
# This many slots are quicker to handle one by one than as an array.
_FEW = 8


class Purpose(IntEnum):
    """What a hash is for. Each use has a number of its own, so that no two uses share keys."""

    GROUP_TURN = 1
    ROW = 2
    POOL = 3
    GROUP_SPLIT = 5
    SOURCE_SPLIT = 6
    PLACE_IN_STEP = 7
    PASS_START = 8
    CHANGE = 9


def _scramble(value: Any) -> Any:
    """A bijection on 64 bits, for a Python int, or in place for a uint64 array."""
    if isinstance(value, np.ndarray):
        spare = np.empty_like(value)
        for shift, factor in ((30, _FIRST), (27, _SECOND)):
            value ^= np.right_shift(value, np.uint64(shift), out=spare)
            value *= np.uint64(factor)
        value ^= np.right_shift(value, np.uint64(31), out=spare)
        return value
    value = ((value ^ (value >> 30)) * _FIRST) & _MASK
    value = ((value ^ (value >> 27)) * _SECOND) & _MASK
    return value ^ (value >> 31)


def keys_for(*parts: int | Ints) -> Keys:
    """Hash numbers together, so that (seed 1, epoch 0) has nothing in common with (0, 1).

    Arrays broadcast. The result has one element if every part is an int.
    """
    key: Any = 0
    for part in parts:
        word = part.astype(np.uint64) if isinstance(part, np.ndarray) else part & _MASK
        key = _scramble(((key ^ word) + _GOLDEN) & _MASK)
    return np.array(key, np.uint64, ndmin=1)


def key_for(*parts: int) -> int:
    """`keys_for` as one Python int."""
    return int(keys_for(*parts)[0])


def permute(slots: Ints, sizes: Ints, keys: Keys) -> Ints:
    """Where each slot goes in the permutation of `range(size)` that its key selects.

    `sizes` and `keys` have one element, or one for each slot.

    >>> permute(np.arange(5), np.array([5]), keys_for(0))
    array([0, 2, 4, 1, 3])
    """
    if sizes.min() > _TINY:
        return _walk(slots, sizes, keys)
    if len(sizes) == 1:
        return _rank(slots, sizes, keys)
    moved = np.empty_like(slots)
    # Ranking costs as much as its largest range, so the smallest are done apart.
    for least, most, method in ((1, 8, _rank), (9, _TINY, _rank), (_TINY + 1, _MASK >> 1, _walk)):
        if len(chosen := np.flatnonzero((sizes >= least) & (sizes <= most))):
            moved[chosen] = method(slots[chosen], sizes[chosen], _some(keys, chosen))
    return moved


def unpermute(places: Ints, sizes: Ints, keys: Keys) -> Ints:
    """The slots that `permute` sends to these places. All three arrays have the same length.

    >>> unpermute(np.array([0, 2, 4, 1, 3]), np.full(5, 5), keys_for(0).repeat(5))
    array([0, 1, 2, 3, 4])
    """
    slots, tiny = places.copy(), np.flatnonzero(sizes <= _TINY)
    for slot in range(int(sizes[tiny].max(initial=0))):
        tried = tiny[slot < sizes[tiny]]
        moved = _rank(np.full(len(tried), slot), sizes[tried], keys[tried])
        slots[tried[moved == places[tried]]] = slot
    walking = np.flatnonzero(sizes > _TINY)
    while len(walking):
        slots[walking] = _undo_feistel(slots[walking], *_sides(sizes[walking]), keys[walking])
        walking = walking[slots[walking] >= sizes[walking]]
    return slots


def _sides(sizes: Ints) -> tuple[Ints, Ints]:
    """The height and width of a nearly square grid with at least `sizes` cells."""
    # IEEE 754 fixes the result of a square root, so these are the same on every machine.
    wide = np.sqrt(sizes).astype(np.int64) + 1
    return (sizes + wide - 1) // wide, wide


def _some(values: NDArray[Any], chosen: NDArray[Any]) -> NDArray[Any]:
    return values if len(values) == 1 else values[chosen]


def _rank(slots: Ints, sizes: Ints, keys: Keys) -> Ints:
    """Permute a tiny range: every slot gets a distinct hash, and goes to the rank of its hash."""
    own = _scramble(keys + slots.astype(np.uint64) * np.uint64(_GOLDEN))
    others = np.arange(int(sizes.max()))[:, None]
    hashes = _scramble(keys + others.astype(np.uint64) * np.uint64(_GOLDEN))
    ranks: Ints = ((hashes < own) & (others < sizes)).sum(axis=0, dtype=np.uint8).astype(np.int64)
    return ranks


def _walk(slots: Ints, sizes: Ints, keys: Keys) -> Ints:
    """Permute a grid that covers the range, and again for the slots that land outside it."""
    high, wide = _sides(sizes)
    moved = _feistel(slots, high, wide, keys)
    outside = np.flatnonzero(moved >= sizes)
    while len(outside) > _FEW:
        sides = _some(high, outside), _some(wide, outside)
        moved[outside] = _feistel(moved[outside], *sides, _some(keys, outside))
        outside = outside[moved[outside] >= _some(sizes, outside)]
    for k in outside.tolist():
        size, *rest = (int(values[k % len(values)]) for values in (sizes, high, wide, keys))
        while moved[k] >= size:
            moved[k] = _feistel_one(int(moved[k]), *rest)
    return moved


def _feistel_one(slot: int, high: int, wide: int, key: int) -> int:
    """`_feistel` for one slot, which plain ints do ten times faster than an array of one."""
    left, right = divmod(slot, wide)
    for _ in range(_ROUNDS):
        key += _GOLDEN
        shift = (right + key) * _FIRST & _MASK
        shift = ((shift ^ shift >> 32) * _SECOND & _MASK) >> 32
        left, right = right, (left + (shift * high >> 32)) % high
        high, wide = wide, high
    return left * wide + right


def _feistel(slots: Ints, high: Ints, wide: Ints, keys: Keys) -> Ints:
    """A keyed permutation of a grid. Each round shifts one coordinate by a hash of the other."""
    # `divmod` lacks the fast path that `//` has for one divisor.
    whole = slots // wide
    left, right = whole.view(np.uint64), (slots - whole * wide).view(np.uint64)
    side, other_side = high.view(np.uint64), wide.view(np.uint64)
    golden, first, second, half = np.array([_GOLDEN, _FIRST, _SECOND, 32], np.uint64)
    for _ in range(_ROUNDS):
        keys = keys + golden
        shift = right + keys
        shift *= first
        shift ^= shift >> half
        shift *= second
        # Scaling the top 32 bits, and subtracting where that does not wrap, spares two divisions.
        shift >>= half
        shift *= side
        shift >>= half
        shift += left
        left, right = right, np.minimum(shift, shift - side)
        side, other_side = other_side, side
    joined: Ints = left.view(np.int64) * wide + right.view(np.int64)
    return joined


def _undo_feistel(places: Ints, high: Ints, wide: Ints, keys: Keys) -> Ints:
    """The rounds of `_feistel`, backwards."""
    left, right = np.divmod(places, wide)
    side, other_side = high, wide
    for round_number in range(_ROUNDS, 0, -1):
        side, other_side = other_side, side
        shift = (left.view(np.uint64) + keys + np.uint64(round_number * _GOLDEN & _MASK)) * _FIRST
        shift = ((shift ^ shift >> 32) * _SECOND >> 32) * side.view(np.uint64) >> 32
        left, right = (right - shift.view(np.int64)) % side, left
    slots: Ints = left * wide + right
    return slots
