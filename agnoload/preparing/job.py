"""What is settled before any text is tokenised, on one machine or on Beam.

A `Job` holds the files, the recipe that makes texts of their records, and the `Encoder` that makes
a store's columns of those: tokens, BOS and EOS, and loss masks.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from agnoload.core.fields import Separator
from agnoload.core.ragged import Column, Ragged, offsets_of
from agnoload.files.access import Access
from agnoload.files.locations import Location, locate
from agnoload.formats.store.manifest import TokeniserName
from agnoload.preparing.chat.recipe import Chats
from agnoload.preparing.corpus import Corpus, PathLike
from agnoload.preparing.inputs.files import Part, check_options_apply, find_parts
from agnoload.preparing.recipes import LABEL, Answers, Recipe, choose_recipe
from agnoload.preparing.texts import Block, MaskedText, spans_of
from agnoload.preparing.tokenisers import Tokeniser, lasting_name, load_tokeniser
from agnoload.sources.cache import digest

log = logging.getLogger(__name__)

# What is counted among the texts, and the warning that each count gets.
WARNINGS = {
    "blank": (
        "Blank texts are kept as examples, and there are %s. If they are unwanted, remove them "
        "from the input."
    ),
    "untrained": (
        "Examples with no answer or assistant turn to train on are kept, with a loss mask of 0 on "
        "their text, and there are %s."
    ),
}
# A change to what a text becomes needs a new number, so that older unfinished work is not used.
RULES = 3
# The other options of a `Corpus` are in the recipe, or change no example.
_READING = ("parallel", "format", "header", "delimiter", "quoting", "encoding", "split")
_HAS_AT = {"bos": str.startswith, "eos": str.endswith}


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
            masked = cast(list[MaskedText], texts)
            is_binary = all(weight == 1 for text in masked for weight in text.weights)
            mask = np.zeros(len(tokens.values), np.uint8 if is_binary else np.float32)
            firsts, lasts = tokens.starts + gets_bos, tokens.starts + tokens.lengths - 1
            for text, found, first, last in zip(masked, spans, firsts, lasts, strict=True):
                weights = (w for (a, b), w in zip(text.spans, text.weights, strict=True) if a < b)
                for (start, stop), weight in zip(found, weights, strict=True):
                    mask[first + start : first + stop] = weight
                if self.eos is not None and text.spans and text.spans[-1][1] == len(text):
                    mask[last] = text.weights[-1]
            columns[feature] = tokens
            columns[self._mask_of(feature)] = Ragged(mask, tokens.starts, tokens.lengths)
        if self.has_masks and cast(MaskedText, block[0][0]).label is not None:
            columns[LABEL] = np.array([cast(MaskedText, text).label for text in block[0]])
        return columns

    def count(self, columns: Mapping[str, Column]) -> Counter[str]:
        """The tokens in these columns, and how often BOS and EOS stand within a sequence."""
        counts = Counter[str]()
        for ids in (cast(Ragged, columns[feature]) for feature in self.features):
            counts["tokens"] += len(ids.values)
            for end, number in (("bos", self.bos), ("eos", self.eos)):
                if number is not None:
                    counts[end] += int(np.count_nonzero(ids.values == number)) - len(ids.lengths)
        return counts

    def separator(self, counts: Counter[str]) -> Separator | None:
        """The id that tells a store's examples apart, by the `count` of all of them."""
        ends = [(end, n) for end, n in (("eos", self.eos), ("bos", self.bos)) if n is not None]
        exact = [(end, n) for end, n in ends if not counts[end]]
        # A text that spells out a special token means a new document by it. A chat means a turn.
        is_plain = not self.has_masks and self.bos != self.eos
        spelled = [
            (e, n) for e, n in ends if is_plain and n in self.tokeniser.added_tokens.values()
        ]
        found = [Separator(number, end == "bos") for end, number in exact + spelled]
        return found[0] if found and not self.features[1:] else None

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
    tokeniser_name: TokeniserName

    @classmethod
    def of(
        cls,
        corpus: Corpus | PathLike | Sequence[PathLike],
        tokenizer: PathLike,
        output: Location,
        *,
        bos: bool | str | None,
        eos: bool | str | None,
        access: Access | None = None,
        locate_input: Callable[[str], Any] | None = None,
    ) -> Self:
        """Check and settle a job. `locate_input` is for input files that Beam is to read."""
        corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
        parts = find_parts(corpus, locate_input or partial(locate, access=access), output)
        check_options_apply(corpus, parts)
        tokeniser = load_tokeniser(tokenizer, access)
        is_chat = corpus.chat is not None
        recipe = (
            Chats.of(corpus, parts, tokeniser, access) if is_chat else choose_recipe(corpus, parts)
        )
        recipe = recipe.checked(corpus, parts)
        ends = _choose_ends(tokeniser, recipe, parts, {"bos": bos, "eos": eos})
        encoder = Encoder(tokeniser, tuple(recipe.features), isinstance(recipe, Answers), *ends)
        name = TokeniserName(lasting_name(tokenizer), tokeniser.checksum)
        return cls(parts, recipe, encoder, name)

    @cached_property
    def options(self) -> str:
        """A digest of all that decides what a file becomes, apart from the file."""
        corpus, recipe = self.parts[0][0].corpus, self.recipe
        given = [getattr(corpus, name) for name in _READING]
        settled: list[object] = [type(recipe).__name__, list(recipe.features.items())]
        if isinstance(recipe, Answers):
            settled += [recipe.prompts, recipe.separator, sorted(recipe.ignored), recipe.has_labels]
        if isinstance(recipe, Chats):
            settled += [recipe.last_turn, ascii(recipe.finder.template)]
        return digest(self.encoder.fingerprint(), given, settled)


def _choose_ends(
    tokeniser: Tokeniser, recipe: Recipe, parts: list[Part], choices: dict[str, bool | str | None]
) -> tuple[int | None, int | None]:
    """The ids to put around each text. Where no default is safe, the choice must have been made."""
    ids = {end: tokeniser.special_id(end, choice) for end, choice in choices.items()}
    causes = {end: f"The tokeniser {tokeniser.ADDS} {end.upper()}" for end in tokeniser.adds}
    if isinstance(recipe, Answers) and recipe.is_open:
        causes["eos"] = "An answer would have no end token, so a model would not learn to stop"
    causes = {end: causes[end] for end in choices if end in causes and choices[end] is None}
    spellings = {number: token for token, number in tokeniser.added_tokens.items()}
    eos = spellings.get(-1 if ids["eos"] is None else ids["eos"])
    texts = recipe.first_texts(parts) if causes or eos or tokeniser.misread_ends else []
    spelled = [text for text in texts if tokeniser.misreads(text)]
    if 2 * len(spelled) > len(texts):
        raise ValueError(
            f"Texts such as {spelled[0][:60]!r} start or end with "
            f"{' or '.join(tokeniser.misread_ends)}, which SentencePiece takes for ordinary "
            "characters. Remove them and pass --bos or --eos, or use the model's tokenizer.json."
        )
    # An EOS at the very end of a text is not repeated, but many templates end in a newline.
    has_eos = [text.rstrip().endswith(eos) and text[-1].isspace() for text in texts if eos]
    if has_eos and (any if isinstance(recipe, Answers) else all)(has_eos):
        raise ValueError(
            f"The text ends in {eos} and white space, so --eos adds a second. Pass --no-eos."
        )
    questions = []
    for end, cause in causes.items():
        own = tokeniser.own_id(end)
        token, has = spellings.get(-1 if own is None else own), _HAS_AT[end]
        if token and all(has(text, token) for text in texts):
            ids[end] = own  # The texts spell it out. A later one that does not gets it too.
        elif not (token and all(has(text.strip(), token) for text in texts)):
            flags = f"--{end} to add one, or --no-{end} (in Python, {end}=True or False)"
            questions.append(f"{cause}. Pass {flags}.")
    if questions:
        raise ValueError(" ".join(questions))
    return ids["bos"], ids["eos"]


def count_oddities(block: Block) -> Counter[str]:
    """Count what `WARNINGS` tells of."""
    if block[0] and isinstance(block[0][0], MaskedText):
        examples = zip(*block, strict=True)
        return Counter(untrained=sum(not all(map(_has_target, texts)) for texts in examples))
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
