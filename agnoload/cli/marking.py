"""Tokens as text for a terminal or a log, with marks that need no colour to be read."""

import os
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from agnoload.preparing.tokenisers import Tokeniser

GREEN, PLAIN = "\x1b[32m", "\x1b[0m"
CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Marker:
    r"""Writes sequences and rows, each on one line.

    Attributes:
        marks: Five characters: around loss tokens, between examples, and around padding. Where the
            data hold one of them, it is escaped, as are control characters.
        has_colour: Whether loss tokens are green as well.

    >>> from agnoload.preparing.tokenisers import Bytes
    >>> marker = Marker(Bytes(b""), tuple("[]|{}"))
    >>> print(marker.sequence(np.array([*b"[1]\n2"]), np.array([0, 0, 0, 0, 1])))
    \[1\]\n[2]
    """

    tokeniser: Tokeniser
    marks: tuple[str, ...]
    has_colour: bool = False

    @classmethod
    def for_stream(cls, tokeniser: Tokeniser, stream: IO[str]) -> Self:
        is_unicode = (getattr(stream, "encoding", None) or "utf").lower().startswith("utf")
        has_colour = stream.isatty() and not os.environ.get("NO_COLOR")
        return cls(tokeniser, tuple("⟦⟧┃⟨⟩" if is_unicode else "[]|{}"), has_colour)

    def legend(self, *, has_masks: bool, has_rows: bool = False) -> str:
        start, stop, edge, left, right = self.marks
        loss = f"Tokens {start}within these marks{stop} carry loss."
        rows = f" {edge} stands between examples, and {left}...{right} counts padding."
        return (loss if has_masks else "The data have no loss mask.") + rows * has_rows

    def row(self, ids: NDArray[Any], loss: NDArray[Any] | None, segments: NDArray[Any]) -> str:
        """A row of a batch. `segments` numbers its examples, and is 0 for padding."""
        *_, edge, left, right = self.marks
        parts = [
            self.sequence(ids[start:stop], None if loss is None else loss[start:stop])
            if segments[start]
            else f"{left}{stop - start:,} padding{right}"
            for start, stop in _runs(segments)
        ]
        return edge.join(parts)

    def sequence(self, ids: NDArray[Any], loss: NDArray[Any] | None) -> str:
        tokens, text = ids.tolist(), ""
        opening, closing = self.marks[:2]
        if self.has_colour:
            opening, closing = GREEN + opening, closing + PLAIN
        for start, stop in _runs(np.zeros(len(ids)) if loss is None else loss):
            part = self._escape(self._decode(tokens, start, stop))
            text += opening + part + closing if loss is not None and loss[start] else part
        return text

    def _decode(self, tokens: list[int], start: int, stop: int) -> str:
        """Decode after a few earlier tokens, as many tokenisers drop a space at the very start."""
        decode, first = self.tokeniser.decode, max(start - CONTEXT_TOKENS, 0)
        before, text = decode(tokens[first:start]), decode(tokens[first:stop])
        return text[len(before) :] if text.startswith(before) else decode(tokens[start:stop])

    def _escape(self, text: str) -> str:
        own = (*self.marks, "\\")
        return "".join(
            f"\\{c}" if c in own else c if c.isprintable() else ascii(c)[1:-1] for c in text
        )


def _runs(values: NDArray[Any]) -> list[tuple[int, int]]:
    """Where each run of equal values starts and stops."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return list(pairwise([0, *changes.tolist(), len(values)])) if len(values) else []
