"""What is settled before any text is tokenised, on one machine or on Beam.

A `Job` holds the files, the recipe that makes texts of their records, and the `Encoder` that makes
a store's columns of those: tokens, BOS and EOS, and loss masks.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Column, Ragged, offsets_of
from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.preparing.chat.recipe import Chats
from agnoload.preparing.corpus import Corpus, PathLike, as_list
from agnoload.preparing.inputs.files import Part, check_options_apply, find_parts
from agnoload.preparing.inputs.reading import first_records
from agnoload.preparing.recipes import Answers, Recipe, choose_recipe, warn_if_prompts_touch
from agnoload.preparing.texts import Block, MaskedText, spans_of
from agnoload.preparing.tokenisers import Tokeniser, load_tokeniser

log = logging.getLogger(__name__)

# What is counted among the texts, and the warning that each count gets.
WARNINGS = {
    "blank": "Blank texts are kept as examples, and there are %s. A plan's min_length drops them.",
    "untrained": (
        "Examples with no answer or assistant turn to train on are kept, with a loss mask of 0 on "
        "their text, and there are %s."
    ),
    "history": (
        "The earlier turns in the field 'history' are left out, since no flag reads pairs of "
        "texts. The examples that lack them number %s. To keep them, save each record as one list "
        "of turns with a 'role' and a 'content', and name that with --chat."
    ),
}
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
                if self.eos is not None and spans_of(text) and spans_of(text)[-1][1] == len(text):
                    mask[last] = 1
            columns[feature] = tokens
            columns[self._mask_of(feature)] = Ragged(mask, tokens.starts, tokens.lengths)
        return columns

    def _with_ends(self, ids: Ragged) -> tuple[Ragged, NDArray[np.bool_]]:
        """Add BOS and EOS. Also returns which sequences got a BOS."""
        gets_bos, gets_eos = (np.full(len(ids.starts), n is not None) for n in (self.bos, self.eos))
        if self.bos is None and self.eos is None:
            return ids, gets_bos
        # A text may spell out a special token at its start or its end already.
        stops, specials = ids.starts + ids.lengths, self.tokeniser.added_tokens.values()
        if self.bos in specials:
            rows = ids.lengths > 0
            gets_bos[rows] = ids.values[ids.starts[rows]] != self.bos
        if self.eos in specials:
            # GPT-2 has one token for both, and one of it cannot be both the start and the end.
            rows = ids.lengths > (self.bos == self.eos)
            gets_eos[rows] = ids.values[stops[rows] - 1] != self.eos
        ends, gets = [self.bos or 0, self.eos or 0], np.column_stack([gets_bos, gets_eos])
        places = np.column_stack([ids.starts, stops])[gets]
        values = ids.values.astype(np.result_type(ids.values, np.min_scalar_type(max(ends))))
        values = np.insert(values, places, np.broadcast_to(ends, gets.shape)[gets])
        lengths = ids.lengths + gets_bos + gets_eos
        return Ragged(values, offsets_of(lengths)[:-1], lengths), gets_bos


@dataclass(frozen=True)
class Job:
    """The files to read, how their records become texts, and how those become columns."""

    parts: list[Part]
    recipe: Recipe
    encoder: Encoder

    @classmethod
    def of(
        cls,
        corpus: Corpus | PathLike | Sequence[PathLike],
        tokenizer: PathLike,
        *,
        bos: bool | str,
        eos: bool | str,
        access: Access | None = None,
        locate_input: Callable[[str], Any] | None = None,
    ) -> Self:
        """Check and settle a job. `locate_input` is for input files that Beam is to read."""
        corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
        parts = find_parts(corpus, locate_input or partial(locate, access=access))
        check_options_apply(corpus, parts)
        tokeniser = load_tokeniser(tokenizer, access)
        if len({*as_list(corpus.prompt)} - {"system"}) > 1 and not corpus.separator:
            warn_if_prompts_touch(parts, as_list(corpus.prompt))
        is_chat = corpus.chat is not None
        recipe = (
            Chats.of(corpus, parts, tokeniser, access) if is_chat else choose_recipe(corpus, parts)
        )
        ends = tokeniser.special_id("bos", bos), tokeniser.special_id("eos", eos)
        encoder = Encoder(tokeniser, tuple(recipe.features), isinstance(recipe, Answers), *ends)
        if is_chat and encoder.eos is not None:
            _warn_of_second_eos(parts, recipe, encoder)
        return cls(parts, recipe, encoder)

    @property
    def size(self) -> int:
        """The bytes of the input files."""
        return sum(file.size for part in self.parts for file in part)

    def blocks(self, progress: Callable[[int], object]) -> Iterator[Block]:
        """All the text in order. `progress` is told how many bytes of the files have been read."""
        done = 0
        for part in self.parts:
            size = sum(file.size for file in part)
            for block in self.recipe.blocks(part):
                progress(done + min(sum(file.bytes_read for file in part), size))
                yield block
            progress(done := done + size)


def _warn_of_second_eos(parts: list[Part], recipe: Recipe, encoder: Encoder) -> None:
    """An EOS at the very end of a text is not repeated, but many templates end in a newline."""
    text = recipe.texts(first_records(parts, recipe.fields, *recipe.optional_fields))[0][0]
    ids = encoder.tokeniser.encode([text.rstrip()]).values
    if text[-1:].isspace() and ids[-1:].tolist() == [encoder.eos]:
        log.warning("The chat template writes EOS itself, so --eos adds a second. Leave it out.")


def count_oddities(block: Block) -> Counter[str]:
    """Count what `WARNINGS` tells of."""
    if block[0] and isinstance(block[0][0], MaskedText):
        examples = zip(*block, strict=True)
        return Counter(
            untrained=sum(not all(map(_has_target, texts)) for texts in examples),
            history=sum(cast(MaskedText, text).lacks_history for text in block[0]),
        )
    return Counter(blank=sum(texts.count("") + sum(map(str.isspace, texts)) for texts in block))


def _has_target(text: str) -> bool:
    return any(text[start:stop].strip() for start, stop in spans_of(text))


def check_something_is_trained(counts: Counter[str], num_examples: int) -> None:
    if counts["untrained"] == num_examples:
        raise ValueError(
            f"None of the {num_examples:,} examples has an answer or an assistant turn, so there "
            "would be nothing to train on. Check the fields that --answer or --chat name. For a "
            "file of preferences, pass --chat chosen --chat rejected."
        )


def warn_of(counts: Counter[str]) -> None:
    for name, warning in WARNINGS.items():
        if counts[name]:
            log.warning(warning, f"{counts[name]:,}")
