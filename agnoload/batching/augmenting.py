"""Calling `augment`, with a generator that depends only on the seed, source, pass and example."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from agnoload.batching.examples import Example, read_examples, require_dict
from agnoload.core.ragged import Column, Ints, Ragged, offsets_of
from agnoload.planning.outline import Outline
from agnoload.planning.state import digest

# The type is quoted, since naming it would load all of numpy.random along with agnoload.
Augment = Callable[[dict[str, Any], "np.random.Generator"], Example]


class Augmenter:
    def __init__(self, augment: Augment, outline: Outline) -> None:
        if not callable(augment):
            raise ValueError(f"augment={augment!r} is no function. Pass f(example, rng).")
        self._augment, self._seed = augment, outline.seed or 0
        self._edges = offsets_of(np.array(outline.source_sizes))
        self._source_keys = [int(digest(name), 16) for name in outline.source_names] or [0]
        self._columns: dict[int, list[str]] = {}

    def read(self, owner: int, part: Any, local: Ints, ids: Ints, passes: Ints) -> list[Example]:
        """The augmented examples `local` of the source number `owner`, which have these `ids`.

        A document is augmented whole, so all its pieces are cut from the same result.
        """
        visits = list(zip(ids.tolist(), passes.tolist(), strict=True))
        at = list({visit: place for place, visit in enumerate(visits)}.values())
        if owner not in self._columns:
            self._columns[owner] = _features_by_column(part)
        examples = _fresh_examples(part, local[at], ids[at], self._columns[owner])
        done = {}
        for place, example, rng in zip(
            at, examples, self._generators(ids[at], passes[at]), strict=True
        ):
            number = visits[place][0]
            try:
                done[visits[place]] = result = self._augment(example, rng)
            except Exception as error:
                error.add_note(f"augment raised this for example {number}.")
                raise
            require_dict(result, number, "was augmented to")
        return [done[visit] for visit in visits]

    def _generators(self, ids: Ints, passes: Ints) -> Iterator["np.random.Generator"]:
        """Philox gives an unrelated stream for every key and counter, and is quick to set."""
        sources = self._edges.searchsorted(ids, "right") - 1
        places = (ids - self._edges[sources]).tolist()
        bits = np.random.Philox(key=0)
        rng, state = np.random.Generator(bits), dict(bits.state)
        for source, place, epoch in zip(sources.tolist(), places, passes.tolist(), strict=True):
            key = self._seed, self._source_keys[source]
            state["state"] = {"counter": (0, 0, epoch, place), "key": key}
            bits.state = state  # type: ignore[assignment]
            yield rng


def _features_by_column(part: Any) -> list[str]:
    """All features of a source, if all of them can be read by column. Otherwise none."""
    if not hasattr(part, "read_columns") or not hasattr(part, "loss_masks"):
        return []
    sample = part.sample()
    kinds = (getattr(getattr(value, "dtype", None), "kind", "O") for value in sample.values())
    return list(sample) if all(kind in "biuf" for kind in kinds) else []


def _fresh_examples(
    part: Any, local: Ints, ids: Ints, names: Sequence[str]
) -> list[dict[str, Any]]:
    """Copies, so that changing one in place cannot alter the source for later passes."""
    if not names:
        examples = read_examples(part, local, ids)
        return [{name: _copied(value) for name, value in each.items()} for each in examples]
    columns = part.read_columns(local, names)
    values = zip(*(_by_example(columns[name]) for name in names), strict=True)
    return [dict(zip(names, each, strict=True)) for each in values]


def _by_example(column: Column) -> list[Any]:
    if not isinstance(column, Ragged):
        return [_copied(value) for value in column]
    values = _copied(column.flatten())
    return [values[start:end] for start, end in pairwise(offsets_of(column.lengths).tolist())]


def _copied(value: Any) -> Any:
    """Tokens become int32, as in batches. In a store's uint16, -100 would silently wrap round."""
    if not isinstance(value, np.ndarray):
        return value.copy() if isinstance(value, list) else value
    is_tokens = value.ndim == 1 and value.dtype.kind in "iu" and value.itemsize < 8
    return value.astype(np.promote_types(value.dtype, np.int32)) if is_tokens else value.copy()
