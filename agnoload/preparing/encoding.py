"""Texts to the columns of a store: tokens, BOS and EOS, and loss masks."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from agnoload.preparing.corpus import Corpus, PathLike
from agnoload.preparing.inputs.lines import Block
from agnoload.preparing.tokenisers import Tokeniser, load_tokeniser
from agnoload.ragged import Column, Ints, Ragged, offsets_of


@dataclass(frozen=True)
class Encoder:
    """Turns blocks of text into `features`, or, if it `joins`, prompts and answers into one."""

    tokeniser: Tokeniser
    features: tuple[str, ...]
    joins: bool
    separator: str
    bos: int | None
    eos: int | None

    @classmethod
    def load(
        cls,
        corpus: Corpus,
        features: tuple[str, ...],
        tokenizer: PathLike,
        bos: bool | str,
        eos: bool | str,
    ) -> Self:
        tokeniser = load_tokeniser(tokenizer)
        ends = tokeniser.special_id("bos", bos), tokeniser.special_id("eos", eos)
        return cls(tokeniser, features, corpus.prompt is not None, corpus.separator, *ends)

    @property
    def aligned(self) -> dict[str, str]:
        return {"loss_mask": "tokens"} if self.joins else {}

    def fingerprint(self) -> str:
        """The same for two encoders only if they make the same columns of the same text."""
        options = (self.features, self.joins, self.separator, self.bos, self.eos)
        return hashlib.sha256(self.tokeniser.model + ascii(options).encode()).hexdigest()

    def __call__(self, block: Block) -> dict[str, Column]:
        if not self.joins:
            return {
                feature: self._with_ends(self.tokeniser.encode(texts))
                for feature, texts in zip(self.features, block, strict=True)
            }
        # Tokenised apart, so that the prompt has the tokens that it will have at inference.
        prompts = self.tokeniser.encode([text + self.separator for text in block[0]])
        answers = self.tokeniser.encode(block[1])
        values = np.empty(len(prompts.values) + len(answers.values), prompts.values.dtype)
        in_answer = _alternate(prompts.lengths, answers.lengths)
        values[~in_answer], values[in_answer] = prompts.values, answers.values
        lengths = prompts.lengths + answers.lengths
        tokens = self._with_ends(Ragged(values, offsets_of(lengths)[:-1], lengths))
        counted = answers.lengths + (self.eos is not None)
        mask = _alternate(tokens.lengths - counted, counted).view(np.uint8)
        return {"tokens": tokens, "loss_mask": Ragged(mask, tokens.starts, tokens.lengths)}

    def _with_ends(self, text: Ragged) -> Ragged:
        ends = [token for token in (self.bos, self.eos) if token is not None]
        if not ends:
            return text
        lengths = text.lengths + len(ends)
        offsets = offsets_of(lengths)
        values = np.empty(offsets[-1], np.result_type(text.values, np.min_scalar_type(max(ends))))
        is_text = np.ones(len(values), bool)
        for token, places in ((self.bos, offsets[:-1]), (self.eos, offsets[1:] - 1)):
            if token is not None:
                values[places], is_text[places] = token, False
        values[is_text] = text.values
        return Ragged(values, offsets[:-1], lengths)


def _alternate(off: Ints, on: Ints) -> NDArray[np.bool_]:
    """For each example, `off` times False and then `on` times True.

    >>> _alternate(np.array([1, 0]), np.array([2, 1])).tolist()
    [False, True, True, True]
    """
    return np.tile([False, True], len(off)).repeat(np.stack([off, on], axis=1).ravel())
