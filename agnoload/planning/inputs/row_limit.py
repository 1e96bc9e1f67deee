"""`max_rows`: a limit on rows beside the token budget."""

from collections.abc import Callable, Mapping

import numpy as np

from agnoload.core.checks import whole_number
from agnoload.core.ragged import Ints
from agnoload.planning.inputs.budget import NO_LIMIT

MaxRows = int | Callable[[Mapping[str, int]], int] | None
"""A number, or a function from `{feature: padded length}` to the most rows of a global step."""


class RowLimit:
    """Gives `max_rows` for many shapes, and asks the user's function once for each."""

    def __init__(self, max_rows: MaxRows, features: tuple[str, ...]) -> None:
        self._function = max_rows if callable(max_rows) else None
        self._features = features
        self._known: dict[tuple[int, ...], int] = {}
        self.number = None
        if max_rows is not None and not callable(max_rows):
            self.number = whole_number("max_rows", max_rows)

    def __call__(self, widths: Ints) -> Ints:
        if self._function is None:
            return np.full(len(widths), self.number or NO_LIMIT)
        keys = list(map(tuple, widths.tolist()))
        for key in keys:
            if key not in self._known:
                shape = dict(zip(self._features, key, strict=True))
                self._known[key] = whole_number(f"max_rows({shape})", self._function(shape), 0)
        return np.array([self._known[key] for key in keys], np.int64)
