"""A SentencePiece model as a `Tokeniser`."""

import logging
from array import array
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.ragged import Ragged
from agnoload.preparing.tokenisers.tokeniser import Tokeniser, ragged_of
from agnoload.sources.workers import num_cores

log = logging.getLogger(__name__)


class SentencePiece(Tokeniser):
    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        with needs_extra("text"):
            import sentencepiece
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        if not model or not self._processor.get_piece_size():
            raise ValueError("it has no vocabulary")
        ends = (self._processor.bos_id(), self._processor.eos_id())
        self._spelled_ends = tuple(self._processor.id_to_piece(n) for n in ends if n >= 0)

    def encode(self, texts: list[str]) -> Ragged:
        if self._spelled_ends and any(map("\n".join(texts).__contains__, self._spelled_ends)):
            self._warn_of_spelled_ends(texts)
        sequences = self._processor.encode(texts, num_threads=num_cores())
        ids = array("I")
        for sequence in sequences:
            ids.fromlist(sequence)
        return ragged_of(np.frombuffer(ids, np.uintc), sequences)

    def _warn_of_spelled_ends(self, texts: list[str]) -> None:
        ends = self._spelled_ends
        if text := next((t for t in texts if t.startswith(ends) or t.endswith(ends)), None):
            self._spelled_ends = ()
            log.warning(
                "Texts such as %r start or end with %s. SentencePiece takes those for ordinary "
                "characters: remove them, and pass --bos or --eos.",
                text[:60],
                " or ".join(ends),
            )

    def decode(self, ids: Sequence[int]) -> str:
        text = ""
        size = self._processor.get_piece_size()
        for is_text, run in groupby(ids, lambda n: 0 <= n < size and self._is_text(n)):
            if is_text:
                text += self._processor.decode(list(run))
            else:  # The library leaves out control tokens, and raises for ids that it lacks.
                text += "".join(
                    self._processor.id_to_piece(n) if 0 <= n < size else f"<{n}>" for n in run
                )
        return text

    def _is_text(self, number: int) -> bool:
        return not (self._processor.is_control(number) or self._processor.is_unknown(number))

    def id_of(self, token: str) -> int | None:
        number: int = self._processor.piece_to_id(token)
        return number if self._processor.id_to_piece(number) == token else None

    def own_id(self, role: str) -> int | None:
        number: int = getattr(self._processor, f"{role}_id")()
        return number if number >= 0 else None
