"""What all loaders share: a place in a run, reading a step, and comparing hosts' places."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from agnoload.batching.batches import Batch, Batches
from agnoload.core.checks import whole_number
from agnoload.planning.plan import check_same_past, with_ordering
from agnoload.planning.state import State
from agnoload.planning.tables import NEWEST_ORDERING
from agnoload.views.segments import is_prepacked

Facts = Mapping[str, str | int]
"""What hosts compare, by the names that an error gives. One that a host lacks is not compared."""

FORM = "the features' hash"
"""The one fact in which ranks may differ on purpose, as the stages of a pipeline do."""

NON_NUMERIC_KINDS = "OSUTMm"
"""NumPy's kinds for objects, text and times, which no framework's arrays can hold."""


class Place(NamedTuple):
    """Where a loader is: the run's batches, and the first step that the loop has not had."""

    batches: Batches
    step: int

    @staticmethod
    def at(batches: Batches, step: int) -> "Place":
        """That place, if the shard of `batches` can be read from there to the end."""
        require_batches(batches)
        return Place(batches, batches.check_start(step))

    @property
    def steps_left(self) -> range:
        return range(self.step, len(self.batches))

    def state(self) -> State:
        return self.batches.state(self.step)

    def resumed(self, state: Mapping[str, Any]) -> "Place":
        """The place of a state, under the changes to the plan that it records."""
        return Place.at(*self.batches.resume(state))

    def changed(self, batches: Batches, *, keep_shard: bool = True) -> "Place":
        """The same step of other batches, whose data and earlier steps must be the same."""
        require_batches(batches)
        check_same_past(self.batches.plan, batches.plan, self.step)
        self.batches.check_same_data(batches, self.step)
        if keep_shard and batches.shard != (own := self.batches.shard):
            if batches.shard != (0, 1):
                raise ValueError(
                    f"The new batches have shard={batches.shard}, but this loader reads {own}. "
                    "Leave the shard out, and the loader keeps its own."
                )
            batches = batches.with_shard(*own)
        return Place.at(batches, self.step)

    def facts(self) -> Facts:
        """What shows that hosts are about to read the same steps in the same form."""
        batches = self.batches
        return {
            "the fingerprint": batches.plan.fingerprint,
            "the number of steps": len(batches),
            "the start step": self.step,
            **batches.facts,
            FORM: batches.fingerprint,
        }


class Verdict(NamedTuple):
    """What comparing the hosts' facts has found. Every host must `announce` the same one."""

    error: str = ""
    warning: str = ""

    @staticmethod
    def on(facts: Mapping[int, Facts], noun: str, *, any_form: bool = False) -> "Verdict":
        """The verdict on each host's facts. With `any_form`, features and dtypes may differ."""
        for host, own in facts.items():
            if "failure" in own:
                return Verdict(
                    f"{noun.title()} {host} could not start its loader: {own['failure']}"
                )
        if found := differences(facts, noun, ignored=FORM if any_form else ""):
            return Verdict(
                f"Not every {noun} is about to read the same steps: {found}. Give all the same "
                "files in the same order, the same options and seed, and the same checkpoint."
            )
        if found := differences(facts, noun):
            return Verdict(
                warning=f"The batches hold the same rows, but differ in form: {found}. Unless that "
                f"is meant, give every {noun} the same features and dtypes."
            )
        return Verdict()

    def announce(self) -> None:
        if self.error:
            raise ValueError(self.error)
        if self.warning:
            warnings.warn(self.warning, stacklevel=2)


def differences(facts: Mapping[int, Facts], noun: str, ignored: str = "") -> str:
    """How the first host that differs from the first of all does so, or nothing.

    >>> differences({0: {"the step": 4}, 1: {"the step": 4}, 2: {"the step": 0}}, "rank")
    'the step is 4 on rank 0 and 0 on rank 2'
    """
    (first, expected), *others = facts.items()
    for host, found in others:
        if names := [
            n for n in expected if n != ignored and found.get(n, expected[n]) != expected[n]
        ]:
            return "; ".join(
                f"{name} is {expected[name]} on {noun} {first} and {found.get(name)} on "
                f"{noun} {host}"
                for name in names
            )
    return ""


def require_batches(batches: object) -> None:
    if not isinstance(batches, Batches):
        raise ValueError(
            f"A loader cannot read a {type(batches).__name__}. Pass Batches(source, plan)."
        )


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


def check_transform(transform: object) -> None:
    if transform is not None and not callable(transform):
        raise ValueError(f"{transform=!r} is not callable. Pass a function of one batch.")


def checked_prefetch(num_threads: int, prefetch: int) -> tuple[int, int]:
    """A loader's number of reading threads, and how many steps they read early."""
    return whole_number("num_threads", num_threads, 0), whole_number("prefetch", prefetch, 0)
