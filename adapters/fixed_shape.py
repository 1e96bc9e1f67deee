"""Fitting a plan to a trainer whose steps all have one shape, as MaxText's and torchtitan's do.

The trainer's step must be as large as the largest that it will train on. Smaller ones get filler,
but only while the plan is on its way to the trainer's size. So a plan that has settled on another
size shows that the trainer's was changed, and a plain restart never changes the plan.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from agnoload.adapters.reading import Place
from agnoload.batching.batches import Batch, Batches
from agnoload.planning.step import rows_of
from agnoload.views.loss import without_fractions
from agnoload.views.segments import input_tokens, planned
from agnoload.views.targets import next_targets


class StepSize(NamedTuple):
    """A trainer's global step, and what the trainer calls the settings that decide it."""

    rows: int
    length: int
    rows_setting: str
    length_setting: str


@contextmanager
def hooks_of(trainer: str, version: str) -> Iterator[None]:
    """Turn a name of the trainer's that is not found inside the block into advice."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"This adapter was tested with {trainer} {version}, and cannot find a part of it: "
            f"{error}. Install {trainer.lower()}=={version} with its requirements."
        ) from error


def for_training(place: Place, size: StepSize, done: int, total: int, steps_setting: str) -> Place:
    """The place, under a plan that fits a trainer which has `done` of its `total` steps.

    A run that is resumed with another batch size gets a `rebudget`, which its later states record.
    """
    batches, step = place
    stop = step + total - done
    _check_rows(batches, step, stop, size)
    is_steady = step > 0 and len(batches.plan.shapes_from(step - 1)) == 1
    if is_steady and (rows := _most_rows(batches, step - 1)) != size.rows:
        logging.getLogger(__name__).warning(
            "From step %d on, the plan has %d rows a step, where it had %d.", step, size.rows, rows
        )
        batches = _resized(batches, step, size.rows)
    if total - done > (left := len(batches) - step):
        raise ValueError(
            f"{steps_setting}={total}, but the plan runs out after {done + left} steps, and the "
            f"trainer would end without a last checkpoint. Set {steps_setting}={done + left}, or "
            "raise the plan's num_steps or num_epochs."
        )
    if total <= done:
        return Place.at(batches, step)
    most, ahead = _most_rows(batches, step, stop), batches.plan.shapes_from(stop - 1)
    if most > size.rows or size.rows not in map(rows_of, ahead):
        rows = most if most > size.rows else _most_rows(batches, stop - 1, stop)
        name, budget = _budget(batches, step, size.rows)
        repair = f"add `- rebudget: {{at_step: {step}, {name}: {budget}}}` to the config's changes"
        raise ValueError(
            f"The plan has steps of {rows} rows, but {size.rows_setting} gives {size.rows}. "
            f"Change that, or {repair if step else f'plan with {name}: {budget}'}. If the plan's "
            f"steps change size, {steps_setting} can end this run before they do."
        )
    return Place.at(batches, step)


def for_evaluation(batches: Batches, size: StepSize, limit: int, steps_setting: str) -> Batches:
    """The same rows in steps that fit the trainer, which takes at most `limit` if that is > 0."""
    _check_rows(batches, 0, None, size)
    if (rows := _most_rows(batches, 0)) != size.rows:
        resized = _resized(batches, 0, size.rows)
        if resized.plan.report().tokens == batches.plan.report().tokens:
            batches = resized
        elif rows > size.rows:
            raise ValueError(
                f"The evaluation plan has steps of {rows} rows, but {size.rows_setting} gives "
                f"{size.rows}, and in steps of that size the plan would hold other tokens. Leave "
                "num_steps and remainder out of it, and choose the data with split."
            )
    if 0 < limit < len(batches):
        raise ValueError(
            f"{steps_setting}={limit} would cut the evaluation short, at a place that depends on "
            f"the batch size. Set it to {len(batches)} or more, or choose less data with split."
        )
    return batches


def _check_rows(batches: Batches, step: int, stop: int | None, size: StepSize) -> None:
    plan, sequences = batches.plan, batches.schema.with_segments
    if len(sequences) != 1 or sequences[0] not in plan.features:
        raise ValueError(
            f"The trainer takes one planned sequence of tokens, but the batches have "
            f"{list(sequences)}. Plan with pack or chunk, and choose one with `features`."
        )
    lengths = {shape[sequences[0]][1] for shape in plan.shapes_from(step, stop)}
    if wrong := sorted(lengths - {size.length, size.length + 1}):
        where = f"in a `rebudget` at step {step}" if step else "in the plan"
        raise ValueError(
            f"The plan has rows of {wrong[-1]} tokens, but {size.length_setting} is {size.length}. "
            f"Change that, or set row_length {where}: {size.length} for pack, or "
            f"{size.length + 1} for chunk with an overlap of 1."
        )


def _most_rows(batches: Batches, step: int, stop: int | None = None) -> int:
    return max(map(rows_of, batches.plan.shapes_from(step, stop)))


def _budget(batches: Batches, step: int, rows: int) -> tuple[str, Any]:
    """The option of the planner, and its value, for steps of that many rows."""
    _, length = batches.plan[min(step, len(batches) - 1)].shape[batches.schema.with_segments[0]]
    is_fixed = batches.plan.outline.planner == "fixed"
    return ("batch_size", rows) if is_fixed else ("max_tokens", rows * length)


def _resized(batches: Batches, step: int, rows: int) -> Batches:
    name, budget = _budget(batches, step, rows)
    multiple = math.gcd(batches.plan.outline.row_multiple, rows)
    plan = batches.plan.rebudget(at_step=step, row_multiple=multiple, **{name: budget})
    return batches.with_plan(plan)


def num_shards(place: Place, readers: int) -> int:
    """The most shards that divide both the readers and every step that is left."""
    return math.gcd(readers, *map(rows_of, place.batches.plan.shapes_from(place.step)))


def most_segments(place: Place, stop: int | None = None) -> int:
    """The most examples or pieces that the plan puts in a row."""
    plan = place.batches.plan
    counts = [plan.outline.segments_for(shape) or 1 for shape in plan.shapes_from(place.step, stop)]
    return max(counts, default=1)


def shifted(batch: Batch, length: int, vocab_size: int | None) -> Batch:
    """`inputs`, `targets`, `has_loss`, `segment_ids` and `positions`, each [rows, length].

    The last token of a row is only a target, so a row of `length + 1` loses nothing.
    """
    feature = planned(batch, None)
    tokens = input_tokens(batch, feature)
    targets, weights = next_targets(batch, feature, None)
    segments = batch[f"{feature}_segment_ids"]
    if vocab_size and (largest := (tokens * (segments > 0)).max()) >= vocab_size:
        raise ValueError(
            f"Step {batch['step']} holds the token {largest}, but the model's vocab_size is "
            f"{vocab_size}. Raise it, or prepare the data with the model's tokeniser."
        )
    arrays = {
        "inputs": without_fractions(tokens, weights, "this trainer only turns a token on or off"),
        "targets": targets,
        "has_loss": weights > 0,
        "segment_ids": segments,
        "positions": batch[f"{feature}_positions"],
    }
    return {key: values[:, :length] for key, values in arrays.items()}
