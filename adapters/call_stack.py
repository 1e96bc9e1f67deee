"""What frameworks tell a loader only through the call stack."""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType


def callers(*modules: str) -> Iterator[FrameType]:
    """The calls further up the stack, the latest first: all, or those in modules that start so."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith(modules or ""):
            yield frame
