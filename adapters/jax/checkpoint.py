"""The JAX loader as an item of an Orbax `CheckpointManager`, under the names that Grain uses.

Orbax's primary host writes the state, which is the same on all. So it restores on any number.
"""

import dataclasses
import json
from pathlib import Path

from agnoload.adapters.jax.loading import STATE_FILE, Loader
from agnoload.core.extras import needs_extra
from agnoload.planning.state import State

with needs_extra("orbax"):
    import orbax.checkpoint as ocp

__all__ = ["CheckpointRestore", "CheckpointSave"]

_MOST_UNWRITTEN = 256


class LoaderHandler(ocp.CheckpointHandler):  # type: ignore[misc]
    """Orbax records this class's name in checkpoints, so the name must stay."""

    def __init__(self) -> None:
        self._unwritten: dict[str, str] = {}

    def save(self, directory: Path, args: "CheckpointSave") -> None:
        self._unwritten[str(directory)] = json.dumps(args.item.get_state())
        while len(self._unwritten) > _MOST_UNWRITTEN:  # Other hosts never write theirs.
            del self._unwritten[next(iter(self._unwritten))]

    def finalize(self, directory: Path) -> None:
        """A handler is not told of `primary_host`, but only the hosts that it names call this."""
        if (text := self._unwritten.pop(str(directory), None)) is not None:
            (directory / STATE_FILE).write_text(text)

    def restore(self, directory: Path, args: "CheckpointRestore | None" = None) -> Loader | State:
        """The loader of `args`, moved to the saved step. Without a loader, the state itself."""
        state: State = json.loads((directory / STATE_FILE).read_text())
        if args is None or args.item is None:
            return state
        args.item.set_state(state)
        return args.item


@ocp.args.register_with_handler(LoaderHandler, for_save=True)
@dataclasses.dataclass
class CheckpointSave(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Saves a loader's state, on the hosts that Orbax's `primary_host` names.

    Args:
        item: the loader. Its state follows the batch that it last gave.
    """

    item: Loader

    def __post_init__(self) -> None:
        _require_loader(self.item)


@ocp.args.register_with_handler(LoaderHandler, for_restore=True)
@dataclasses.dataclass
class CheckpointRestore(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Moves a loader to the saved step, and refuses a state of another plan or other data.

    It also reads what `JsonSave(plan.state(step))` wrote.

    Args:
        item: the loader. Without one, Orbax returns the state, for `resume`. Build the loader from
            the resumed plan in that way if the run has added a source, or was rebudgeted for a mesh
            that does not divide the rows of its first steps.
    """

    item: Loader | None = None

    def __post_init__(self) -> None:
        if self.item is not None:
            _require_loader(self.item)


def _require_loader(item: object) -> None:
    if not isinstance(item, Loader):
        raise ValueError(
            f"A {type(item).__name__} is not what agnoload.adapters.jax.loader returns. Pass that "
            "loader, or for an iterator of Grain's, use grain.checkpoint."
        )
