"""Rendering a conversation, with proof that the template lost nothing.

A template passes over what it does not know, and says nothing. So the conversation is rendered
twice: as it is, and with a numbered mark in each text, call, argument and tool. The marks that
come out show what was kept, how often, and where.
"""

import os
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Any, NamedTuple

from agnoload.preparing.chat.conversation import END_OF_THOUGHT, Passage, Turn, split_thought
from agnoload.preparing.chat.forms import Form, Variables, as_json
from agnoload.preparing.chat.template import ChatTemplate, Message

Run = tuple[int, int, int]
"""A run that two texts share: where it is in the one and in the other, and its size."""

# Templates trim a text and look for tags at its ends, so the marks go inside those.
PADDING = re.compile(r"(?:\s|<[^<>\s]*>)*")
PADDING_REVERSED = re.compile(r"(?:\s|>[^<>\s]*<)*")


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
        variables = form.variables(turns, variables)
        self.text = template.render(list(map(form.message, turns)), variables)
        # Letters and digits come through every kind of escaping, and a 0 keeps keys in order.
        self._stem = "0qz"
        while re.search(rf"{self._stem}\d", self.text, re.IGNORECASE):
            self._stem += "j"
        self.pattern = re.compile(rf"{self._stem}(\d+)q", re.IGNORECASE)
        self.marks: list[Mark] = []
        self._forgets: set[tuple[object, ...]] = set()
        self.weighted: dict[int, list[Weighted]] = {}
        self.messages = [form.message(self._marked(*each)) for each in enumerate(turns)]
        self.variables = variables
        for key in ("tools", "documents"):
            if variables.get(key):
                self.variables[key] = [self._named(one, key) for one in variables[key]]
        self.marked = template.render(self.messages, self.variables)
        self._found = list(self.pattern.finditer(self.marked))
        self._starts = [found.start() for found in self._found]
        self._skipped = [0, *accumulate(len(found[0]) for found in self._found)]
        self.places = self.places_in(self.marked)
        self._blocks = list(_alike(self.pattern.split(self.marked)[::2], self.text))

    @classmethod
    def of(
        cls,
        template: ChatTemplate,
        form: Form,
        turns: Sequence[Turn],
        variables: Variables,
        trained: Sequence[int],
    ) -> "Trace":
        """The conversation in the first variant of a form of which the template loses nothing."""
        errors: dict[object, list[ValueError]] = {}
        for variant in form.variants(turns, variables):
            try:
                trace = cls(template, variant, turns, variables)
                trace._check_encoding()
                trace._check_nothing_is_lost(set(trained))
                return trace
            except ValueError as error:
                errors.setdefault((variant.wraps_tools, variant.usual_roles), []).append(error)
        # Tools and roles are not to blame where they are as most templates take them.
        *_, usual = errors.values()
        raise next((error for error in usual if isinstance(error, LostError)), usual[0])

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
        """A JSON value with marks in its texts, and in the key of each item that has none."""
        if isinstance(value, dict):
            marked = {}
            for key, item in value.items():
                count, inner = len(self.marks), self._within(item, mark)
                marked[key if len(self.marks) > count else key + self._mark(mark)] = inner
            return marked
        if isinstance(value, list):
            return [self._within(item, mark) for item in value]
        return self._around(value, mark) if isinstance(value, str) else value

    def _named(self, entry: Any, what: str) -> Any:
        """A tool with marks in its name and descriptions, or a document with them in its text."""
        if not isinstance(entry, dict):
            return self._within(entry, Mark(-1, what, is_once=False))
        key = next((key for key in ("function", "text", "name") if key in entry), None)
        entry = entry if key is None else entry | {key: self._named(entry[key], what)}
        return self._described(entry) if key == "name" and what == "tools" else entry

    def _described(self, tool: dict[str, Any]) -> dict[str, Any]:
        """A template that knows only JSON Schema passes over parameters given in another way."""
        tool = deepcopy(tool)
        parameters = tool.get("parameters")
        if isinstance(parameters, dict):
            parameters = parameters.get("properties", parameters)
        listed = parameters.values() if isinstance(parameters, dict) else parameters
        for one in [tool, *(listed if isinstance(listed, Iterable) else ())]:
            if isinstance(one, dict) and isinstance(one.get("description"), str):
                mark = Mark(-1, "description", is_once=False)
                one["description"] = self._around(one["description"], mark)
        return tool

    def _marked(self, index: int, turn: Turn) -> Turn:
        passages, count = [], len(self.marks)
        for passage in turn.passages:
            first = len(self.marks)
            passages.append(replace(passage, text=self._passage(index, turn, passage)))
            if passage.weight != 1 and len(self.marks) > first:
                start, stop = _core(passage.text)
                outside = passage.text[:start], passage.text[stop:]
                entry = Weighted(first, len(self.marks) - 1, *outside, passage.weight)
                self.weighted.setdefault(index, []).append(entry)
        content = Mark(index, "content")
        if turn.role == "assistant" and not turn.calls and content not in self.marks[count:]:
            passages.append(Passage(self._mark(content)))  # A blank answer has its place too.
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
        # Templates cut a text at this tag, also where it is only spoken of.
        first, *rest = passage.text.split(END_OF_THOUGHT)
        is_thought = split_thought(passage.text)[0] is not None
        if not (is_thought and PADDING.fullmatch(first)):
            first = self._around(first, reasoning if is_thought else content)
        return END_OF_THOUGHT.join([first, *(self._around(one, content) for one in rest)])

    def _check_encoding(self) -> None:
        """Refuse JSON that came out as Python prints it, and arguments that are encoded twice."""
        for index, turn in enumerate(self.turns):
            for value in filter(None, [turn.result, *(call.arguments for call in turn.calls)]):
                is_result = value is turn.result
                if isinstance(value, str):  # Broken JSON must not be encoded again.
                    is_wrong = value.lstrip().startswith("{") and as_json(value) in self.text
                elif not isinstance(value, dict | list):
                    continue
                elif self.form.results_as_text if is_result else self.form.arguments_as_text:
                    is_wrong = not is_result and as_json(as_json(value)) in self.text
                else:
                    is_said = any(repr(value) in other.text for other in self.turns)
                    is_wrong = repr(value) != as_json(value) and repr(value) in self.text
                    is_wrong &= not is_said
                if is_wrong:
                    raise ValueError(
                        f"the chat template does not write the JSON of turn {index + 1} as JSON. "
                        "Fix it if it is broken, or pass a template that does with --chat-template."
                    )

    def _check_nothing_is_lost(self, trained: set[int]) -> None:
        counts = Counter(int(found[1]) for found in self._found)
        for number, mark in enumerate(self.marks):
            if counts[number] == 1 or (counts[number] and not mark.is_once):
                continue
            is_thought = mark.what == "reasoning"
            if not counts[number] and self._is_forgotten(number, trained):
                continue
            what, way_out = f"the {mark.what}", "or remove this record"
            if is_thought or mark.turn < 0:
                way_out = f"or train without {what} with --ignore {mark.what}"
            if mark.what == "description":
                what = "the description of a tool or of one of its parameters"
                way_out = "or give the tool's 'parameters' as a JSON Schema with 'properties'"
            if mark.turn >= 0:
                role = self.turns[mark.turn].role
                what += f" of turn {mark.turn + 1} ({role})"
                if role in ("system", "developer"):
                    way_out = "or move that text into the first question"
            raise LostError(
                f"the chat template {'repeats' if counts[number] else 'leaves out'} {what}. Pass "
                f"a template that renders it once with --chat-template, {way_out}."
            )

    def _is_forgotten(self, number: int, trained: set[int]) -> bool:
        """Whether reasoning is gone only because the conversation has moved on.

        Some templates take what is said before a call for reasoning, and forget that too.
        """
        index, what, _ = self.marks[number]
        later = {turn.role for turn in self.turns[index + 1 :]}
        if what == "reasoning" and (index not in trained or {"user", "assistant"} <= later):
            return True
        turn = self.turns[index]
        if "assistant" not in later or not (
            what == "reasoning" or (what == "content" and turn.calls)
        ):
            return False
        # Like turns are written alike, unless the template itself cuts their text at the tags.
        habit = what, turn.shape, index if END_OF_THOUGHT in turn.text else None
        if habit not in self._forgets:
            with suppress(ValueError):
                shown = self.places_in(self.render(index + 1))
                own = (n for n, mark in enumerate(self.marks) if mark[:2] == (index, what))
                if all(n in shown for n in own):
                    self._forgets.add(habit)
        return habit in self._forgets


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


def _alike(pieces: list[str], other: str) -> Iterator[Run]:
    """The runs that a text, given as its pieces between marks, shares with another, in order.

    They differ only where the marks steered the template. The pieces that each text has once
    are paired first, and then what lies between them is compared.
    """
    one, here, there = "".join(pieces), 0, 0
    if one != other:
        for piece, at in zip(pieces, accumulate(map(len, pieces), initial=0), strict=False):
            is_anchor = len(piece) > 8 and one.count(piece) == other.count(piece) == 1
            if is_anchor and (to := other.find(piece, there)) >= 0:
                yield from _compared(one[here:at], other[there:to], here, there)
                yield at, to, len(piece)
                here, there = at + len(piece), to + len(piece)
    yield from _compared(one[here:], other[there:], here, there)


def _compared(one: str, other: str, here: int, there: int) -> Iterator[Run]:
    """The runs that two texts share, which start at `here` and at `there`.

    It goes from left to right, since the longest run may pair one turn with another that is alike.
    """
    while True:
        size = count_common(one, other)
        yield here, there, size
        if size == len(one) == len(other):
            return
        one, other, here, there = one[size:], other[size:], here + size, there + size
        a, b = _next_alike(one, other)
        words = [re.findall(r"\w+|\W", text) for text in (one[:a], other[:b])]
        ats = list(accumulate(map(len, words[0]), initial=here))
        tos = list(accumulate(map(len, words[1]), initial=there))
        for m, n, count in SequenceMatcher(None, words[0], words[1]).get_matching_blocks():
            yield ats[m], tos[n], ats[m + count] - ats[m]
        one, other, here, there = one[a:], other[b:], here + a, there + b


def _next_alike(one: str, other: str, size: int = 24, reach: int = 64) -> tuple[int, int]:
    """The nearest places from which two texts agree for `size` characters, or to their ends."""
    places = {other[b : b + size]: b for b in range(min(reach, len(other)), -1, -1)}
    pairs = ((a, places.get(one[a : a + size])) for a in range(min(reach, len(one)) + 1))
    found = [(a, b) for a, b in pairs if b is not None]
    if found:
        return min(found, key=sum)
    # Mistral writes the tools before each question that equals the last, which marks prevent.
    if 0 < (b := other.find(one[:size])) <= len(other) - len(one):
        return 0, b
    return _next_alike(one, other, size, 4 * reach)


def count_common(one: str, other: str) -> int:
    """How many characters two texts start with in common.

    >>> count_common("<think>", "<tool>")
    2
    """
    if other.startswith(one):
        return len(one)
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
