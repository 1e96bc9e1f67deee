"""The padded lengths of sequences that the plan does not know of.

Those are the features in `pad_to`, and all sequences under a `fixed` plan, which knows no lengths.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.examples import as_array
from agnoload.batching.options import PadTo
from agnoload.batching.reading import Reader
from agnoload.batching.samples import Samples
from agnoload.core.checks import whole_number
from agnoload.core.ragged import ceil_div
from agnoload.planning.plan import Plan
from agnoload.planning.step import Shape, Step, count_tokens, rows_of

_SAMPLED_STEPS = 16


class PaddedShapes:
    """Adds those sequences to a plan's shapes and steps, in the same way on all hosts.

    Under `fixed`, each is padded to its longest in the data set.

    Attributes:
        planned: the features that have a padded length, the plan's own included.
    """

    def __init__(
        self, plan: Plan, reader: Reader, samples: Samples, names: Sequence[str], pad_to: PadTo
    ) -> None:
        if both := [name for name in pad_to if name in plan.features]:
            raise ValueError(f"pad_to names {both[0]!r}, which the plan pads. Leave it out.")
        self._reader, self._pad_to = reader, pad_to
        knows_lengths = plan.outline.knows_lengths
        arrays = [
            n for n in names if not knows_lengths and n not in pad_to and samples.first(n).ndim
        ]
        self._listed = [_measure(part, arrays) for part in reader.parts]
        tables = self._tables() if arrays else []
        self._longest = {
            name: max(1, *(int(np.max(table[name])) for table in tables))
            for name in sorted(arrays)
            if all(name in table for table in tables)
        }
        self.planned = (*(plan.features if knows_lengths else self._longest), *sorted(pad_to))

    def _tables(self) -> list[Mapping[str, NDArray[Any]]]:
        # Taken from the sources each time, so that they are not pickled along with the batches.
        tables = [getattr(part, "lengths", None) for part in self._reader.parts]
        return [
            table if isinstance(table, Mapping) else listed
            for table, listed in zip(tables, self._listed, strict=True)
        ]

    def shape(self, planned: Shape) -> Shape:
        """A shape of the plan, with the other sequences added."""
        rows = rows_of(planned)
        widths = {name: width for name, (_, width) in planned.items()} | self._longest
        for name, width in sorted(self._pad_to.items()):
            found = width(dict(widths)) if callable(width) else width
            widths[name] = whole_number(f"pad_to[{name!r}]", found)
        return {name: (rows, width) for name, width in widths.items()}

    def sampled_lengths(self, plan: Plan) -> list[list[int]]:
        """The source's lengths in a few steps, which differ if its files are in another order."""
        steps = plan[:: ceil_div(len(plan), _SAMPLED_STEPS)] if self._longest else []
        return [
            self.add_to(step).lengths[name].tolist() for step in steps for name in self._longest
        ]

    def add_to(self, step: Step) -> Step:
        """The step with the other sequences. Those in `pad_to` have their bounds for lengths."""
        if not self._longest and not self._pad_to:
            return step
        shape, tables = self.shape(step.shape), self._tables() if self._longest else []
        lengths = {
            name: self._reader.look_up([table[name] for table in tables], step.indices)
            for name in self._longest
        }
        lengths |= {name: np.full(len(step.indices), shape[name][1]) for name in self._pad_to}
        tokens, next_tokens = count_tokens(lengths)
        return replace(
            step,
            shape=shape,
            starts=step.starts | dict.fromkeys(lengths, np.zeros_like(step.indices)),
            lengths=step.lengths | lengths,
            source_lengths=step.source_lengths | lengths,
            num_tokens=step.num_tokens | tokens,
            num_next_tokens=step.num_next_tokens | next_tokens,
        )


def _measure(part: Any, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """For a list, which is in memory anyway: the lengths of the features whose length varies."""
    tables = {}
    for name in names if isinstance(part, list | tuple) and part else ():
        if name in part[0]:
            shapes = (as_array(example, k, name).shape for k, example in enumerate(part))
            lengths = np.array([shape[0] if shape else 0 for shape in shapes])
            if lengths.min() != lengths.max():
                tables[name] = lengths
    return tables
