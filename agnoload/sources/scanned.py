"""Sources whose lengths are known only by reading every example."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.files.locations import Location
from agnoload.sources.cache import cached_arrays, digest, entry
from agnoload.sources.concatenation import read_many
from agnoload.sources.features import Names, as_example, is_sequence, no_sequences, resolve
from agnoload.sources.lazy_lengths import LazyLengths
from agnoload.sources.source import Example, Lengths, Source, in_range
from agnoload.sources.workers import num_cores, run_jobs

logger = logging.getLogger("agnoload")

_PROBES = 32
_MASK_ENDINGS = ("mask", "masks", "labels")
_FETCH_AT_ONCE = 2048  # Remote examples that a scan asks for together, so in few requests.
_READ_AT_ONCE = 32  # Examples may be minutes of audio, so few are held at a time.


@dataclass(frozen=True)
class LengthsKey:
    """Where lengths are kept, and a name for the data and the transform that they came from."""

    folder: Location
    name: str


class ScannedSource(LazyLengths):
    """Any sequence, after the choice of features and then the transform.

    `items` may offer `locate(index)`, to name a file and a record in errors. `names` are the
    features that were chosen, with each group of them spelt out.
    """

    def __init__(
        self,
        items: Any,
        *,
        names: Names | None = None,
        transform: Callable[[Any], Any] | None = None,
        key: LengthsKey | None = None,
    ) -> None:
        self._items, self._size = items, len(items)
        self._transform, self._key = transform, key
        self.names = names
        if names and self._size:
            self.names = resolve(names, as_example(items[0]), self._locate(0))

    def __repr__(self) -> str:
        return f"ScannedSource({self._size:,} examples from {type(self._items).__name__})"

    def __len__(self) -> int:
        return self._size

    @property
    def is_remote(self) -> bool:
        return bool(getattr(self._items, "is_remote", False))

    @property
    def identity(self) -> str | None:
        """That of the items and the chosen features. What a transform does to them is not in it."""
        inner = getattr(self._items, "identity", None)
        return digest(inner, self.names) if isinstance(inner, str) else None

    @property
    def loss_masks(self) -> Mapping[str, str]:
        return self._kept_masks

    @cached_property
    def _kept_masks(self) -> dict[str, str]:
        """The loss masks of the items that the transform keeps. It may rename their tokens."""
        declared = self._items.loss_masks if isinstance(self._items, Source) else {}
        if not declared or not self._size:
            return {}
        sizes = {name: len(value) for name, value in sequences_in(self.read(0)).items()}
        masks = [name for name in sizes if name in declared or name.endswith(_MASK_ENDINGS)]
        kept = {}
        for mask, feature in declared.items():
            alike = [name for name in sizes if name not in masks and sizes[name] == sizes.get(mask)]
            if feature in alike or (feature not in sizes and len(alike) == 1):
                kept[mask] = feature if feature in alike else alike[0]
            elif not any(n not in declared and not n.endswith("attention_mask") for n in masks):
                logger.warning(
                    "The transform does not give the loss mask %r beside an equally long %r, so "
                    "prompts may carry a loss. Return both, unless that is meant.",
                    mask,
                    feature,
                )
        return kept

    def read(self, index: int) -> Example:
        return self._finish(self._items[index], index)

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        ids = in_range(indices, self._size).tolist()
        return list(map(self._finish, read_many(self._items, ids), ids))

    def __iter__(self) -> Iterator[Example]:
        if isinstance(self._items, Source):  # It may have a quicker way to read in order.
            return map(self._finish, self._items, itertools.count())
        return super().__iter__()

    def will_read(self, indices: Ints) -> None:
        if hasattr(self._items, "will_read"):
            self._items.will_read(indices)

    def _locate(self, index: int) -> str:
        if hasattr(self._items, "locate"):
            return str(self._items.locate(index))
        return f"Example {index}"

    def _finish(self, item: Any, index: int) -> Example:
        if self.names and item is not None:
            example = as_example(item)
            if not all(old in example for old in self.names.values()):
                resolve(self.names, example, self._locate(index))
            item = {new: example.get(old) for new, old in self.names.items()}
        if self._transform is not None and item is not None:
            try:
                item = self._transform(item)
            except StopIteration as error:
                # The `map` above this would take it for the end of the data, and lose the rest.
                place = self._locate(index)
                raise RuntimeError(f"{place}: the transform raised {error!r}.") from error
            except Exception as error:
                error.add_note(f"{self._locate(index)} was being transformed.")
                raise
        if item is None:
            raise ValueError(
                f"{self._locate(index)} is None, as from a filter or a transform that returns "
                "nothing. A plan needs an example at every index: filter the data beforehand."
            )
        return as_example(item)

    def _find_lengths(self) -> Lengths:
        if not self._size:
            raise ValueError("The source has no examples, so it has no lengths. Check the data.")
        first = self.read(0)
        if not any(map(is_sequence, first.values())):
            raise no_sequences(self._locate(0), first)
        probes = [self._probe(), self._probe()]
        if probes[0][0] != probes[1][0]:
            raise ValueError(
                "Reading the same examples twice gave different lengths, so no plan could hold. "
                "Make the length of each example the same every time: seed random crops by example."
            )
        if self._key is None:
            return self._scan()
        # The user vouches for a transform with cache_key=, and may forget to change it. What it
        # makes of some examples is therefore in the name too; only their lengths, if it is random.
        sample = probes[0] if probes[0] == probes[1] else probes[0][0]
        path = entry(self._key.folder, "lengths", self._key.name, self._size, self.names, sample)
        return cached_arrays(path, self._scan)

    def _probe(self) -> tuple[str, str]:
        """Hashes of the lengths, and of the values, of a few examples from all over the data."""
        lengths, values = [], hashlib.sha256()
        indices = sorted({(self._size - 1) * k // (_PROBES - 1) for k in range(_PROBES)})
        self._fetch_ahead(indices)
        for index in indices:
            for name, value in sorted(self.read(index).items()):
                if is_sequence(value):
                    lengths.append((name, len(value)))
                    values.update(value.tobytes())
        return digest(lengths), values.hexdigest()

    def _fetch_ahead(self, indices: Sequence[int]) -> None:
        if self.is_remote and len(indices):
            self.will_read(np.array(indices, np.int64))

    def _probe_lengths(self) -> str:
        return self._probe()[0]

    def _scan(self) -> Lengths:
        step = min(max(self._size // (64 * num_cores()), 64), 16_384)
        jobs = [range(at, min(at + step, self._size)) for at in range(0, self._size, step)]
        advice = " (cache_key= would keep them)" if self._key is None else ""
        parts = run_jobs(
            self._measure,
            jobs,
            sizes=[len(job) for job in jobs],
            label=f"Measuring lengths{advice}",
            unit=" examples",
            trial=self._probe_lengths,
            # Sending a list to a worker would take longer than measuring it.
            share=self._transform is not None or not isinstance(self._items, list | np.ndarray),
        )
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _measure(self, indices: range) -> Lengths:
        first = sequences_in(self.read(0))
        lengths: dict[str, list[int]] = {name: [] for name in first}
        self._fetch_ahead(indices[:_FETCH_AT_ONCE])
        for at in range(0, len(indices), _READ_AT_ONCE):
            if not at % _FETCH_AT_ONCE:
                self._fetch_ahead(indices[at + _FETCH_AT_ONCE :][:_FETCH_AT_ONCE])
            some = indices[at : at + _READ_AT_ONCE]
            for index, example in zip(some, self.__getitems__(some), strict=True):
                for name, value in self._check_alike(example, first, index).items():
                    lengths[name].append(len(value))
        return {name: np.array(values, np.int32) for name, values in lengths.items()}

    def _check_alike(self, example: Example, first: Example, index: int) -> Example:
        """The sequences of an example, if they are like those of the first, which are `first`.

        Batches take their form from the first example, so a misfit would fail in mid-run.
        """
        found = sequences_in(example)
        if found.keys() != first.keys():
            raise ValueError(
                f"{self._locate(index)} has the sequence features {sorted(found)}, but the first "
                f"example has {sorted(first)}. Mend the missing or null value, fill it in with "
                "transform=, or leave the feature out of features=."
            )
        for name, value in found.items():
            model = first[name]
            fits = value.dtype == model.dtype or np.can_cast(value.dtype, model.dtype, "same_kind")
            if len(value) and not (fits and value.shape[1:] == model.shape[1:]):
                raise ValueError(
                    f"{self._locate(index)} has {value.dtype}{list(value.shape)} in {name!r}, but "
                    f"the first example has {model.dtype}{list(model.shape)}. Give every example "
                    "an array of one dtype, that differs only in its first dimension."
                )
        return found


def sequences_in(example: Example) -> Example:
    return {name: value for name, value in example.items() if is_sequence(value)}
