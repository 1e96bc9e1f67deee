"""Recipes: how the fields of a record become the texts of an example's features."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, cast

from agnoload.preparing.corpus import Corpus, as_list, name_features
from agnoload.preparing.inputs.files import Part
from agnoload.preparing.inputs.reading import fields_of_plain_text, first_records, read_part
from agnoload.preparing.inputs.records import IDS, Records, leaves, list_fields
from agnoload.preparing.inputs.turns import chat_flags
from agnoload.preparing.texts import Block, MaskedText

log = logging.getLogger(__name__)

# LLaMA-Factory's Alpaca format keeps earlier turns in this field, as pairs of texts.
HISTORY = "history"


@dataclass(frozen=True)
class Recipe:
    """The plain recipe: each of the `features` is the text of its field, as it is."""

    features: Mapping[str, str]

    # Fields that are looked at in the records that have them.
    optional_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def fields(self) -> list[str]:
        """The fields that every record must have."""
        return list(self.features.values())

    def texts(self, records: Records) -> Block:
        return [records.texts(field) for field in self.fields]

    def blocks(self, part: Part) -> Iterator[Block]:
        return map(self.texts, read_part(part, self.fields, self.optional_fields))


@dataclass(frozen=True)
class Answers(Recipe):
    """Each feature is a `MaskedText`: the prompts, each followed by `separator`, and one answer."""

    prompts: Sequence[str]
    separator: str

    optional_fields: ClassVar[tuple[str, ...]] = (HISTORY,)

    @property
    def fields(self) -> list[str]:
        return [*self.prompts, *self.features.values()]

    def texts(self, records: Records) -> Block:
        # Of several prompts, some may be null, as Alpaca's `input` is in some copies of it.
        parts = [records.texts(field, may_be_null=len(self.prompts) > 1) for field in self.prompts]
        prompts = [
            self.separator.join(filter(str.strip if parts[1:] else None, texts)) + self.separator
            for texts in zip(*parts, strict=True)
        ]
        block: Block = [
            [
                MaskedText.of(prompt + answer, [(len(prompt), len(prompt) + len(answer))])
                for prompt, answer in zip(prompts, records.texts(field), strict=True)
            ]
            for field in self.features.values()
        ]
        return self._marking_history(block, records)

    def _marking_history(self, block: Block, records: Records) -> Block:
        """Mark the texts whose records have a history that none of the fields reads."""
        if not any(re.match(rf"{HISTORY}($|[./])", field) for field in self.fields):
            for text, turns in zip(
                block[0], records.column(HISTORY, is_optional=True), strict=True
            ):
                # A table's cell holds the list as JSON, or as Python prints it.
                is_in_cell = isinstance(turns, str) and re.match(r"\s*\[\s*[\[({]", turns)
                if is_in_cell or (isinstance(turns, list) and turns):
                    cast(MaskedText, text).lacks_history = True
        return block


def features_for(fields: Sequence[str]) -> dict[str, str]:
    """One answer or conversation makes the feature `tokens`. Several are named for their fields.

    >>> features_for(["messages"]), features_for(["chosen", "rejected"])
    ({'tokens': 'messages'}, {'chosen': 'chosen', 'rejected': 'rejected'})
    """
    if len(fields) == 1:
        return {"tokens": fields[0]}
    features = {re.sub(r"\W", "_", field): field for field in fields}
    if len(features) < len(fields):
        raise ValueError(f"The fields {list(fields)} would make one feature twice. Name each once.")
    return features


def choose_recipe(corpus: Corpus, parts: Sequence[Part]) -> Recipe:
    """The recipe for text that is not a chat, by the options or else by the first record."""
    if corpus.prompt is not None:
        features = features_for(as_list(corpus.answer))
        return Answers(features, as_list(corpus.prompt), corpus.separator)
    if named := corpus.fields():
        return Recipe(named)
    if corpus.parallel or parts[0][0].format == "text":
        return Recipe(name_features(fields_of_plain_text(parts[0])))
    return Recipe(name_features(_obvious_fields(first_records(parts, []))))


def _obvious_fields(records: Records) -> list[str]:
    file, found = records.file, leaves(records.first())
    names = [name for name, value in found.items() if isinstance(value, str | bytes)]
    in_any_case = {name.casefold(): name for name in reversed(names)} | {n: n for n in names}
    if "text" in in_any_case and not {"inputs", "targets"} <= set(names):
        return [in_any_case["text"]]
    if {"inputs", "targets"} <= in_any_case.keys():
        return [in_any_case["inputs"], in_any_case["targets"]]
    if flags := chat_flags(records.first()):
        raise ValueError(f"{file.path} holds conversations. Prepare them with {flags}.")
    # A table's first line is taken for a header only if it has a name that we know.
    has_header = file.format in ("csv", "tsv") and file.corpus.header
    # The first item of a list is not the whole text, whose later items would be lost.
    is_alone = len(found) == 1 and not re.search(r"\.\d+(\.|$)", "".join(found))
    if names and not has_header and (is_alone or names == list(found) == ["1", "2"]):
        return names
    if found.get("text", "") is None:
        return ["text"]  # Reading it will say that it is null.
    if not names:
        raise records.error(
            0, f"it has no text, only {list_fields(found)}. Fix or remove it. {IDS}"
        )
    answers = "--answer chosen --answer rejected" if {"chosen", "rejected"} <= {*names} else ""
    advice = " If that line is not a header, pass --no-header." if has_header else ""
    if file.format == "json" and len(records.numbers) == 1:
        advice = (
            " If the file is one object that holds all the examples, save them as JSON lines "
            "instead: in pandas, with orient='records' and lines=True."
        )
    raise ValueError(
        f"{file.path} has the text fields {list_fields(names)}. Say which to use: --text once for "
        f"one text or twice for pairs, or --prompt and {answers or '--answer'}.{advice}"
    )


def warn_if_prompts_touch(parts: Sequence[Part], prompts: list[str]) -> None:
    records = first_records(parts, prompts)
    for values in zip(*map(records.column, prompts), strict=True):
        for one, other in pairwise(value for value in values if isinstance(value, str)):
            if one[-1:].strip() and other[:1].strip():
                log.warning(
                    r"Nothing stands between the prompts, as in %r. Pass --separator '\n', say.",
                    one[-20:] + other[:20],
                )
                return
