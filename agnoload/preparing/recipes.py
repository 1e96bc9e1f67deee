"""Recipes: how the fields of a record become the texts of an example's features."""

import ast
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

from agnoload.preparing.corpus import Corpus, as_list, name_features
from agnoload.preparing.inputs.files import Part
from agnoload.preparing.inputs.keys import WEIGHTS, is_given, number_of, refuse_unread, weight_of
from agnoload.preparing.inputs.reading import (
    Unparsed,
    fields_of_plain_text,
    first_records,
    scan_part,
)
from agnoload.preparing.inputs.records import IDS, Records, leaves, list_fields
from agnoload.preparing.inputs.turns import chat_flags, is_conversation, parsed
from agnoload.preparing.texts import Block, MaskedText

# LLaMA-Factory's Alpaca format keeps earlier turns in this field, as pairs of texts.
HISTORY = "history"
LABEL = "label"
KTO_TAG = "kto_tag"  # What LLaMA-Factory calls the label.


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

    def scan(self, part: Part) -> Iterator[Unparsed]:
        return scan_part(part, self.fields, self.optional_fields)

    def first_texts(self, parts: Sequence[Part]) -> list[str]:
        block = self.texts(first_records(parts, self.fields, *self.optional_fields))
        return [text for texts in block for text in texts]

    def checked(self, corpus: Corpus, parts: Sequence[Part]) -> Self:
        """The recipe, with all settled that the first records decide."""
        return self


@dataclass(frozen=True)
class Answers(Recipe):
    """Each feature is a `MaskedText`: the prompts, each followed by `separator`, and one answer.

    With no prompts, the answers are whole texts, and their prompt is what they start with alike.
    """

    prompts: Sequence[str]
    separator: str
    ignored: frozenset[str]
    _: KW_ONLY
    has_labels: bool | None = None  # As the first record decides.

    optional_fields: ClassVar[tuple[str, ...]] = (HISTORY, LABEL, KTO_TAG, *WEIGHTS)

    @property
    def fields(self) -> list[str]:
        return [*self.prompts, *self.features.values()]

    def uses(self, keys: Mapping[str, Any], key: str) -> bool:
        """Whether this one of a record's other keys has its effect."""
        return key in self.optional_fields

    @property
    def is_open(self) -> bool:
        """Whether the recipe itself puts nothing after an answer that would end it."""
        return True

    def checked(self, corpus: Corpus, parts: Sequence[Part]) -> Self:
        records = first_records(parts, self.fields, *self.optional_fields)
        if corpus.separator is None:
            self._refuse_texts_that_touch(records, answers=as_list(corpus.answer))
        return replace(self, has_labels=is_given(self.other_keys(records)[0].get(LABEL)))

    def _refuse_texts_that_touch(self, records: Records, answers: list[str]) -> None:
        """Refuse prompts with no space between them, and one whose last word joins the answer."""
        prompts = [name for name in self.prompts if answers or name != "system"]
        for row, values in enumerate(zip(*map(records.column, prompts + answers[:1]), strict=True)):
            texts = [text for text in values if isinstance(text, str) and not is_conversation(text)]
            for n, (one, other) in enumerate(pairwise(filter(None, texts)), 2):
                is_answer = answers and values[-1] and n == sum(map(bool, texts))
                if re.fullmatch(r"\w\w" if is_answer else r"\S\S", one[-1] + other[0]):
                    raise records.error(
                        row,
                        f"nothing stands after a prompt, as in {one[-20:] + other[:20]!r}. Pass "
                        r"--separator '\n', say, or --separator '' to join the texts as they are.",
                    )

    def texts(self, records: Records) -> Block:
        # Of several prompts, some may be null, as Alpaca's `input` is in some copies of it.
        columns = [records.texts(name, may_be_null=len(self.prompts) > 1) for name in self.prompts]
        columns += map(records.texts, self.features.values())
        return self._each_record(records, columns, self._join)

    def other_keys(self, records: Records) -> list[dict[str, Any]]:
        """What each record holds beside the fields that are named or ignored."""
        found = records.beside(self.fields, self.ignored)
        return [
            keys | {LABEL: keys[KTO_TAG]} if is_given(keys.get(KTO_TAG)) else keys for keys in found
        ]

    def _each_record(
        self,
        records: Records,
        columns: Sequence[Sequence[Any]],
        make: Callable[[dict[str, Any], dict[str, Any]], list[MaskedText]],
    ) -> Block:
        """Make the texts of each record from the values of its fields and from its other keys."""
        block: Block = [[] for _ in self.features]
        fields = self.fields
        for row, (keys, *values) in enumerate(zip(self.other_keys(records), *columns, strict=True)):
            try:
                refuse_unread(keys, partial(self.uses, keys), "the record")
                made = make(dict(zip(fields, values, strict=True)), keys)
                has_label = is_given(keys.get(LABEL))
                if self.has_labels not in (None, has_label):
                    raise ValueError(
                        f"only some records have a {LABEL!r}. Give it to all, or pass --ignore "
                        f"{LABEL}."
                    )
                if has_label:
                    made[0].label = number_of(LABEL, keys[LABEL])
            except (ValueError, RecursionError) as error:
                raise records.error(row, str(error)) from None
            for texts, text in zip(block, made, strict=True):
                texts.append(text)
        return block

    def _join(self, values: dict[str, Any], keys: dict[str, Any]) -> list[MaskedText]:
        answers = [values[field] for field in self.features.values()]
        parts = [values[field] for field in self.prompts]
        if parts:
            prompt = self.separator.join(filter(str.strip if parts[1:] else None, parts))
            prompt += self.separator
        else:
            prompt = _shared_start(answers, keys.get("prompt"))
            answers = [answer[len(prompt) :] for answer in answers]
        if keys.get(HISTORY):
            earlier = [text for pair in history_of(keys[HISTORY]) for text in pair]
            prompt = (self.separator or "\n").join([*earlier, prompt])
        weight, start = weight_of(keys), len(prompt)
        return [
            MaskedText.of(prompt + answer, [(start, start + len(answer))], [weight])
            if weight
            else MaskedText.of(prompt + answer, [])
            for answer in answers
        ]


def _shared_start(texts: list[str], named_prompt: object) -> str:
    """The whole words that all the texts start with.

    >>> _shared_start(["Q: Sky? A: Blue", "Q: Sky? A: Black"], None)
    'Q: Sky? A:'
    """
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    if any(text[len(shared) : len(shared) + 1].strip() for text in texts):
        shared = shared[: len(shared) - len(re.split(r"\s", shared)[-1])]
    if not shared.strip() or (isinstance(named_prompt, str) and named_prompt.strip() not in shared):
        raise ValueError(
            "the answers do not start with a prompt that they share. Name its field with --prompt."
        )
    return shared.rstrip()


def history_of(value: Any) -> list[Sequence[str]]:
    """The earlier questions and answers of a record. A table's cell has them as JSON or Python."""
    pairs = parsed(value) or []
    if isinstance(pairs, str):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            pairs = ast.literal_eval(pairs)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list | tuple) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        raise ValueError(
            f"{HISTORY!r} is {repr(value)[:60]}, and should be a list of pairs of texts. Fix it, "
            f"or pass --ignore {HISTORY}."
        )
    return pairs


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
    if corpus.answer is not None:
        features = features_for(as_list(corpus.answer))
        ignored = frozenset(as_list(corpus.ignore))
        return Answers(features, as_list(corpus.prompt), corpus.separator or "", ignored)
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
    if answers and len(names) == 2:
        raise ValueError(f"{file.path} holds pairs of texts. Prepare them with {answers}.")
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
