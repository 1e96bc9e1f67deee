"""Many texts in one input of `tokenizers` 1.0, which gives the same ids at a third of the cost.

That library makes an object for each input, and making and reading it takes longer than encoding
a sentence. But it cuts an input at its added tokens before anything else, and encodes each piece
by itself. So texts can be joined by a new added token, the mark, and their ids cut apart there.
"""

import copy
from typing import Any, Self

import numpy as np

from agnoload.core.ragged import Ragged, offsets_of
from agnoload.sources.workers import num_cores

# The mark has no letters or spaces, since those can change how an added token next to it matches.
# Its characters all differ, so a match cannot start in the text before it.
MARK = "\x01\x02\x03"
INPUTS_PER_CORE = 64  # A few kilobytes each. Longer ones cost more a token.
PROBES = ("", "A word", "two  words ", " ", "", "\u0301\u00df 12", "\n", " 3.\t", "\u4e2d")


class JoinedTexts:
    """A compiled tokeniser that has the mark."""

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import AddedToken

        marked = copy.copy(tokenizer)
        marked.add_tokens([AddedToken(MARK, normalized=False)])
        self._compiled = marked.compile()
        self._mark: int = self._compiled.token_to_id(MARK)

    @classmethod
    def of(cls, tokenizer: Any) -> Self | None:
        """Return None if joining would change the ids that this `Tokenizer` gives a text."""
        if getattr(tokenizer.piece_normalizer, "prepend", None) == "first":
            return None
        joined = cls(tokenizer)
        return joined if joined._is_exact() else None

    def _is_exact(self) -> bool:
        others = [t.content for n, t in self._compiled.added_tokens.items() if n != self._mark]
        if not set(MARK).isdisjoint("".join(others)):
            return False
        # Try some texts both ways, in case a later version of the library behaves differently.
        texts = [*PROBES, *(text for token in others[:8] for text in (token, " a ", f"b{token} "))]
        inputs = [MARK.join([*texts, ""]), *texts]
        try:
            together, *apart = self._compiled.encode_batch(inputs, add_special_tokens=False)
        except Exception:  # It has no token for unknown text, which the corpus may never need.
            return False
        return bool(together.ids == [n for one in apart for n in (*one.ids, self._mark)])

    def token_to_id(self, token: str) -> int | None:
        return None if token == MARK else self._compiled.token_to_id(token)

    def encode(self, texts: list[str]) -> Ragged | None:
        """The ids of each text. None if there is no text, or one holds the mark itself."""
        if not texts:
            return None
        step = len(texts) // (INPUTS_PER_CORE * num_cores()) + 1
        inputs = [MARK.join([*texts[at : at + step], ""]) for at in range(0, len(texts), step)]
        encodings = self._compiled.encode_batch(inputs, add_special_tokens=False)
        parts = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        ids = np.concatenate(parts, dtype=np.uint32, casting="unsafe")
        is_mark = ids == self._mark
        ends = np.flatnonzero(is_mark)
        if len(ends) != len(texts):
            return None
        lengths = np.diff(ends, prepend=-1) - 1
        return Ragged(ids[~is_mark], offsets_of(lengths)[:-1], lengths)
