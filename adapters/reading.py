"""What all adapters share: checking the batches that they get, and reading one step."""

from typing import Any

from agnoload.batching.batches import Batch, Batches
from agnoload.core.checks import whole_number
from agnoload.planning.plan import check_same_past, with_ordering
from agnoload.planning.tables import NEWEST_ORDERING
from agnoload.views.segments import is_prepacked

State = dict[str, Any]
"""A loader's place in a run, as plain JSON."""

NON_NUMERIC_KINDS = "OSUTMm"
"""NumPy's kinds for objects, text and times, which no framework's arrays can hold."""


def require_batches(batches: object) -> None:
    if not isinstance(batches, Batches):
        raise ValueError(
            f"A loader cannot read a {type(batches).__name__}. Pass Batches(source, plan)."
        )


def require_same_past(old: Batches, new: Batches, step: int) -> None:
    """Refuse batches whose steps before `step` are not those that the loader has given."""
    require_batches(new)
    check_same_past(old.plan, new.plan, step)


def under_ordering(batches: Batches, ordering: int) -> Batches:
    """The same batches, in the order that a state from that ordering counts in."""
    if ordering == batches.plan.outline.ordering:
        return batches
    whole_number("ordering", ordering, most=NEWEST_ORDERING)
    return batches.with_plan(with_ordering(batches.plan, ordering))


def has_prepacked_rows(batches: Batches) -> bool:
    """Whether another tool has packed several examples into those of the source."""
    dummy = next(batches.dummies(len(batches) - 1))
    return any(is_prepacked(dummy, name) for name in batches.schema.with_segments)


def read_step(batches: Batches, number: int) -> Batch:
    """`batches[number]`, with no error that a framework would take for the end of the data."""
    try:
        return batches[number]
    except IndexError as error:
        raise RuntimeError(f"Reading step {number} failed with {error!r}.") from error
    except Exception as error:
        # Pickling an error in a worker process keeps its notes but loses its cause.
        cause = f", because of {error.__cause__!r}" if error.__cause__ else ""
        error.add_note(f"Step {number} could not be read{cause}.")
        raise


def checked_prefetch(num_threads: int, prefetch: int) -> tuple[int, int]:
    """A loader's number of reading threads, and how many steps they read early."""
    return whole_number("num_threads", num_threads, 0), whole_number("prefetch", prefetch, 0)
