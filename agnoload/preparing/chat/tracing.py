"""Rendering a conversation, with proof that the template lost nothing.

A template passes over what it does not know, and says nothing. So the conversation is rendered
twice: as it is, and with a numbered mark in each text, call, argument and tool. The marks that
come out show what was kept, how often, and where.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import accumulate, product
from typing import Any, NamedTuple

from agnoload.preparing.chat.conversation import REASONING_KEYS, Passage, Turn
from agnoload.preparing.chat.template import ChatTemplate, Message

Variables = Mapping[str, Any]
"""What a record gives the template besides its turns, such as its `tools`."""

END_OF_THOUGHT = "</think>"
# Templates trim a text and look for tags at its ends, so the marks go inside those.
PADDING = re.compile(r"(?:\s|<[^<>\s]*>)*")
PADDING_REVERSED = re.compile(r"(?:\s|>[^<>\s]*<)*")


class Form(NamedTuple):
    """One way to hand turns to a template. Templates differ in which they understand."""

    parts: bool = False  # Content is a list of typed parts.
    inline_reasoning: bool = False  # Reasoning stands in the content, between think tags.
    results_as_text: bool = False
    arguments_as_text: bool = False

    def message(self, turn: Turn) -> Message:
        content: Any = turn.text
        message = {"role": turn.role, **turn.other}
        if turn.reasoning and self.inline_reasoning:
            content = f"<think>\n{turn.reasoning}\n{END_OF_THOUGHT}\n\n{content}"
        elif turn.reasoning:
            message |= dict.fromkeys(REASONING_KEYS, turn.reasoning)
        if turn.result is not None:
            content = _json(turn.result) if self.results_as_text else turn.result
        if self.parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        for call in turn.calls:
            is_encoded = self.arguments_as_text and not isinstance(call.arguments, str)
            arguments = _json(call.arguments) if is_encoded else call.arguments
            function = {"name": call.name, "arguments": arguments}
            entry = {**call.other, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message | {"content": content}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Mark(NamedTuple):
    """What a mark stands in: `what` of the turn with the index `turn`, or of the record if -1."""

    turn: int
    what: str
    is_once: bool = True  # Names and results may well be repeated, in a header for example.


class Weighted(NamedTuple):
    """A passage with a weight of its own: its first and last mark, and its text outside them."""

    first: int
    last: int
    before: str
    after: str
    weight: float


class LostError(ValueError):
    """The template renders a conversation, but not all of it."""


class Trace:
    """A conversation in one form, as `text` and as `marked`, which has the marks in it.

    Attributes:
        marks: What each mark stands in, by its number.
        places: Where in `marked` each mark that came out first stands, in order.
        weighted: For each turn, the passages that have a weight of their own.
    """

    def __init__(
        self, template: ChatTemplate, form: Form, turns: Sequence[Turn], variables: Variables
    ) -> None:
        self.template, self.form, self.turns = template, form, turns
        self.text = template.render(list(map(form.message, turns)), variables)
        self._stem = "qz"  # Letters and digits come through every kind of escaping.
        while re.search(rf"{self._stem}\d", self.text, re.IGNORECASE):
            self._stem += "j"
        self.pattern = re.compile(rf"{self._stem}(\d+)q", re.IGNORECASE)
        self.marks: list[Mark] = []
        self.weighted: dict[int, list[Weighted]] = {}
        self.messages = [form.message(self._marked(*each)) for each in enumerate(turns)]
        self.variables = dict(variables)
        for key in ("tools", "documents"):
            if variables.get(key):
                self.variables[key] = [self._named(one, key) for one in variables[key]]
        self.marked = template.render(self.messages, self.variables)
        self._found = list(self.pattern.finditer(self.marked))
        self._starts = [found.start() for found in self._found]
        self._skipped = [0, *accumulate(len(found[0]) for found in self._found)]
        self.places = self.places_in(self.marked)
        self._blocks = _alike(self.pattern.sub("", self.marked), self.text)

    @classmethod
    def of(
        cls,
        template: ChatTemplate,
        turns: Sequence[Turn],
        variables: Variables,
        trained: Sequence[int],
        *,
        parts: bool,
    ) -> "Trace":
        """The conversation in the first form of which the template loses nothing."""
        thinks = "think" in template.words and any(turn.reasoning for turn in turns)
        has_results = any(turn.result is not None for turn in turns)
        choices = (thinks, has_results, any(turn.calls for turn in turns))
        errors = []
        for choice in product(*([False, True][: 1 + matters] for matters in choices)):
            try:
                trace = cls(template, Form(parts, *choice), turns, variables)
                trace._check_encoding()
                trace._check_nothing_is_lost(set(trained))
                return trace
            except ValueError as error:
                errors.append(error)
        raise next((error for error in errors if isinstance(error, LostError)), errors[0])

    def render(self, count: int, *more: Message, **options: Any) -> str:
        """The first `count` turns, with their marks."""
        return self.template.render([*self.messages[:count], *more], self.variables, **options)

    def places_in(self, marked: str) -> dict[int, tuple[int, int]]:
        places: dict[int, tuple[int, int]] = {}
        for found in self.pattern.finditer(marked):
            places.setdefault(int(found[1]), found.span())
        return places

    def in_text(self, place: int) -> int | None:
        """Where a place in `marked` is in `text`. None if the marks changed the rendering there."""
        place -= self._skipped[bisect_left(self._starts, place)]
        inside = (to + place - at for at, to, size in self._blocks if at <= place <= at + size)
        return next(inside, None)

    def _mark(self, mark: Mark) -> str:
        self.marks.append(mark)
        return f"{self._stem}{len(self.marks) - 1}q"

    def _around(self, text: str, mark: Mark) -> str:
        start, stop = _core(text)
        if start == stop:
            return text
        return text[:start] + self._mark(mark) + text[start:stop] + self._mark(mark) + text[stop:]

    def _within(self, value: Any, mark: Mark) -> Any:
        """A JSON value with marks in its texts, and in the key of each number, flag or null."""
        if isinstance(value, dict):
            return {
                key if isinstance(item, str | list | dict) else key + self._mark(mark): (
                    self._within(item, mark)
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._within(item, mark) for item in value]
        return self._around(value, mark) if isinstance(value, str) else value

    def _named(self, entry: Any, what: str) -> Any:
        """A tool with a mark in its name, or a document with one in its text."""
        if not isinstance(entry, dict):
            return self._within(entry, Mark(-1, what, is_once=False))
        key = next((key for key in ("function", "text", "name") if key in entry), None)
        return entry if key is None else entry | {key: self._named(entry[key], what)}

    def _marked(self, index: int, turn: Turn) -> Turn:
        passages = []
        for passage in turn.passages:
            first = len(self.marks)
            passages.append(replace(passage, text=self._passage(index, turn, passage)))
            if passage.weight != 1 and len(self.marks) > first:
                start, stop = _core(passage.text)
                outside = passage.text[:start], passage.text[stop:]
                entry = Weighted(first, len(self.marks) - 1, *outside, passage.weight)
                self.weighted.setdefault(index, []).append(entry)
        calls = tuple(
            replace(
                call,
                name=call.name + self._mark(Mark(index, "tool_calls", is_once=False)),
                arguments=self._within(call.arguments, Mark(index, "arguments")),
            )
            for call in turn.calls
        )
        result = self._within(turn.result, Mark(index, "content", is_once=False))
        return replace(turn, passages=tuple(passages), calls=calls, result=result)

    def _passage(self, index: int, turn: Turn, passage: Passage) -> str:
        reasoning, content = Mark(index, "reasoning"), Mark(index, "content")
        if passage.is_reasoning or turn.role != "assistant":
            return self._around(passage.text, reasoning if passage.is_reasoning else content)
        thought, end, said = passage.text.rpartition(END_OF_THOUGHT)
        if not PADDING.fullmatch(thought):
            thought = self._around(thought, reasoning)
        return thought + end + self._around(said, content)

    def _check_encoding(self) -> None:
        """Refuse JSON that came out as Python prints it, and arguments that are encoded twice."""
        for index, turn in enumerate(self.turns):
            for value in filter(None, [turn.result, *(call.arguments for call in turn.calls)]):
                if not isinstance(value, dict | list):
                    continue
                is_result = value is turn.result
                if self.form.results_as_text if is_result else self.form.arguments_as_text:
                    is_wrong = not is_result and _json(_json(value)) in self.text
                else:
                    is_said = any(repr(value) in other.text for other in self.turns)
                    is_wrong = repr(value) != _json(value) and repr(value) in self.text
                    is_wrong &= not is_said
                if is_wrong:
                    raise ValueError(
                        f"the chat template does not write the JSON of turn {index + 1} as JSON. "
                        "Pass a template that does with --chat-template."
                    )

    def _check_nothing_is_lost(self, trained: set[int]) -> None:
        counts = Counter(int(found[1]) for found in self._found)
        for number, mark in enumerate(self.marks):
            if counts[number] == 1 or (counts[number] and not mark.is_once):
                continue
            is_thought = mark.what == "reasoning" and not counts[number]
            if is_thought and (mark.turn not in trained or self._is_forgotten(number)):
                continue
            what, way_out = f"the {mark.what}", "or remove this record"
            if mark.turn < 0:
                way_out = f"or train without them with --ignore {mark.what}"
            else:
                what += f" of turn {mark.turn + 1} ({self.turns[mark.turn].role})"
                if is_thought and self.turns[mark.turn].reasoning:
                    way_out = "or train without it with --ignore and the name of its key"
            raise LostError(
                f"the chat template {'repeats' if counts[number] else 'leaves out'} {what}. Pass "
                f"a template that renders it once with --chat-template, {way_out}."
            )

    def _is_forgotten(self, number: int) -> bool:
        """Whether reasoning is gone only because the conversation has moved on."""
        index = self.marks[number].turn
        later = {turn.role for turn in self.turns[index + 1 :]}
        if "assistant" in later:
            with suppress(ValueError):
                return "user" in later or number in self.places_in(self.render(index + 1))
        return False


def _core(text: str) -> tuple[int, int]:
    """Where a text starts and stops, without the white space and tags at its ends.

    >>> _core(" <b>Hi</b>"), _core(" <image>"), _core(" ")
    ((4, 6), (1, 8), (1, 1))
    """
    start = next(PADDING.finditer(text)).end()
    stop = len(text) - next(PADDING_REVERSED.finditer(text[::-1])).end()
    if start >= stop:
        start = len(text) - len(text.lstrip())
        stop = start + len(text.strip())
    return start, stop


def _alike(one: str, other: str) -> list[tuple[int, int, int]]:
    """The runs that two texts share: where each is in the one and in the other, and its size."""
    if one == other:
        return [(0, 0, len(one))]
    words = [re.findall(r"\w+|\W", text) for text in (one, other)]
    here, there = ([0, *accumulate(map(len, some))] for some in words)
    blocks = SequenceMatcher(None, words[0], words[1]).get_matching_blocks()
    return [(here[a], there[b], here[a + size] - here[a]) for a, b, size in blocks]
