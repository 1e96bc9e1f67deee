"""Reading only the tokens that the entries of a step take, and not their whole examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agnoload.core.ragged import Column, Ints, Ragged
from agnoload.planning.step import Step


def ranges_of(
    step: Step, at: Any, follows: Mapping[str, str | None]
) -> tuple[dict[str, Ints], dict[str, Ints]]:
    """The starts and lengths, by sequence, of the step's entries `at`."""
    sequences = {name: planned for name, planned in follows.items() if planned is not None}
    starts = {name: step.starts[planned][at] for name, planned in sequences.items()}
    return starts, {name: step.lengths[planned][at] for name, planned in sequences.items()}


def as_if_whole(
    columns: dict[str, Any],
    whole: Mapping[str, Ints],
    step: Step,
    at: Any,
    follows: Mapping[str, str | None],
) -> dict[str, Column]:
    """Make columns that hold only the entries' tokens look like those of their whole examples."""
    for name, planned in follows.items():
        if planned is not None:
            lengths = whole[name] if name in whole else step.source_lengths[planned][at]
            firsts = columns[name].starts - step.starts[planned][at]
            columns[name] = Ragged(columns[name].values, firsts, lengths)
    return columns


def tokens_taken(step: Step) -> tuple[int, int]:
    """The tokens that the entries of a step take, and those that their whole examples have."""
    taken, whole = (
        sum(map(np.add.reduce, each.values())) for each in (step.lengths, step.source_lengths)
    )
    return int(taken), int(whole)
