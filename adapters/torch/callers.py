"""What PyTorch tells a loader or a sampler only through the call stack."""

import copy
import inspect
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from agnoload.core.extras import needs_extra
from agnoload.planning.state import State, change_entries

with needs_extra("torch"):
    from torch.utils.data import DataLoader


def callers(*modules: str) -> Iterator[FrameType]:
    """The calls further up the stack into modules whose names start so, the latest first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith(modules):
            yield frame


def calling_loaders(sampler: object) -> list[DataLoader[Any]]:
    """The `DataLoader` that is starting a pass over a batch sampler, and any that wrap it."""
    found = (f.f_locals.get("self") for f in callers("") if f.f_code.co_name == "__iter__")
    return [c for c in found if isinstance(c, DataLoader) and c.batch_sampler is sampler]


def as_in_checkpoint(state: State) -> State:
    """The state, with the keys of the second release if a checkpoint of that one is being loaded.

    `torch.distributed.checkpoint.load` reads the keys of the state that it is given here, and no
    others. That release had keys for the data, for each change and for each launch of a sampler.
    """
    frames = callers("torch.distributed.checkpoint.state_dict_loader")
    reader = next(filter(None, (frame.f_locals.get("storage_reader") for frame in frames)), None)
    if reader is None:
        return state
    try:
        keys = set(reader.read_metadata().state_dict_metadata)
    except OSError:  # Each rank has its own metadata, or else loading is about to say so.
        return state
    if "stints" in state:
        found = (re.search(r"stints\.(\d+)\.steps$", key) for key in keys)
        count = max((int(each[1]) + 1 for each in found if each), default=1)
        return {**state, "stints": [copy.deepcopy(state["stints"][0]) for _ in range(count)]}
    stems = {key.removesuffix("tables") for key in keys if key.endswith(".tables")}
    stems = {stem for stem in stems if f"{stem}fingerprint" in keys and f"{stem}step" in keys}
    if stems and all(f"{stem}data" in keys for stem in stems):
        state = {**state, "data": []}
    if any(f"{stem}changes" not in keys for stem in stems):
        state = {**state, "changes": change_entries(state)}
    return state
