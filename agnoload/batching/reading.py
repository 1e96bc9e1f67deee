"""Reading examples from any source, or from the several sources of a mixture."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.ragged import Column, Ints, Ragged, merge_columns, offsets_of


class Reader:
    """Reads examples by their ids in the plan, which count through the sources of a mixture.

    Attributes:
        parts: the sources, in the order of the plan.
        edges: the id of each source's first example, and then the number of all examples.
    """

    def __init__(self, source: Any, names: Sequence[str], sizes: Sequence[int]) -> None:
        self.parts = _parts(source, names)
        self.edges = offsets_of(np.array([len(part) for part in self.parts]))
        sizes = sizes if len(self.parts) > 1 else [sum(sizes)]
        for number, (part, size) in enumerate(zip(self.parts, sizes, strict=True)):
            if len(part) != size:
                name = f" {names[number]!r}" if len(self.parts) > 1 else ""
                raise ValueError(
                    f"The source{name} has {len(part):,} examples, but the plan was made for "
                    f"{size:,}: example {min(len(part), size)} is in only one of them. "
                    "Plan from the lengths of this very source."
                )

    def _by_part(self, indices: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """For each source that has some of `indices`: its number, their places in `indices`, and
        their ids within the source.
        """
        if len(self.parts) == 1:
            yield 0, np.arange(len(indices)), indices
            return
        owners = self.edges.searchsorted(indices, "right") - 1
        for owner in np.unique(owners).tolist():
            places = np.flatnonzero(owners == owner)
            yield owner, places, indices[places] - self.edges[owner]

    def example(self, index: int) -> Mapping[str, Any]:
        owner, _, local = next(self._by_part(np.array([index])))
        return _examples(self.parts[owner], local, np.array([index]))[0]

    def columns(self, indices: Ints, sequences: Mapping[str, bool]) -> dict[str, Column]:
        """These features of one or more examples. `sequences` says which vary in length."""
        found: list[dict[str, Column]] = []
        places = []
        for owner, at, local in self._by_part(indices):
            part, ids = self.parts[owner], indices[at]
            if hasattr(part, "read_columns"):
                found.append(part.read_columns(local, list(sequences)))
            else:
                examples = _examples(part, local, ids)
                found.append(
                    {
                        name: _column(examples, ids, name, is_sequence)
                        for name, is_sequence in sequences.items()
                    }
                )
            found[-1] = {n: _as_kind(found[-1][n], n, sequences[n], ids) for n in sequences}
            places.append(at)
        if len(found) == 1:
            return found[0]
        return {name: merge_columns([part[name] for part in found], places) for name in sequences}

    def will_read(self, indices: Ints) -> None:
        for owner, _, local in self._by_part(indices):
            if len(local) and hasattr(self.parts[owner], "will_read"):
                self.parts[owner].will_read(local)

    def look_up(self, tables: Sequence[NDArray[Any]], indices: Ints) -> Ints:
        """From one array for each source, the values of these examples."""
        values = np.empty(len(indices), np.int64)
        for owner, places, local in self._by_part(indices):
            values[places] = np.asarray(tables[owner])[local]
        return values


def _parts(source: Any, names: Sequence[str]) -> list[Any]:
    parts = [source]
    if isinstance(source, Mapping):
        if set(source) != set(names):
            wanted = f"mixes {list(names)}" if names else "is no mixture"
            raise ValueError(
                f"Got a dict of {list(source)} as the source, but the plan {wanted}. Pass a "
                "sequence of examples, or for a mixture {name: source} with the same names."
            )
        parts = [source[name] for name in names]
    elif isinstance(source, list | tuple) and 0 < len(source) == len(names):
        parts = parts if isinstance(source[0], Mapping) else list(source)
    for part in parts:
        if isinstance(part, str) or not (hasattr(part, "__len__") and hasattr(part, "__getitem__")):
            raise ValueError(
                f"A {type(part).__name__} is no source: batches need len() and random access. "
                "Pass open_source(path) or a list, or save a stream with write_store."
            )
    return parts


def _examples(part: Any, local: Ints, ids: Ints) -> list[Mapping[str, Any]]:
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
    for example, number in zip(examples, ids, strict=True):
        if not isinstance(example, Mapping):
            raise ValueError(
                f"Example {number} is a {type(example).__name__}, not a dict. "
                'Give each example as {feature: values}, such as {"tokens": [5, 2, 7]}.'
            )
    return examples


def as_array(example: Mapping[str, Any], number: int, name: str) -> NDArray[Any]:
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


def _column(examples: list[Mapping[str, Any]], ids: Ints, name: str, is_sequence: bool) -> Column:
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


def _as_kind(column: Column, name: str, is_sequence: bool, ids: Ints) -> Column:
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
        else "Plan a feature that varies in length with bucket or pack, name the one that it "
        "follows in aligned={...}, or leave it out with features=[...]."
    )
    return f"{name!r} has shape {shape} in example {number}, but {usual} in others. {advice}"
