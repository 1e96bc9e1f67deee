"""Recipes: how the fields of a record become the texts of an example's features.

`choose_recipe` takes one from the options, and from the first record where they leave it open.
"""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, ClassVar, cast

from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.preparing.chat.answers import AnswerFinder
from agnoload.preparing.chat.template import MAX_TEMPLATE_BYTES, ChatTemplate
from agnoload.preparing.chat.turns import (
    Turn,
    after_prompt,
    chat_flags,
    count_shared,
    is_conversation,
    parsed,
    turns_of,
)
from agnoload.preparing.corpus import Corpus, as_list, name_features
from agnoload.preparing.inputs.files import Part
from agnoload.preparing.inputs.reading import fields_of_plain_text, first_records, read_part
from agnoload.preparing.inputs.records import Records, leaves, list_fields
from agnoload.preparing.texts import Block, MaskedText
from agnoload.preparing.tokenisers import SentencePiece, Tokeniser

log = logging.getLogger(__name__)

ONE_OBJECT = (
    " If the file is one object that holds all the examples, save them as JSON lines instead: in "
    "pandas, with orient='records' and lines=True."
)
# LLaMA-Factory's Alpaca format keeps earlier turns in this field, as pairs of texts.
HISTORY = "history"


@dataclass(frozen=True)
class Recipe(ABC):
    """`features` gives each feature's own field, and `prompts` the fields that come before it."""

    features: Mapping[str, str]
    prompts: Sequence[str]
    separator: str

    # Whether the texts are `MaskedText`, so that each feature gets a loss mask.
    has_masks: ClassVar[bool] = True
    # Fields that are looked at in the records that have them.
    optional_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def fields(self) -> list[str]:
        """The fields that every record must have."""
        return [*self.prompts, *self.features.values()]

    @abstractmethod
    def texts(self, records: Records) -> Block: ...

    def blocks(self, part: Part) -> Iterator[Block]:
        return map(self.texts, read_part(part, self.fields, self.optional_fields))


class WholeTexts(Recipe):
    """Each field is tokenised as it is."""

    has_masks = False

    def texts(self, records: Records) -> Block:
        return [records.texts(field) for field in self.fields]


class Answers(Recipe):
    """Each feature is the prompts, each followed by `separator`, and then one answer."""

    optional_fields = (HISTORY,)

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
        return _marking_history(block, records, self.fields)


@dataclass(frozen=True)
class Chats(Recipe):
    """Each feature is a conversation, after the turns of any prompts, rendered by a template.

    Attributes:
        prompts: Fields whose turns come first and are never trained on. Those that hold plain
            text are joined by `separator` into one turn of the user's.
        last_turn: Whether only the assistant's last turn is trained on.
    """

    last_turn: bool
    finder: AnswerFinder

    optional_fields = ("system", "tools", "documents", "chat_template_kwargs", HISTORY)

    def texts(self, records: Records) -> Block:
        block: Block = [[] for _ in self.features]
        columns = {field: records.column(field) for field in self.fields}
        for field in set(self.optional_fields) - set(self.fields):
            columns[field] = records.column(field, is_optional=True)
        for row, values in enumerate(zip(*columns.values(), strict=True)):
            try:
                rendered = self._render(dict(zip(columns, values, strict=True)))
                for texts, text in zip(block, rendered, strict=True):
                    text.encode()  # JSON can hold half a surrogate pair, which is not text.
                    texts.append(text)
            except (ValueError, RecursionError) as error:
                raise records.error(row, str(error)) from None
        return _marking_history(block, records, self.fields)

    def _render(self, record: dict[str, Any]) -> list[MaskedText]:
        prompt = self._prompt_of(record)
        conversations, num_fixed = [], 0
        for field in self.features.values():
            answer = record[field]
            if prompt and isinstance(answer, str) and not _is_turns(answer):
                answer = [{"role": "assistant", "content": answer}]
            turns, num_fixed = after_prompt(prompt, turns_of(answer, field))
            conversations.append(turns)
        if conversations[1:]:  # What a chosen and a rejected conversation share is their prompt.
            num_fixed = max(num_fixed, count_shared(conversations))
        system = None if "system" in self.fields else record["system"]
        extras = _extras_of({k: v for k, v in record.items() if k not in self.fields})
        texts = []
        for turns in conversations:
            has_own = bool(turns) and turns[0]["role"] in ("system", "developer")
            is_added = isinstance(system, str) and bool(system.strip() and turns) and not has_own
            turns = [{"role": "system", "content": system}] * is_added + turns
            answers = [n for n, turn in enumerate(turns) if turn["role"] == "assistant"]
            trained = [
                index
                for index in (answers[-1:] if self.last_turn else answers)
                if index >= num_fixed + is_added and turns[index].get("weight") != 0
            ]
            texts.append(self.finder(turns, trained, extras))
        return texts

    def _prompt_of(self, record: dict[str, Any]) -> list[Turn]:
        turns: list[Turn] = []
        words = []
        for field in self.prompts:
            value = record[field]
            if isinstance(value, str) and not _is_turns(value):
                if value.strip() and field == "system":
                    turns.append({"role": "system", "content": value})
                elif value.strip():
                    words.append(value)
            elif value is not None or not self.prompts[1:]:
                turns += turns_of(value, field)
        return turns + [{"role": "user", "content": self.separator.join(words)}] * bool(words)


def _marking_history(block: Block, records: Records, fields: Sequence[str]) -> Block:
    """Mark the texts whose records have a history that none of `fields` reads."""
    if any(re.match(rf"{HISTORY}($|[./])", field) for field in fields):
        return block
    if records.columns is not None:
        histories: Sequence[Any] = records.columns.get(HISTORY, ())
    else:
        histories = [each.get(HISTORY) if isinstance(each, dict) else () for each in records.values]
    for row, history in enumerate(histories):
        # A table's cell holds the list as JSON, or as Python prints it.
        is_in_cell = isinstance(history, str) and re.match(r"\s*\[\s*[\[({]", history)
        if is_in_cell or (isinstance(history, list) and history):
            cast(MaskedText, block[0][row]).lacks_history = True
    return block


def _is_turns(text: str) -> bool:
    """Whether a text is a conversation in JSON, as a CSV cell holds one."""
    return re.match(r'\s*\[\s*\{[^{}]*"(role|from)"\s*:', text) is not None


def _extras_of(record: dict[str, Any]) -> dict[str, Any]:
    """The variables that a record gives the template, besides its turns."""
    extras: dict[str, Any] = {}
    for field, kind in (("chat_template_kwargs", dict), ("tools", list), ("documents", list)):
        if value := parsed(record.get(field)):
            if not isinstance(value, kind):
                raise ValueError(
                    f"{field!r} is {repr(value)[:60]}, and a chat template needs a "
                    f"{kind.__name__} there. Fix it, or give the field another name."
                )
            extras |= value if isinstance(value, dict) else {field: value}
    return extras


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


def choose_recipe(
    corpus: Corpus, parts: Sequence[Part], tokeniser: Tokeniser, access: Access | None
) -> Recipe:
    if len({*as_list(corpus.prompt)} - {"system"}) > 1 and not corpus.separator:
        _warn_if_prompts_touch(parts, as_list(corpus.prompt))
    if corpus.chat is not None:
        return _chats(corpus, parts, tokeniser, access)
    recipe: Recipe
    if corpus.prompt is not None:
        features = features_for(as_list(corpus.answer))
        recipe = Answers(features, as_list(corpus.prompt), corpus.separator)
    elif corpus.text is None and (corpus.parallel or parts[0][0].format == "text"):
        recipe = WholeTexts(name_features(fields_of_plain_text(parts[0])), (), "")
    else:
        recipe = WholeTexts(corpus.fields() or _obvious_fields(first_records(parts, [])), (), "")
    _warn_of_lost_turns(parts, recipe.fields)
    return recipe


def _chats(
    corpus: Corpus, parts: Sequence[Part], tokeniser: Tokeniser, access: Access | None
) -> Chats:
    if isinstance(tokeniser, SentencePiece):
        raise ValueError(
            "A SentencePiece model takes the special tokens of a chat template for ordinary "
            "characters. Pass the model's tokenizer.json, or its folder or name, instead."
        )
    content, name = None, ""
    if corpus.chat_template is not None:
        if "{{" in str(corpus.chat_template):
            raise ValueError(
                "--chat-template takes a file, not a template. Save it, and name that."
            )
        path = locate(corpus.chat_template, access)
        with path.open("rb") as file:
            content, name = file.read(MAX_TEMPLATE_BYTES + 1), str(path)
    template = ChatTemplate.load(tokeniser, content, name)
    fields, prompts = as_list(corpus.chat), as_list(corpus.prompt)
    if not prompts and "prompt" not in fields:
        # Preference and completion files keep the question apart, and call it `prompt`.
        first = first_records(parts, fields, "prompt")
        if first.column("prompt", is_optional=True)[0] and _is_answer(first.column(fields[0])[0]):
            prompts = ["prompt"]
        elif all(map(_is_answer_alone, first.column(fields[0]))):
            flags = chat_flags(first.first())
            raise ValueError(
                f"In {first.file.path}, {fields[0]!r} holds only the assistant's turns. Name what "
                f"they answer too, with {flags if '--prompt' in flags else '--prompt'}."
            )
    finder = AnswerFinder(template, tokeniser.added_tokens)
    return Chats(features_for(fields), prompts, corpus.separator, corpus.last_turn, finder)


def _is_answer(value: object) -> bool:
    """Whether a value is a text, or turns that start with the assistant's."""
    with suppress(ValueError, IndexError):
        return bool(turns_of(value, "")[0]["role"] == "assistant")
    return isinstance(value, str)


def _is_answer_alone(value: object) -> bool:
    with suppress(ValueError):
        return {turn["role"] for turn in turns_of(value, "")} == {"assistant"}
    return False


def _warn_if_prompts_touch(parts: Sequence[Part], prompts: list[str]) -> None:
    records = first_records(parts, prompts)
    for values in zip(*map(records.column, prompts), strict=True):
        for one, other in pairwise(value for value in values if isinstance(value, str)):
            if one[-1:].strip() and other[:1].strip():
                log.warning(
                    r"Nothing stands between the prompts, as in %r. Pass --separator '\n', say.",
                    one[-20:] + other[:20],
                )
                return


def _obvious_fields(records: Records) -> dict[str, str]:
    file, record = records.file, records.first()
    found = dict(islice(leaves(record), 1000))
    names = [name for name, value in found.items() if isinstance(value, str | bytes)]
    in_any_case = {name.casefold(): name for name in reversed(names)} | {n: n for n in names}
    if {"inputs", "targets"} <= set(names):
        return name_features(["inputs", "targets"])
    if "text" in in_any_case:
        return name_features([in_any_case["text"]])
    if {"inputs", "targets"} <= in_any_case.keys():
        return name_features([in_any_case["inputs"], in_any_case["targets"]])
    if flags := chat_flags(record):
        raise ValueError(f"{file.path} holds conversations. Prepare them with {flags}.")
    # A table's first line is taken for a header only if it has a name that we know.
    has_header = file.format in ("csv", "tsv") and file.corpus.header
    # The first item of a list is not the whole text, whose later items would be lost.
    is_alone = len(found) == 1 and not re.search(r"\.\d+(\.|$)", "".join(found))
    if names and not has_header and (is_alone or names == list(found) == ["1", "2"]):
        return name_features(names)
    if "text" in found and not _is_numbers(found["text"]):
        return name_features(["text"])  # It is null here, which reading it will say.
    if not names:
        is_tokens = any(map(_is_numbers, found.values()))
        raise records.error(
            0,
            f"it has no text, only {list_fields(list(found))}. "
            + (
                "If that is tokenised already, it needs no preparing: use open_source."
                if is_tokens
                else "Fix or remove this record."
            ),
        )
    answers = "--answer chosen --answer rejected" if {"chosen", "rejected"} <= {*names} else ""
    raise ValueError(
        f"{file.path} has the text fields {list_fields(names)}. Say which to use: --text once for "
        f"one text or twice for pairs, or --prompt and {answers or '--answer'}."
        + (" If that line is not a header, pass --no-header." if has_header else "")
        + (ONE_OBJECT if file.format == "json" and len(records.numbers) == 1 else "")
    )


def _is_numbers(value: object) -> bool:
    return isinstance(value, int) or getattr(value, "ndim", 0) > 0


def _warn_of_lost_turns(parts: Sequence[Part], fields: list[str]) -> None:
    named = [re.fullmatch(r"(.+)[./]\d+[./](content|value)", field) for field in fields]
    if holder := next((match[1] for match in named if match), None):
        turns = first_records(parts, fields).column(holder, is_optional=True)[0]
        if is_conversation(turns) and len(turns) > len(fields):
            log.warning(
                "Only %d of the %d turns of the first conversation are used. --chat %s uses all.",
                *(len(fields), len(turns), holder),
            )
