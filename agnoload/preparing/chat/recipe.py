"""The recipe for `--chat`: from a record's fields to its turns, and which of them carry loss."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.preparing.chat.answers import AnswerFinder
from agnoload.preparing.chat.template import MAX_TEMPLATE_BYTES, ChatTemplate
from agnoload.preparing.corpus import Corpus, as_list
from agnoload.preparing.inputs.files import Part
from agnoload.preparing.inputs.reading import first_records
from agnoload.preparing.inputs.records import Records
from agnoload.preparing.inputs.turns import (
    Turn,
    after_prompt,
    chat_flags,
    count_shared,
    parsed,
    turns_of,
)
from agnoload.preparing.recipes import HISTORY, Answers, features_for
from agnoload.preparing.texts import Block, MaskedText
from agnoload.preparing.tokenisers import SentencePiece, Tokeniser


@dataclass(frozen=True)
class Chats(Answers):
    """Each feature is a conversation, after the turns of any prompts, rendered by a template.

    Attributes:
        prompts: Fields whose turns come first and are never trained on. Those that hold plain
            text are joined by `separator` into one turn of the user's.
        last_turn: Whether only the assistant's last turn is trained on.
    """

    last_turn: bool
    finder: AnswerFinder

    optional_fields = ("system", "tools", "documents", "chat_template_kwargs", HISTORY)

    @classmethod
    def of(
        cls, corpus: Corpus, parts: Sequence[Part], tokeniser: Tokeniser, access: Access | None
    ) -> Self:
        if isinstance(tokeniser, SentencePiece):
            raise ValueError(
                "A SentencePiece model takes the special tokens of a chat template for ordinary "
                "characters. Pass the model's tokenizer.json, or its folder or name, instead."
            )
        content, name = None, ""
        if corpus.chat_template is not None:
            if "{{" in str(corpus.chat_template):
                raise ValueError("--chat-template takes a file, not a template. Save it first.")
            path = locate(corpus.chat_template, access)
            with path.open("rb") as file:
                content, name = file.read(MAX_TEMPLATE_BYTES + 1), str(path)
        finder = AnswerFinder(ChatTemplate.load(tokeniser, content, name), tokeniser.added_tokens)
        fields = as_list(corpus.chat)
        prompts = as_list(corpus.prompt) or _unnamed_prompt(parts, fields)
        return cls(features_for(fields), prompts, corpus.separator, corpus.last_turn, finder)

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
        return self._marking_history(block, records)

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


def _unnamed_prompt(parts: Sequence[Part], fields: list[str]) -> list[str]:
    """Preference and completion files keep the question apart, and call it `prompt`."""
    if "prompt" in fields:
        return []
    first = first_records(parts, fields, "prompt")
    values = first.column(fields[0])
    roles = _roles_in(values[0])
    is_answer = roles[0] == "assistant" if roles else isinstance(values[0], str)
    if is_answer and first.column("prompt", is_optional=True)[0]:
        return ["prompt"]
    if all({*_roles_in(value)} == {"assistant"} for value in values):
        flags = chat_flags(first.first())
        raise ValueError(
            f"In {first.file.path}, {fields[0]!r} holds only the assistant's turns. Name what "
            f"they answer too, with {flags if '--prompt' in flags else '--prompt'}."
        )
    return []


def _roles_in(value: object) -> list[str]:
    with suppress(ValueError):
        return [turn["role"] for turn in turns_of(value, "")]
    return []
