"""One typed conversation, and how each dialect of the data sets is read into it.

Errors say what is wrong with a value, and the caller adds the file and the line.
"""

import ast
import json
import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from agnoload.preparing.inputs.keys import WEIGHTS, is_given, refuse_unread, weight_of
from agnoload.preparing.inputs.turns import parsed

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# What ShareGPT, its descendants and OpenAI's older files call them.
OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response", "function"], "tool"),
}
# Data sets and templates disagree on where a turn's reasoning is.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
START_OF_THOUGHT, END_OF_THOUGHT = "<think>", "</think>"
# hh-rlhf holds a conversation as one text.
SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
TEXT_TYPES = ("text", "input_text", "output_text")
CALL_TYPES = ("tool_call", "tool_use")
# What the parts of an API hold besides their type, as against a record that a tool returns.
PART_KEYS = {"type", "text", "annotations", "citations", "cache_control", "_meta", "meta", *WEIGHTS}
MEDIA_KEYS = {"image_url", "input_audio", "mimeType", "source"}


@dataclass(frozen=True)
class Passage:
    """A run of a turn's text or of its reasoning, with its own weight in the loss."""

    text: str
    is_reasoning: bool = False
    weight: float = 1.0


@dataclass(frozen=True)
class Call:
    """A call of a tool. `arguments` is an object, unless the data hold text that is not JSON."""

    name: str
    arguments: Any
    other: Mapping[str, Any] = field(default_factory=dict)  # Such as its id.


@dataclass(frozen=True)
class Turn:
    """What one speaker says.

    Attributes:
        result: What a tool returned, if that is a JSON value other than text.
        other: The keys that are only passed to the template, such as `name`.
    """

    role: str
    passages: tuple[Passage, ...] = ()
    calls: tuple[Call, ...] = ()
    result: Any = None
    weight: float = 1.0
    other: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def saying(cls, role: str, text: str) -> "Turn":
        return cls(role, (Passage(text),))

    @property
    def text(self) -> str:
        return "".join(one.text for one in self.passages if not one.is_reasoning)

    @property
    def reasoning(self) -> str:
        return "".join(one.text for one in self.passages if one.is_reasoning)

    @cached_property
    def shape(self) -> tuple[object, ...]:
        """What a template may go by, besides the words, to choose how it writes this turn."""
        said = bool(self.text.strip()), bool(self.reasoning.strip()), self.result is None
        return self.role, *said, len(self.calls), *self.other


@dataclass(frozen=True)
class Reader:
    """Reads turns.

    Attributes:
        ignored: Keys to drop. "reasoning" drops that however it is given.
        template_reads: Whether the template uses a key of a turn.
        splits_thought: Whether a text's opening in think tags becomes reasoning, for a template
            that has a way of its own to write that.
    """

    ignored: Container[str] = ()
    template_reads: Callable[[str], bool] = bool
    splits_thought: bool = False

    def turns(self, value: Any, name: str) -> list[Turn]:
        """Check and read the conversation in the field `name`.

        >>> [turn] = Reader().turns([{"from": "gpt", "value": "Hi", "train": False}], "chat")
        >>> turn.role, turn.text, turn.weight
        ('assistant', 'Hi', 0.0)
        """
        value = parsed(value)
        if isinstance(value, str) and holds_turns(value):  # As pandas prints a list in a cell.
            with suppress(ValueError, SyntaxError, TypeError, MemoryError):
                value = ast.literal_eval(value.strip())
        if isinstance(value, str) and SPEAKER.match(value):
            said = SPEAKER.split(value)
            value = {"role": said[1::2], "content": said[2::2]}
        if isinstance(value, dict):
            # Some libraries store a list of dicts as a dict of lists. A lone answer may have none.
            is_columns = value and all(isinstance(column, list) for column in value.values())
            if is_columns and len({*map(len, value.values())}) > 1:
                raise ValueError(
                    f"the lists in {name!r} differ in length. Fix or remove this record."
                )
            rows = zip(*value.values(), strict=True) if is_columns else [value.values()]
            value = [dict(zip(value, row, strict=True)) for row in rows]
        if not isinstance(value, list):
            shown = "null" if value is None else repr(value)[:60]
            raise ValueError(
                f"{name!r} is {shown}, not a list of turns. Name another field, or fix or remove "
                "this record. If it is the answer alone, name the question too, with --prompt. If "
                "it is a whole conversation that needs no template, name it with --text."
            )
        numbered = enumerate(value, 1)
        return [turn for n, one in numbered for turn in self._turn(one, f"turn {n} of {name!r}")]

    def _keys(self, given: Any) -> dict[str, Any]:
        items = given.items() if isinstance(given := parsed(given), dict) else ()
        return {key: value for key, value in items if value is not None and key not in self.ignored}

    def _turn(self, given: Any, name: str) -> list[Turn]:
        """One turn, after a turn for each tool's result among its parts."""
        keys = self._keys(given)
        speaker = keys.pop("role", None) or keys.pop("from", None)
        content = keys.pop("content" if "content" in keys else "value", None)
        if not content and isinstance(keys.get("refusal"), str):
            content = keys.pop("refusal")
        calls = _listed(keys.pop("tool_calls", None)) + _listed(keys.pop("function_call", None))
        thoughts = [keys.pop(key) for key in REASONING_KEYS if isinstance(keys.get(key), str)]
        passages = [Passage(text, is_reasoning=True) for text in dict.fromkeys(thoughts) if text]
        if not isinstance(speaker, str) or (content is None and not calls and not passages):
            raise ValueError(
                f"{name} is {repr(given)[:80]}, and should have a 'role' and a 'content', or a "
                "'from' and a 'value'. Fix or remove this record."
            )
        spoken = speaker.strip().lower()
        role = OTHER_NAMES.get(spoken, spoken)
        if role not in ROLES:
            raise ValueError(
                f"{name} has the unknown role {speaker[:40]!r}, so it is not clear whether to "
                f"train on it. Change it to one of {', '.join(ROLES[:5])}, or remove this record."
            )
        refuse_unread(
            keys, lambda key: key not in REASONING_KEYS and self.template_reads(key), name
        )
        # Harmony's messages say with these that a text is reasoning or a call, and no answer.
        for key, usual in (("channel", "final"), ("recipient", "all")):
            is_other = role == "assistant" and content and (keys.get(key) or usual) != usual
            if is_other and not self.template_reads(key):
                raise ValueError(
                    f"{name} has {key!r} set to {keys[key]!r}, which the template would not use. "
                    "Give reasoning as 'thinking' and calls as 'tool_calls', or pass --ignore "
                    f"{key} to train on it as an answer."
                )
        result, results = None, []
        if spoken == "function_call" and content:
            if isinstance(content, str):
                thought, content = split_thought(content)
                passages += [Passage(thought.strip(), is_reasoning=True)] if thought else []
                content = content.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
            calls += _listed(content)
        elif isinstance(content, str):
            passages.append(Passage(content))
        elif role in ("tool", "ipython") and not _are_parts(content):
            result = content  # What a tool returns may be any JSON value.
        elif content is not None:
            for part in content if isinstance(content, list) else [content]:
                inside = self._keys(part)
                if role != "assistant":
                    _refuse_training(inside, name, role)
                if inside.get("type") == "tool_result":
                    answer = {"role": "tool", "content": inside.get("content", "")}
                    results += self._turn(
                        answer | {"tool_call_id": inside.get("tool_use_id")}, name
                    )
                elif inside.get("type") not in CALL_TYPES:
                    passages.append(_passage(inside, part, name))
                elif weight_of(inside) == 1:
                    calls.append(inside.get("value", inside))
                else:
                    raise _weighted_call(name)
        if role == "assistant":
            passages = self._with_thought_apart(passages, name)
        else:
            _refuse_training(keys, name, role)
        other = {key: value for key, value in keys.items() if key not in WEIGHTS}
        read = tuple(_call(self._keys(call), name) for call in calls)
        turn = Turn(role, tuple(passages), read, result, weight_of(keys), other)
        return results if results and not passages and not calls else [*results, turn]

    def _with_thought_apart(self, passages: list[Passage], name: str) -> list[Passage]:
        is_ignored = "reasoning" in self.ignored
        if not (self.splits_thought or is_ignored):
            return passages
        apart: list[Passage] = []
        for one in passages:
            is_opening = not any(not other.is_reasoning and other.text for other in apart)
            thought, rest = split_thought(one.text) if is_opening else (None, one.text)
            # Some files hold the reasoning both under its key and in the text.
            if thought is not None and all(thought.strip() != each.text.strip() for each in apart):
                apart.append(Passage(thought.strip(), is_reasoning=True, weight=one.weight))
            apart.append(replace(one, text=rest))
        said = "".join(one.text for one in apart if not one.is_reasoning).lstrip()
        if said.startswith(START_OF_THOUGHT) and END_OF_THOUGHT not in said:
            raise ValueError(
                f"{name} has {START_OF_THOUGHT} and no {END_OF_THOUGHT}, so it was cut off before "
                "its answer. Fix or remove this record."
            )
        return [one for one in apart if not (one.is_reasoning and is_ignored)]


def split_thought(text: str) -> tuple[str | None, str]:
    """The reasoning that a text opens with, if any, and the rest.

    A model whose prompt ends in the first tag writes only the second.

    >>> split_thought("<think>a</think> b"), split_thought("a\\n</think>b")
    (('a', 'b'), ('a\\n', 'b'))
    >>> split_thought("The tag </think> ends it.")
    (None, 'The tag </think> ends it.')
    """
    thought, end, rest = text.partition(END_OF_THOUGHT)
    before, start, within = thought.partition(START_OF_THOUGHT)
    if end and start and not before.strip():
        return within, rest.lstrip()
    is_spoken_of = thought.endswith((*" `'\"(",)) and not rest.startswith("\n")
    if end and not start and not is_spoken_of:
        return thought, rest.lstrip()
    return None, text


def holds_turns(text: str) -> bool:
    """Whether a text spells out turns, as a table's cell does, and is not just any JSON.

    >>> holds_turns("[{'content': '{}', 'role': 'user'}]"), holds_turns('[{"role": "admin"}]')
    (True, False)
    """
    if not (opening := re.match(r"\s*(\[\s*)?\{", text)):
        return False
    keys = set(re.findall(r"""["'](role|content|tool_calls|from|value)["']\s*:""", text))
    is_answer = re.search(r"""["'](role|from)["']\s*:\s*["'](assistant|gpt)["']""", text)
    pairs = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    if isinstance(value := parsed(text), list):
        keys &= set(value[0])
    elif isinstance(value, dict):
        keys &= set(value)
    return any(pair <= keys for pair in pairs) and bool(opening[1] or is_answer)


def _refuse_training(keys: Mapping[str, Any], name: str, role: str) -> None:
    if (key := next((key for key in WEIGHTS if is_given(keys.get(key))), None)) and weight_of(keys):
        raise ValueError(
            f"{name} ({role}) has {key!r} set to {keys[key]!r}, and only the assistant's turns can "
            f"be trained on. Set it to 0 there, or pass --ignore {key}."
        )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value := parsed(value), list) else [value] * bool(value)


def _are_parts(content: Any) -> bool:
    """A tool may also return records that merely have a field called `text` or `type`."""

    def is_part(part: Any) -> bool:
        keys = {key for key in part if part[key] is not None} if isinstance(part, dict) else set()
        if "type" in keys and part["type"] in TEXT_TYPES:
            return "text" in keys and keys <= PART_KEYS
        media = ("image", "image_url", "input_image", "audio", "input_audio")
        return "type" in keys and part["type"] in media and bool(keys & MEDIA_KEYS)

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def _passage(keys: dict[str, Any], given: Any, name: str) -> Passage:
    kind = keys.get("type", "text")
    holders = [
        key for key in ("text", "value", "content", "refusal", *REASONING_KEYS) if key in keys
    ]
    if kind not in (*TEXT_TYPES, "refusal", *REASONING_KEYS) or not (
        holders and isinstance(keys[holders[0]], str)
    ):
        raise ValueError(
            f"the content of {name} has {repr(given)[:60]}, and only text can be tokenised. Fix or "
            "remove this record."
        )
    refuse_unread(keys, holders[0].__eq__, f"a part of {name}")
    return Passage(keys[holders[0]], kind in REASONING_KEYS, weight_of(keys))


def _call(keys: dict[str, Any], name: str) -> Call:
    function = parsed(keys.pop("function", keys))
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(
            f"{name} has a tool call that is no JSON object with a 'name'. Fix or remove this "
            "record."
        )
    if weight_of(keys) != 1:
        raise _weighted_call(name)
    holders = ("arguments", "parameters", "input", "args")
    arguments = next((function[key] for key in holders if function.get(key) is not None), None)
    if arguments is None and any(isinstance(parsed(one), dict) for one in function.values()):
        raise ValueError(
            f"{name} has a tool call with the keys {list(function)}, and its arguments should be "
            "under 'arguments'. Fix or remove this record."
        )
    while isinstance(arguments, str) and re.match(r'\s*("\s*\{|null)', arguments):  # Encoded twice.
        try:
            arguments = json.loads(arguments)
        except ValueError:
            break
    is_blank = arguments is None or (isinstance(arguments, str) and not arguments.strip())
    refuse_unread(keys, holders.__contains__, f"a tool call of {name}")
    other = {key: value for key, value in keys.items() if key not in ("type", "name", *holders)}
    return Call(function["name"], {} if is_blank else parsed(arguments), other)


def _weighted_call(name: str) -> ValueError:
    return ValueError(f"{name} has a weight or a flag on one tool call. Put it on the whole turn.")


def after_prompt(prompt: list[Turn], turns: list[Turn]) -> tuple[list[Turn], int]:
    """Put a prompt before a conversation, unless the conversation repeats it, as many do.

    Returns all the turns, and how many of them are the prompt.
    """
    if not prompt or not turns or turns[0].role == "assistant":
        return prompt + turns, len(prompt)
    asked, said = ([(one.role, one.text, one.calls) for one in each] for each in (prompt, turns))
    if all(one in said for one in asked):
        start = said.index(asked[0])  # A system turn may come first.
        is_opening = said[start : start + len(asked)] == asked and start <= 1
        return turns, start + len(prompt) if is_opening else 0
    if prompt[-1].role == "user" and turns[0].role in ("system", "user"):
        raise ValueError(
            "the conversation has a start of its own, which is not the prompt. Leave out "
            "--prompt, or fix or remove this record."
        )
    return prompt + turns, len(prompt)


def results_in_order(turns: list[Turn]) -> list[Turn]:
    """Put the results of parallel calls in the calls' order, which is all that most templates show.

    Calls that ran side by side are often logged as they finish.
    """
    turns = list(turns)
    for start, turn in enumerate(turns, 1):
        ids = [call.other.get("id") for call in turn.calls]
        results = turns[start : start + len(ids)]
        answered = [result.other.get("tool_call_id") for result in results]
        if all(ids) and all(ids.count(one) == answered.count(one) == 1 for one in ids):
            turns[start : start + len(ids)] = [results[answered.index(one)] for one in ids]
    return turns


def count_shared(conversations: Sequence[list[Turn]]) -> int:
    """How many turns all the conversations start with. A last turn never counts as shared."""
    rows = list(zip(*conversations, strict=False))[:-1]
    return next((n for n, row in enumerate(rows) if row.count(row[0]) < len(row)), len(rows))
