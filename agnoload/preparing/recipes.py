"""Recipes: how the fields of a record become the texts of an example's features."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

from agnoload.preparing.chat.answers import AnswerFinder
from agnoload.preparing.chat.turns import Turn, after_prompt, count_shared, parsed, turns_of
from agnoload.preparing.inputs.fields import Records
from agnoload.preparing.texts import Block, MaskedText

# LLaMA-Factory's Alpaca format keeps earlier turns in this field, as pairs of texts.
HISTORY = "history"


@dataclass(frozen=True)
class Recipe(ABC):
    """`features` gives each feature's own field, as `{feature: field}`."""

    features: Mapping[str, str]

    # Whether the texts are `MaskedText`, so that each feature gets a loss mask.
    has_masks: ClassVar[bool] = True
    # Fields that are looked at in the records that have them.
    optional_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def fields(self) -> list[str]:
        """The fields that every record must have."""
        return list(self.features.values())

    @abstractmethod
    def texts(self, records: Records) -> Block: ...


class WholeTexts(Recipe):
    """Each field is tokenised as it is."""

    has_masks = False

    def texts(self, records: Records) -> Block:
        return [records.texts(field) for field in self.fields]


@dataclass(frozen=True)
class Answers(Recipe):
    """Each feature is the prompts, each followed by `separator`, and then one answer."""

    prompts: Sequence[str]
    separator: str

    optional_fields = (HISTORY,)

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
        return _marking_history(block, records, self.fields)


@dataclass(frozen=True)
class Chats(Recipe):
    """Each feature is a conversation, after the turns of any prompts, rendered by a template.

    Attributes:
        prompts: Fields whose turns come first and are never trained on. Those that hold plain
            text are joined by `separator` into one turn of the user's.
        last_turn: Whether only the assistant's last turn is trained on.
    """

    prompts: Sequence[str]
    separator: str
    last_turn: bool
    finder: AnswerFinder

    optional_fields = ("system", "tools", "documents", "chat_template_kwargs", HISTORY)

    @property
    def fields(self) -> list[str]:
        return [*self.prompts, *self.features.values()]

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
                    f"{kind.__name__} there. Mend it, or give the field another name."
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
