"""`Job`: all that is settled before any text is tokenised, on one machine or on Beam."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.preparing.choosing import choose_recipe
from agnoload.preparing.corpus import Corpus, PathLike
from agnoload.preparing.encoding import Encoder
from agnoload.preparing.inputs.finding import Part, find_parts
from agnoload.preparing.inputs.reading import check_options_apply, first_records, read_part
from agnoload.preparing.recipes import Recipe
from agnoload.preparing.texts import Block, MaskedText, spans_of
from agnoload.preparing.tokenisers.loading import load_tokeniser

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


@dataclass(frozen=True)
class Job:
    """The files to read, how their records become texts, and how those become columns."""

    parts: list[Part]
    recipe: Recipe
    encoder: Encoder

    @classmethod
    def of(
        cls,
        corpus: Corpus,
        tokenizer: PathLike,
        *,
        bos: bool | str,
        eos: bool | str,
        access: Access | None = None,
        locate_input: Callable[[str], Any] | None = None,
    ) -> Self:
        """Check and settle a job. `locate_input` is for input files that Beam is to read."""
        parts = find_parts(corpus, locate_input or partial(locate, access=access))
        check_options_apply(parts)
        tokeniser = load_tokeniser(tokenizer, access)
        recipe = choose_recipe(corpus, parts, tokeniser, access)
        encoder = Encoder(
            tokeniser=tokeniser,
            features=tuple(recipe.features),
            has_masks=recipe.has_masks,
            bos=tokeniser.special_id("bos", bos),
            eos=tokeniser.special_id("eos", eos),
        )
        if corpus.chat is not None and encoder.eos is not None:
            _warn_of_second_eos(parts, recipe, encoder)
        return cls(parts, recipe, encoder)

    def blocks(self, progress: Callable[[int], object]) -> Iterator[Block]:
        """All the text in order. `progress` is told how many bytes of the files have been read."""
        done = 0
        for part in self.parts:
            size = sum(file.size for file in part)
            for block in blocks_of(part, self.recipe):
                progress(done + min(sum(file.bytes_read for file in part), size))
                yield block
            progress(done := done + size)


def _warn_of_second_eos(parts: list[Part], recipe: Recipe, encoder: Encoder) -> None:
    """An EOS at the very end of a text is not repeated, but many templates end in a newline."""
    text = recipe.texts(first_records(parts, recipe.fields, *recipe.optional_fields))[0][0]
    ids = encoder.tokeniser.encode([text.rstrip()]).values
    if text[-1:].isspace() and ids[-1:].tolist() == [encoder.eos]:
        log.warning("The chat template writes EOS itself, so --eos adds a second. Leave it out.")


def blocks_of(part: Part, recipe: Recipe) -> Iterator[Block]:
    return map(recipe.texts, read_part(part, recipe.fields, recipe.optional_fields))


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
