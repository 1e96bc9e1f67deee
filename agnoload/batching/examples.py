"""Reading a source one example at a time, augmenting the examples, and stacking them to columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.planning.state import digest
from agnoload.ragged import Column, Ints, Ragged, offsets_of

Example = Mapping[str, Any]
Augment = Callable[[dict[str, Any], np.random.Generator], Example]


def read_examples(part: Any, local: Ints, ids: Ints) -> list[Example]:
    """The examples `local` of one source. Messages call them by their `ids` in the plan."""
    examples: list[Any] = []
    together = hasattr(part, "__getitems__")
    try:
        if together:
            examples = list(part.__getitems__(local.tolist()))
        else:
            for index in local.tolist():
                examples.append(part[index])
    except Exception as error:
        which = f"one of {ids.tolist()[:20]}" if together else ids[len(examples)]
        error.add_note(f"The source raised this while reading example {which}.")
        raise
    for example, number in zip(examples, ids.tolist(), strict=True):
        _require_dict(example, number, "is")
    return examples


def _require_dict(example: Any, number: int, verb: str) -> None:
    if type(example) is not dict and not isinstance(example, Mapping):
        raise ValueError(
            f"Example {number} {verb} a {type(example).__name__}, not a dict. "
            'Give each example as {feature: values}, such as {"tokens": [5, 2, 7]}.'
        )


class Augmenter:
    """Calls `augment` with a generator that depends only on the seed, source, pass and example."""

    def __init__(self, augment: Augment, seed: int | None, names: Sequence[str]) -> None:
        if not callable(augment):
            raise ValueError(f"augment={augment!r} is no function. Pass f(example, rng).")
        self._augment, self._seed = augment, seed or 0
        self._source_keys = [int(digest(name), 16) for name in names] or [0]

    def apply(
        self, examples: list[Example], ids: Ints, sources: Ints, places: Ints, passes: Ints
    ) -> list[Example]:
        """Augment examples whose `places` are counted within their `sources`.

        The pieces of a document get the same result, since it is augmented whole.
        """
        keys = list(zip(sources.tolist(), places.tolist(), passes.tolist(), strict=True))
        wanted = dict(zip(keys, zip(examples, ids.tolist(), strict=True), strict=True))
        done = {}
        for key, rng in zip(wanted, self._generators(list(wanted)), strict=True):
            example, number = wanted[key]
            try:
                # A copy, so that changing it in place cannot alter the source for later passes.
                done[key] = self._augment({k: _copied(v) for k, v in example.items()}, rng)
            except Exception as error:
                error.add_note(f"augment raised this for example {number}.")
                raise
            _require_dict(done[key], number, "was augmented to")
        return [done[key] for key in keys]

    def _generators(self, keys: list[tuple[int, int, int]]) -> Iterator[np.random.Generator]:
        """Philox gives an unrelated stream for every key and counter, and is quick to set."""
        bits = np.random.Philox(key=0)
        rng, state = np.random.Generator(bits), dict(bits.state)
        for source, place, epoch in keys:
            key = self._seed, self._source_keys[source]
            state["state"] = {"counter": (0, 0, epoch, place), "key": key}
            bits.state = state  # type: ignore[assignment]
            yield rng


def _copied(value: Any) -> Any:
    """Tokens become int32, as in batches. In a store's uint16, -100 would silently wrap round."""
    if not isinstance(value, np.ndarray):
        return value.copy() if isinstance(value, list) else value
    is_tokens = value.ndim == 1 and value.dtype.kind in "iu" and value.itemsize < 8
    return value.astype(np.promote_types(value.dtype, np.int32)) if is_tokens else value.copy()


def is_text(value: Any) -> bool:
    """Whether a value is text, a record or missing, or a list of such: nothing to make an array of.

    >>> is_text([{"role": "user"}]), is_text([4, 2])
    (True, False)
    """
    if isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1) and len(value):
        return is_text(value[0])
    return value is None or isinstance(value, str | bytes | Mapping)


def as_array(example: Example, number: int, name: str) -> NDArray[Any]:
    if name not in example:
        raise ValueError(
            f"Example {number} has no feature {name!r}, only {list(example)}. "
            "Use the same names in the plan and in every example."
        )
    try:
        array = np.asarray(example[name])
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biufcV":
        raise ValueError(
            f"{name!r} of example {number} is {example[name]!r:.60}, which is not an even array of "
            "numbers. Tokenise it, or leave it out with Batches(..., features=[...])."
        )
    return array


def stack(examples: list[Example], ids: Ints, name: str, is_sequence: bool) -> Column:
    """One feature of several examples."""
    arrays = [as_array(example, n, name) for example, n in zip(examples, ids.tolist(), strict=True)]
    # An empty list has no dtype or trailing shape of its own, and would turn integers into floats.
    filled = [k for k, a in enumerate(arrays) if not (is_sequence and a.ndim and not len(a))]
    for k in filled:
        shape, first = arrays[k].shape, arrays[filled[0]].shape
        if shape[is_sequence:] != first[is_sequence:] or (is_sequence and not shape):
            raise ValueError(shape_mismatch(name, ids[k], shape, first, is_sequence))
    if not is_sequence:
        return np.stack(arrays)
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    values = np.concatenate([arrays[k] for k in filled]) if filled else np.empty(0, bool)
    return Ragged(values, offsets_of(lengths)[:-1], lengths)


def as_kind(column: Column, name: str, is_sequence: bool, ids: Ints) -> Column:
    """A source may hold a per-example vector as a sequence, or equal sequences as a table."""
    if isinstance(column, Ragged) == is_sequence:
        return column
    if not isinstance(column, Ragged):
        count, length = column.shape[:2]
        values = column.reshape(count * length, *column.shape[2:])
        return Ragged(values, np.arange(count) * length, np.full(count, length))
    length = int(column.lengths[0])
    for odd in np.flatnonzero(column.lengths != length)[:1]:
        raise ValueError(
            shape_mismatch(name, ids[odd], (int(column.lengths[odd]),), (length,), False)
        )
    return column.flatten().reshape(len(ids), length, *column.values.shape[1:])


def shape_mismatch(
    name: str, number: Any, shape: tuple[int, ...], usual: tuple[int, ...], is_sequence: bool
) -> str:
    advice = (
        "Only the first dimension of a sequence may vary."
        if is_sequence
        else "Plan a feature that varies in length with bucket or pack, give it a length in "
        "pad_to={...}, name the one that it follows in aligned={...}, or leave it out with "
        "features=[...]."
    )
    return f"{name!r} has shape {shape} in example {number}, but {usual} in others. {advice}"
