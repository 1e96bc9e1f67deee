"""Noticing, before step 0, examples that masks or truncation leave with nothing to learn from."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

import numpy as np

from agnoload.batching.counting import Counter
from agnoload.batching.padded_shapes import PaddedShapes
from agnoload.batching.reading import Reader, some_entries
from agnoload.core.ragged import ceil_div
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step

# The most examples to look at, for sources that are read by column or in memory, for those that
# are read one example at a time, and for remote ones. A larger data set is sampled.
_MOST_QUICK, _MOST_SLOW, _MOST_REMOTE = 100_000, 1024, 64
_MOST_STEPS, _SAMPLED_STEPS, _MOST_TOKENS = 4096, 32, 2**26


def check_targets(plan: Plan, shapes: PaddedShapes, reader: Reader, counter: Counter) -> None:
    """Warn if some examples have no token that carries a loss, and refuse if none has."""
    is_quick = all(isinstance(p, list | tuple) or hasattr(p, "read_columns") for p in reader.parts)
    most = _MOST_REMOTE if reader.is_remote else _MOST_QUICK if is_quick else _MOST_SLOW
    for planned, masks in counter.masks.items():
        if not masks.loss:
            continue
        steps, is_sample = _steps_to_check(plan, shapes, planned, most)
        for step in steps if reader.is_remote else ():
            counter.will_read(step, planned)
        ids = np.concatenate([step.indices for step in steps])
        counts = np.concatenate([counter.tables(step, planned)[1][:, 0] for step in steps])
        seen, without = np.unique(ids), np.unique(ids[counts == 0])
        if not len(without):
            continue
        found = (
            f"{len(without):,} of {len(seen):,}{' sampled' * is_sample} examples have no target "
            f"(first: example {without[0]}): under {' and '.join(map(repr, masks.loss))}, no token "
            f"of {planned!r} that the plan keeps carries a loss. Check the mask or the chat "
            "template. If answers are cut off, plan longer rows or with too_long='truncate_start'."
        )
        if len(without) == len(seen):
            raise ValueError(f"{found} If no loss is wanted, pass loss_mask=False.")
        warnings.warn(found, stacklevel=3)


def _steps_to_check(
    plan: Plan, shapes: PaddedShapes, planned: str, most: int
) -> tuple[list[Step], bool]:
    """The entries of the first epoch, or of a sample if it is large, and whether it is a sample."""

    def entries(step: Step) -> Step:
        step = shapes.add_to(step)
        if not plan.outline.has_pieces:
            return step
        # A piece without a target is harmless if another piece of its example has one.
        starts = {name: np.zeros_like(values) for name, values in step.starts.items()}
        step = replace(step, starts=starts, lengths=step.source_lengths)
        return some_entries(step, np.unique(step.indices, return_index=True)[1])

    def within_limits(steps: Iterator[Step]) -> tuple[list[Step], bool]:
        kept: list[Step] = []
        tokens = 0
        for step in steps:
            if len(kept) == _MOST_STEPS or tokens > _MOST_TOKENS:
                return kept, False
            kept.append(step)
            tokens += int(step.lengths[planned].sum())
        return kept, True

    if plan.num_examples <= most:
        steps, is_all = within_limits(map(entries, takewhile(lambda step: not step.epoch, plan)))
        if is_all and steps:
            return steps, False
    spread = map(entries, plan[:: ceil_div(len(plan), _SAMPLED_STEPS)])
    each = most // _SAMPLED_STEPS
    thinned = (
        some_entries(s, np.arange(0, len(s.indices), ceil_div(len(s.indices), each)))
        for s in spread
    )
    return within_limits(thinned)[0], True
