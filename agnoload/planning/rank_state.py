"""A sampler's state, and how an epoch goes on under another number of ranks.

A *stint* is a part of an epoch that ran on one number of ranks. A state lists the epoch's stints,
each as its `world_size`, its `max_tokens` and the `steps` that it took. Every stint after the first
reads a new plan of the examples that the one before it left.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

from agnoload.core.checks import whole_number
from agnoload.core.ragged import Ints
from agnoload.planning.rank_epochs import NUM_EPOCHS, RankEpochs, Request


@dataclass(frozen=True, eq=False)
class EpochStart:
    """Where a pass of a sampler starts, and what it reads from there.

    Attributes:
        epoch: the epoch's number.
        step: the first step to read, counted within the present stint.
        epochs: the batches of the present stint, or None if no example is left for it.
        whole: the batches of whole epochs, which later passes read.
        earlier: the stints of this epoch before the present one.
        origin: the state of the first stint's plan, which tells whether data and options match.

    >>> whole = RankEpochs(Request([5] * 8, 1, 10, None, {}))
    >>> state = EpochStart.of(whole, epoch=0).state(step=2)  # half of the examples are read
    >>> EpochStart.resume(RankEpochs(Request([5] * 8, 2, 10, None, {})), state).remaining
    1
    """

    epoch: int
    step: int
    epochs: RankEpochs | None
    whole: RankEpochs
    earlier: list[dict[str, Any]]
    origin: dict[str, Any]

    @classmethod
    def of(cls, whole: RankEpochs, epoch: int) -> Self:
        """The beginning of an epoch."""
        return cls(epoch, 0, whole, whole, earlier=[], origin=whole.plan.state(0))

    @property
    def remaining(self) -> int:
        """The steps from here to the end of the epoch."""
        return self.epochs.num_steps - self.step if self.epochs else 0

    def state(self, step: int) -> dict[str, Any]:
        """Plain JSON from which to go on at this step of the present stint."""
        stints = [*self.earlier, _stint(self.whole.request, step)]
        return copy.deepcopy({"epoch": self.epoch, "stints": stints, "plan": self.origin})

    @classmethod
    def resume(cls, whole: RankEpochs, state: Any) -> Self:
        """The place of a state. Raises ValueError if it is of other data or options."""
        keys = {"epoch", "stints", "plan"}
        if not isinstance(state, Mapping) or not set(state) >= keys or not state["stints"]:
            raise ValueError("This is not a sampler's state. Pass what its state_dict returned.")
        request, epoch = whole.request, whole_number("epoch", state["epoch"], 0, NUM_EPOCHS - 1)
        stints, origin = copy.deepcopy((list(state["stints"]), state["plan"]))
        if stints[-1]["world_size"] != request.world_size:
            stints.append(_stint(request, 0))
        elif stints[-1]["max_tokens"] != request.max_tokens:
            raise ValueError(
                f"The state belongs to another sampler: max_tokens was {stints[-1]['max_tokens']}, "
                f"and is now {request.max_tokens}. Build the sampler as the run first did."
            )
        first = whole if len(stints) == 1 else _stint_epochs(stints[0], whole, None)
        ordering = first.plan.resume(origin)[0].outline.ordering
        if ordering != first.plan.outline.ordering:
            options = {**request.options, "ordering": ordering}
            return cls.resume(RankEpochs(replace(request, options=options)), state)
        epochs = _last_stint(first, stints, epoch)
        step = whole_number("steps", stints[-1]["steps"], 0, epochs.num_steps if epochs else 0)
        return cls(epoch, step, epochs, whole, earlier=stints[:-1], origin=dict(origin))


def _stint(request: Request, steps: int) -> dict[str, Any]:
    return {"world_size": request.world_size, "max_tokens": request.max_tokens, "steps": steps}


def _stint_epochs(stint: Mapping[str, Any], like: RankEpochs, ids: Ints | None) -> RankEpochs:
    request = replace(like.request, world_size=stint["world_size"], max_tokens=stint["max_tokens"])
    return RankEpochs(request, ids)


def _last_stint(epochs: RankEpochs, stints: list[dict[str, Any]], epoch: int) -> RankEpochs | None:
    """The batches of the last stint, from those of the first, if any example is left for it."""
    for done, stint in pairwise(stints):
        if done["steps"] >= epochs.num_steps:
            return None
        try:
            epochs = _stint_epochs(stint, epochs, epochs.examples_from(epoch, done["steps"]))
        except ValueError as error:
            if epochs.request.options.get("remainder") == "drop":
                return None  # too few are left to fill a step
            error.add_note(f"Or finish epoch {epoch} on {done['world_size']} ranks first.")
            raise
    return epochs
