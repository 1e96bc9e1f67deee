"""Text on its way from the files to the tokeniser: blocks of it, and which parts carry loss."""

from collections.abc import Sequence
from typing import Self, cast

Block = list[list[str]]
"""The texts of some examples, as one list for each feature."""

CharRange = tuple[int, int]
"""Where a part of a text or of a sequence starts, and where it stops."""


class MaskedText(str):
    """A text that is trained on only within `spans`, which count characters and are in order.

    `weights` has the weight of each span in the loss, and `label` is that of its record, if any.

    >>> text = MaskedText.of("1+1=2", [(4, 5)])
    >>> text, text.spans
    ('1+1=2', ((4, 5),))
    """

    spans: tuple[CharRange, ...]
    weights: tuple[float, ...]
    label: float | None = None

    @classmethod
    def of(cls, text: str, spans: Sequence[CharRange], weights: Sequence[float] = ()) -> Self:
        self = cls(text)
        self.spans = tuple(spans)
        self.weights = tuple(weights) or (1.0,) * len(spans)
        return self


def spans_of(text: str) -> tuple[CharRange, ...]:
    """The parts that are trained on, of a text in a block that is known to have masks."""
    return cast(MaskedText, text).spans


def size_of(block: Block) -> int:
    """Roughly the bytes in a block. An empty text counts as one."""
    return sum(sum(map(len, texts)) + len(texts) for texts in block)
