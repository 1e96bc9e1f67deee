"""Reading a source one example at a time, and stacking the examples to columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Column, Ints, Ragged, offsets_of

Example = Mapping[str, Any]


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
        require_dict(example, number, "is")
    return examples


def require_dict(example: Any, number: int, verb: str) -> None:
    if type(example) is not dict and not isinstance(example, Mapping):
        raise ValueError(
            f"Example {number} {verb} a {type(example).__name__}, not a dict. "
            'Give each example as {feature: values}, such as {"tokens": [5, 2, 7]}.'
        )


def is_text(value: Any) -> bool:
    """Whether a value is text, a record or missing, or a list of such: nothing to make an array of.

    >>> is_text([{"role": "user"}]), is_text([4, 2])
    (True, False)
    """
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SUT" or (value.dtype.kind == "O" and is_text(value.tolist()))
    if isinstance(value, list | tuple) and value:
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
    found: list[Any] = [example.get(name) for example in examples]
    kinds = {(v.dtype.kind, v.ndim) if type(v) is np.ndarray else None for v in found}
    if is_sequence and kinds in ({("i", 1)}, {("u", 1)}, {("f", 1)}, {("b", 1)}):
        return Ragged.of(found)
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
