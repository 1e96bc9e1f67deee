"""The recipe for `--chat`: from a record's fields to its turns, and which of them carry loss."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.preparing.chat.answers import AnswerFinder
from agnoload.preparing.chat.conversation import (
    REASONING_KEYS,
    SPEAKER,
    Reader,
    Turn,
    after_prompt,
    count_shared,
    holds_turns,
    results_in_order,
)
from agnoload.preparing.chat.forms import as_tool
from agnoload.preparing.chat.template import MAX_TEMPLATE_BYTES, ChatTemplate
from agnoload.preparing.corpus import Corpus, as_list
from agnoload.preparing.inputs.files import Part
from agnoload.preparing.inputs.keys import bears_on_training, is_given, weight_of
from agnoload.preparing.inputs.reading import first_records
from agnoload.preparing.inputs.records import Records
from agnoload.preparing.inputs.turns import chat_flags, is_conversation, parsed
from agnoload.preparing.recipes import HISTORY, Answers, features_for, history_of
from agnoload.preparing.texts import Block, MaskedText
from agnoload.preparing.tokenisers import SentencePiece, Tokeniser

_SWITCHES = {"true": True, "false": False}  # As a table's cell holds them.
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")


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

    optional_fields = (
        *Answers.optional_fields,
        *_SYSTEM_KEYS,
        *("tools", "functions", "documents", "chat_template_kwargs"),
    )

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
        fields, ignored = as_list(corpus.chat), frozenset(as_list(corpus.ignore))
        prompts = as_list(corpus.prompt) or _unnamed_prompt(parts, fields, Reader(ignored))
        features = features_for(fields)
        return cls(features, prompts, corpus.separator or "", ignored, corpus.last_turn, finder)

    def uses(self, keys: Mapping[str, Any], key: str) -> bool:
        # `thinking` may be a template's switch, or reasoning that was saved beside its turn.
        is_reasoning = key in REASONING_KEYS and isinstance(keys[key], str)
        return key in self.optional_fields or (
            not is_reasoning and self.finder.template.reads_variable(key)
        )

    @property
    def is_open(self) -> bool:
        return self.finder.delimiters.is_open

    def texts(self, records: Records) -> Block:
        columns = [records.column(field) for field in self.fields]
        return self._each_record(records, columns, self._render)

    def _render(self, values: dict[str, Any], keys: dict[str, Any]) -> list[MaskedText]:
        splits_thought = self.finder.form.reasoning in ("key", "part")
        reader = Reader(self.ignored, self.finder.template.reads_key, splits_thought)
        prompt = self._prompt_of(values, reader)
        conversations, num_fixed = [], 0
        for field in self.features.values():
            answer = values[field]
            if prompt and isinstance(answer, str) and not holds_turns(answer):
                if _is_transcript(values[self.prompts[-1]]):
                    answer = answer.removeprefix(" ")
                answer = [{"role": "assistant", "content": answer}]
            turns, num_fixed = after_prompt(prompt, reader.turns(answer, field))
            conversations.append(turns)
        if conversations[1:]:  # What a chosen and a rejected conversation share is their prompt.
            num_fixed = max(num_fixed, count_shared(conversations))
        history, system = _earlier_turns(keys.get(HISTORY), reader), []
        for key in _SYSTEM_KEYS:
            if is_given(said := keys.get(key)):
                read = reader.turns([{"role": "system", "content": said}], key)
                system += [turn for turn in read if turn.text.strip() and turn not in system]
        variables, texts = self._variables_of(keys), []
        for turns in conversations:
            has_own = bool(turns) and turns[0].role in ("system", "developer")
            if has_own and any(one.text.strip() not in turns[0].text for one in system):
                key = next(key for key in _SYSTEM_KEYS if is_given(keys.get(key)))
                raise ValueError(
                    f"{key!r} is not what the conversation's own system turn says. Remove one, "
                    f"or pass --ignore {key} to keep the turn."
                )
            opening = turns[:1] if has_own or not turns else system
            whole = results_in_order(opening + history + turns[has_own:])
            if {turn.role for turn in whole} == {"assistant"}:
                raise ValueError(
                    "it has only the assistant's turns. Name what they answer with --prompt, or "
                    "fix or remove this record."
                )
            # A history is trained on as other turns are, unless several answers share it.
            end_of_history = len(opening) + len(history)
            start = 0 if conversations[1:] else end_of_history
            fixed = range(start, end_of_history + max(num_fixed - has_own, 0))
            answers = [n for n, turn in enumerate(whole) if turn.role == "assistant"]
            weights = {
                index: weight
                for index in (answers[-1:] if self.last_turn else answers)
                if index not in fixed
                and (weight := weight_of(keys) * _weight_of_turn(whole[index]))
            }
            texts.append(self.finder(whole, weights, variables))
            texts[-1].encode()  # JSON can hold half a surrogate pair, which is not text.
        return texts

    def _prompt_of(self, values: dict[str, Any], reader: Reader) -> list[Turn]:
        turns: list[Turn] = []
        words = []
        for field in self.prompts:
            value = values[field]
            if _is_transcript(value):
                turns += reader.turns(value, field)[:-1]
            elif isinstance(value, str) and not holds_turns(value):
                if value.strip() and field == "system":
                    turns.append(Turn.saying("system", value))
                elif value.strip():
                    words.append(value)
            elif value is not None or not self.prompts[1:]:
                turns += reader.turns(value, field)
        return turns + [Turn.saying("user", self.separator.join(words))] * bool(words)

    def _variables_of(self, keys: dict[str, Any]) -> dict[str, Any]:
        """The variables that a record gives the template, besides its turns."""
        variables = {  # Such as `reasoning_effort`.
            key: _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value
            for key, value in keys.items()
            if bears_on_training(key) and key not in self.optional_fields and is_given(value)
        }
        variables |= _checked(keys, "chat_template_kwargs", dict)
        tools = list(map(_tool, _checked(keys, "tools", list)))
        functions = (as_tool(parsed(function)) for function in _checked(keys, "functions", list))
        tools += [function for function in functions if function not in tools]
        documents = list(map(parsed, _checked(keys, "documents", list)))
        return variables | {k: v for k, v in (("tools", tools), ("documents", documents)) if v}


def _weight_of_turn(turn: Turn) -> float:
    """A turn of which every part is switched off does not teach its end token either."""
    is_off = turn.passages and not turn.calls and not any(one.weight for one in turn.passages)
    return 0.0 if is_off else turn.weight


def _earlier_turns(history: Any, reader: Reader) -> list[Turn]:
    if is_conversation(history):
        return reader.turns(history, HISTORY)
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in history_of(history))
    return [Turn.saying(*said) for pair in pairs for said in pair]


def _is_transcript(prompt: Any) -> bool:
    """Whether this is a transcript of hh-rlhf's up to its last answer, as copies of it have."""
    is_open = isinstance(prompt, str) and prompt.rstrip().endswith("\n\nAssistant:")
    return is_open and SPEAKER.match(prompt) is not None


def _tool(given: Any) -> Any:
    """Anthropic's `input_schema` is what templates know as `parameters`."""
    if not isinstance(tool := parsed(given), dict) or "input_schema" not in tool:
        return tool
    return as_tool({"parameters" if key == "input_schema" else key: tool[key] for key in tool})


def _checked(keys: dict[str, Any], key: str, kind: type) -> Any:
    value = parsed(keys.get(key)) or kind()
    if not isinstance(value, kind):
        raise ValueError(
            f"{key!r} is {repr(value)[:60]}, and a chat template needs a {kind.__name__} there. "
            f"Fix it, or pass --ignore {key}."
        )
    return value


def _unnamed_prompt(parts: Sequence[Part], fields: list[str], reader: Reader) -> list[str]:
    """Preference and completion files keep the question apart, and call it `prompt`."""
    if "prompt" in fields:
        return []
    first = first_records(parts, fields, "prompt")
    values = first.column(fields[0])
    roles = _roles_in(values[0], reader)
    is_answer = roles[0] == "assistant" if roles else isinstance(values[0], str)
    if is_answer and first.column("prompt", is_optional=True)[0]:
        return ["prompt"]
    if all({*_roles_in(value, reader)} == {"assistant"} for value in values):
        flags = chat_flags(first.first())
        raise ValueError(
            f"In {first.file.path}, {fields[0]!r} holds only the assistant's turns. Name what "
            f"they answer too, with {flags if '--prompt' in flags else '--prompt'}."
        )
    return []


def _roles_in(value: object, reader: Reader) -> list[str]:
    with suppress(ValueError):
        return [turn.role for turn in reader.turns(value, "")]
    return []
