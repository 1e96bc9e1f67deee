"""Sequences under a `fixed` plan. It knows no lengths, so they are taken from the source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.reading import Reader, as_array
from agnoload.batching.schema import Samples
from agnoload.planning.plan import Plan
from agnoload.planning.state import digest
from agnoload.planning.step import Shape, Step, count_tokens
from agnoload.ragged import ceil_div

_SAMPLED_STEPS = 16


class SourceLengths:
    """Pads each sequence feature to its longest in the data set, so that all hosts agree."""

    def __init__(self, reader: Reader, samples: Samples, names: Sequence[str]) -> None:
        self._reader = reader
        self._listed = [_measure(part, samples, names) for part in reader.parts]
        arrays = [name for name in names if samples.first(name).ndim]
        tables = self._tables() if arrays else [{}]
        self.widths = {
            name: max(1, *(int(np.max(table[name])) for table in tables))
            for name in sorted(arrays)
            if all(name in table for table in tables)
        }

    def _tables(self) -> list[Mapping[str, NDArray[Any]]]:
        # Taken from the sources each time, so that they are not pickled along with the batches.
        tables = [getattr(part, "lengths", None) for part in self._reader.parts]
        return [
            table if isinstance(table, Mapping) else listed
            for table, listed in zip(tables, self._listed, strict=True)
        ]

    def shape(self, rows: int) -> Shape:
        return {
            "examples": (rows, 1),
            **{name: (rows, width) for name, width in self.widths.items()},
        }

    def fingerprint(self, plan: Plan) -> str:
        """A hash of the lengths in a few steps, which notices files in another order."""
        steps = map(self.add_to, plan[:: ceil_div(len(plan), _SAMPLED_STEPS)])
        return digest([column.tolist() for step in steps for column in step.lengths.values()])

    def add_to(self, step: Step) -> Step:
        tables = self._tables() if self.widths else []
        lengths = {
            name: self._reader.look_up([table[name] for table in tables], step.indices)
            for name in self.widths
        }
        tokens, next_tokens = count_tokens(lengths)
        return replace(
            step,
            shape=self.shape(step.num_rows),
            starts=dict.fromkeys(lengths, np.zeros_like(step.indices)),
            lengths=lengths,
            source_lengths=lengths,
            num_tokens=tokens,
            num_next_tokens=next_tokens,
        )


def _measure(part: Any, samples: Samples, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """For a list, which is in memory anyway: the lengths of the features whose length varies."""
    if not isinstance(part, list | tuple):
        return {}
    tables = {}
    for name in names:
        if samples.first(name).ndim:
            shapes = (as_array(example, k, name).shape for k, example in enumerate(part))
            lengths = np.array([shape[0] if shape else 0 for shape in shapes])
            if lengths.min() != lengths.max():
                tables[name] = lengths
    return tables
