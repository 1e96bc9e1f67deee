"""Loading the second release's states from `torch.distributed.checkpoint`."""

import copy
import re

from agnoload.adapters.call_stack import callers
from agnoload.planning.state import State, change_entries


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
