"""Texts to the columns of a store: tokens, BOS and EOS, and loss masks."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Column, Ints, Ragged, offsets_of
from agnoload.preparing.texts import Block, Span, spans_of
from agnoload.preparing.tokenisers.tokeniser import Tokeniser

# A change to what a text becomes needs a new number, so that older unfinished work is not used.
RULES = 2


@dataclass(frozen=True)
class Encoder:
    """Turns blocks of text into columns.

    Attributes:
        features: The name of the feature that each of a block's lists becomes.
        has_masks: Whether each feature gets a loss mask, from the spans of its texts.
        bos: The id that each sequence starts with, if any. `eos` is the same for its end.
    """

    tokeniser: Tokeniser
    features: tuple[str, ...]
    has_masks: bool
    bos: int | None
    eos: int | None

    @property
    def aligned(self) -> dict[str, str]:
        """The loss masks, as `{mask: feature}`."""
        return {self._mask_of(feature): feature for feature in self.features if self.has_masks}

    def _mask_of(self, feature: str) -> str:
        return f"{feature}_loss_mask" if self.features[1:] else "loss_mask"

    def fingerprint(self) -> str:
        """The same for two encoders only if they make the same columns of the same text."""
        options = (RULES, self.features, self.has_masks, self.bos, self.eos)
        return hashlib.sha256(self.tokeniser.model + ascii(options).encode()).hexdigest()

    def __call__(self, block: Block) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        for feature, texts in zip(self.features, block, strict=True):
            if not self.has_masks:
                columns[feature] = self._with_ends(self.tokeniser.encode(texts))[0]
                continue
            ids, spans = self.tokeniser.encode_spans(texts)
            tokens, gets_bos = self._with_ends(ids)
            mask = np.zeros(len(tokens.values), np.uint8)
            firsts, lasts = tokens.starts + gets_bos, tokens.starts + tokens.lengths - 1
            for text, found, first, last in zip(texts, spans, firsts, lasts, strict=True):
                for start, stop in found:
                    mask[first + start : first + stop] = 1
                if self.eos is not None and _ends_within(spans_of(text), len(text)):
                    mask[last] = 1
            columns[feature] = tokens
            columns[self._mask_of(feature)] = Ragged(mask, tokens.starts, tokens.lengths)
        return columns

    def _with_ends(self, ids: Ragged) -> tuple[Ragged, NDArray[np.bool_]]:
        """Add BOS and EOS. Also returns which sequences got a BOS."""
        gets_bos = self._lacks(self.bos, ids, ids.starts, min_length=1)
        # GPT-2 has one token for both, and one of it cannot be both the start and the end.
        is_shared = ~gets_bos & (self.bos == self.eos)
        gets_eos = self._lacks(
            self.eos, ids, ids.starts + ids.lengths - 1, min_length=np.where(is_shared, 2, 1)
        )
        ends = [token for token in (self.bos, self.eos) if token is not None]
        if not ends:
            return ids, gets_bos
        lengths = ids.lengths + gets_bos + gets_eos
        offsets = offsets_of(lengths)
        values = np.empty(offsets[-1], np.result_type(ids.values, np.min_scalar_type(max(ends))))
        is_text = np.ones(len(values), bool)
        firsts, lasts = offsets[:-1][gets_bos], offsets[1:][gets_eos] - 1
        for token, places in ((self.bos, firsts), (self.eos, lasts)):
            values[places], is_text[places] = token or 0, False
        values[is_text] = ids.values
        return Ragged(values, offsets[:-1], lengths), gets_bos

    def _lacks(
        self, token: int | None, ids: Ragged, places: Ints, min_length: int | Ints
    ) -> NDArray[np.bool_]:
        """Which sequences need `token`. A text may spell out a special token there already."""
        lacks = np.full(len(places), token is not None)
        if token in self.tokeniser.added_tokens.values():
            is_long = ids.lengths >= min_length
            lacks[is_long] = ids.values[places[is_long]] != token
        return lacks


def _ends_within(spans: tuple[Span, ...], length: int) -> bool:
    return bool(spans) and spans[-1][1] == length
