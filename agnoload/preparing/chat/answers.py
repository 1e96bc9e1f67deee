"""Where the assistant's turns stand in a rendered conversation.

The text is always the template's own rendering of the whole conversation. A turn is found in it by
the first of three ways that works:

1. The template says so itself, with `{% generation %}` blocks.
2. Marks are put around what the assistant said, and come out of the template with nothing else
   changed. This needs one more rendering, and does not mind how the other turns are treated.
3. The turns before it are rendered alone, and turn out to be the start of the whole text. This
   also finds tool calls and reasoning, which templates write in ways of their own.

In each case the span goes on to the token that ends the turn, which the model must learn to write.
"""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from agnoload.preparing.chat.template import START, STOP, ChatTemplate
from agnoload.preparing.inputs.turns import Turn
from agnoload.preparing.texts import CharRange, MaskedText

log = logging.getLogger(__name__)

Extras = Mapping[str, Any]


@dataclass(frozen=True)
class Delimiters:
    """What a chat template writes around an answer, learnt by rendering a trial conversation.

    The examples are from ChatML, which writes "<|im_start|>assistant\\nHello<|im_end|>\\n".

    Attributes:
        token: Matches any of the tokeniser's added tokens.
        prompt: What is added to ask for an answer, as "<|im_start|>assistant\\n". It may be empty.
        endings: What ends the last answer, as "<|im_end|>", and then what ends an earlier one, if
            that differs. Without added tokens, this is plain text.
        ends_with_token: Whether an added token ends an answer, or that could not be told.
        after_ending: What follows the last answer's ending, as "\\n".
    """

    token: re.Pattern[str]
    prompt: str
    endings: tuple[str, ...]
    ends_with_token: bool
    after_ending: str

    @classmethod
    def of(cls, template: ChatTemplate, added_tokens: Iterable[str]) -> Self:
        names = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        token = re.compile("|".join(map(re.escape, names)) or "(?!)")
        prompt = last = earlier = ""
        is_known = False
        question = {"role": "user", "content": "?"}
        answer = {"role": "assistant", "content": START}
        for system in ([], [{"role": "system", "content": "!"}]):  # Some insist on one.
            with suppress(ValueError):
                asked = template.render([*system, question], {}, add_generation_prompt=True)
                prompt = asked[count_common(asked, template.render([*system, question], {})) :]
                last, earlier = (
                    template.render([*system, question, answer, *more], {}).partition(START)[2]
                    for more in ([], [question])
                )
                is_known = True
                break
        if not token.search(last):
            endings = [last.rstrip() or last]
        elif earlier.startswith(last.rstrip()) and not token.sub("", last).strip():
            endings = [last.rstrip()]  # It may take several tokens to end a turn.
        else:
            endings = [text[: end.end()] for text in (last, earlier) if (end := token.search(text))]
        return cls(
            token=token,
            prompt=prompt,
            endings=tuple(dict.fromkeys(endings)),
            ends_with_token=token.search(last) is not None or not is_known,
            after_ending=last[len(endings[0]) :],
        )


class AnswerFinder:
    """Renders conversations with one template, and finds the assistant's turns in the text."""

    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str]) -> None:
        self._render = template.render
        self._has_blocks = any("endgeneration" in source for source in template.sources.values())
        self._delimiters = Delimiters.of(template, added_tokens)
        self._warned_of: set[str] = set()

    def __call__(self, turns: list[Turn], trained: Sequence[int], extras: Extras) -> MaskedText:
        """Render a conversation, with a span for each turn whose index is in `trained`."""
        text = self._render(turns, extras) if turns else ""
        self._check_nothing_is_lost(turns, trained, extras, text)
        can_mark = bool(trained) and START not in text and STOP not in text
        if can_mark and (spans := self._by_blocks(turns, trained, extras, text)):
            return MaskedText.of(text, spans)
        simple = [index for index in trained if not _has_more_than_text(turns[index])]
        found = self._by_marks(turns, simple, extras, text) if can_mark and simple else {}
        spans = [found.get(n) or self._by_prefix(turns, n, extras, text) for n in trained]
        return MaskedText.of(text, spans)

    def _by_blocks(
        self, turns: list[Turn], trained: Sequence[int], extras: Extras, text: str
    ) -> list[CharRange] | None:
        def marked(count: int) -> str:
            return self._render(turns[:count], extras, mark_generation=True) if count else ""

        if not self._has_blocks or not (spans := _spans_in(marked(len(turns)), text)):
            return None
        if len(trained) < sum(turn["role"] == "assistant" for turn in turns):
            # A turn may have several blocks, so count those that come before it and with it.
            counts = [(marked(n).count(START), marked(n + 1).count(START)) for n in trained]
            spans = [span for first, stop in counts for span in spans[first:stop]]
        limits = [*(start for start, _ in spans[1:]), len(text)]
        return [
            (start, min(self._through_ending(text, start, stop) or stop, limit))
            for (start, stop), limit in zip(spans, limits, strict=False)
        ]

    def _by_marks(
        self, turns: list[Turn], trained: Sequence[int], extras: Extras, text: str
    ) -> dict[int, CharRange]:
        for is_trimmed in (False, True):  # Many templates strip the spaces around a content.
            changed = list(turns)
            for index in trained:
                content = turns[index]["content"].strip(None if is_trimmed else "")
                changed[index] = turns[index] | {"content": START + content + STOP}
            with suppress(ValueError):
                spans = _spans_in(self._render(changed, extras), text)
                found = [(a, end) for a, b in spans if (end := self._through_ending(text, b, b))]
                if len(found) == len(spans) == len(trained):
                    return dict(zip(trained, found, strict=True))
        return {}

    def _through_ending(self, text: str, start: int, stop: int) -> int | None:
        """Where the turn ends that fills `text[start:stop]`. None if no ending follows it."""
        delimiters, said = self._delimiters, text[start:stop].rstrip()
        if any(ending.strip() and said.endswith(ending.strip()) for ending in delimiters.endings):
            return stop
        for ending in delimiters.endings:
            if text.startswith(ending, stop):
                return stop + len(ending)
        token = delimiters.token.search(text, stop) if delimiters.ends_with_token else None
        return token.end() if token and not text[stop : token.start()].strip() else None

    def _by_prefix(self, turns: list[Turn], index: int, extras: Extras, text: str) -> CharRange:
        start = self._start_of(turns, index, extras, text)
        stop = start and self._stop_of(turns, index, extras, text, start)
        # Its last word must be there. What came before may be reasoning, which can be left out.
        last_word = "".join(turns[index].get("content", "").split()[-1:]).rpartition(">")[2]
        if not start or not stop or last_word not in text[start:stop]:
            raise ValueError(
                f"turn {index + 1} cannot be found in the rendered conversation, because the chat "
                "template rewrites earlier turns when later ones follow. Pass a copy of it with "
                "--chat-template, in which {% generation %} and {% endgeneration %} stand around "
                "what the assistant writes."
            )
        return start, stop

    def _start_of(self, turns: list[Turn], index: int, extras: Extras, text: str) -> int | None:
        if not (index and self._delimiters.prompt):
            stand_in = {"role": "assistant", "content": START}
            before = self._render([*turns[:index], stand_in], extras).rpartition(START)[0]
            return len(before) if text.startswith(before) else None
        asked = self._render(turns[:index], extras, add_generation_prompt=True)
        start = count_common(asked, text)
        if start == len(asked):
            return start
        # The prompt may end in something that a stored answer lacks, such as "<think>". Then the
        # turn starts after the last added token or white space that the two have in common.
        breaks = re.compile(rf"{self._delimiters.token.pattern}|\s")
        found = breaks.finditer(asked, max(len(asked) - len(self._delimiters.prompt), 0))
        return max((one.end() for one in found if one.end() <= start), default=None)

    def _stop_of(
        self, turns: list[Turn], index: int, extras: Extras, text: str, start: int
    ) -> int | None:
        delimiters = self._delimiters
        through = self._render(turns[: index + 1], extras).removesuffix(delimiters.after_ending)
        if text.startswith(through):
            return len(through)
        # The turn is written in another way once it is not the last, so look for its ending.
        if not all(delimiters.endings) or index + 1 == len(turns):
            return None
        ending = re.compile("|".join(map(re.escape, delimiters.endings)))
        num_within = len(ending.findall(turns[index].get("content", "")))
        found = next(islice(ending.finditer(text, start), num_within, None), None)
        # It must come before what the next turn says.
        changed = [*turns[: index + 1], {**turns[index + 1], "content": START}, *turns[index + 2 :]]
        limit = count_common(self._render(changed, extras), text)
        return found.end() if found and found.end() <= limit else None

    def _check_nothing_is_lost(
        self, turns: list[Turn], trained: Sequence[int], extras: Extras, text: str
    ) -> None:
        """A template passes over what it does not know, and says nothing."""

        def is_ignored(index: int, changes: Mapping[str, Any]) -> bool:
            changed = {k: v for k, v in {**turns[index], **changes}.items() if v is not None}
            with suppress(ValueError):
                return self._render([*turns[:index], changed, *turns[index + 1 :]], extras) == text
            return False

        for index, turn in enumerate(turns):
            lost = [key for key in _MORE_THAN_TEXT if turn.get(key)]
            lost = [key for key in lost if is_ignored(index, dict.fromkeys(_MORE_THAN_TEXT[key]))]
            content = str(turn.get("content", "")).strip()
            if content not in text and is_ignored(index, {"content": "?"}):
                lost.append("content")
            for key in lost:
                if index in trained and key != "reasoning_content":
                    raise ValueError(
                        f"the chat template leaves out the {key} of turn {index + 1}, so the "
                        "model would learn to say nothing there. Pass a template that renders it "
                        "with --chat-template, or remove this record."
                    )
                self._warn_once(f"the {key} of {turn['role']} turns")
        if extras.get("tools") and "the tools" not in self._warned_of:
            with suppress(ValueError):
                if self._render(turns, {**extras, "tools": None}) == text:
                    self._warn_once("the tools")

    def _warn_once(self, what: str) -> None:
        if what not in self._warned_of:
            self._warned_of.add(what)
            log.warning("The chat template leaves out %s, in one conversation or more.", what)


# What a turn can hold besides its content, each with all the keys under which it is offered.
_MORE_THAN_TEXT = {
    "tool_calls": ("tool_calls",),
    "function_call": ("function_call",),
    "reasoning_content": ("reasoning_content", "thinking", "reasoning"),
}


def _has_more_than_text(turn: Turn) -> bool:
    return any(turn.get(key) for key in _MORE_THAN_TEXT)


def _spans_in(marked: str, text: str) -> list[CharRange]:
    """The spans between the marks in `marked`. There are none unless the rest of it is `text`."""
    marks = list(re.finditer(f"[{START}{STOP}]", marked))
    is_paired = "".join(mark[0] for mark in marks) == (START + STOP) * (len(marks) // 2)
    if not is_paired or marked.replace(START, "").replace(STOP, "") != text:
        return []
    places = [mark.start() - number for number, mark in enumerate(marks)]
    return list(zip(places[::2], places[1::2], strict=True))


def count_common(one: str, other: str) -> int:
    """How many characters two texts start with in common.

    >>> count_common("<think>", "<tool>")
    2
    """
    if other.startswith(one):
        return len(one)
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
