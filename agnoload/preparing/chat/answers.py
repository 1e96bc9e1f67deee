"""What the model must generate: where the assistant's turns stand in a rendered conversation.

A turn starts where the generation prompt ends, and stops after the token that ends it. Both are
found by rendering the conversation only that far, and comparing what follows the last mark there
with what follows the same mark in the whole. So it is no matter how a template rewrites or moves
what comes before that mark.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Self

from agnoload.preparing.chat.conversation import Turn
from agnoload.preparing.chat.forms import Form, Variables
from agnoload.preparing.chat.template import ChatTemplate
from agnoload.preparing.chat.tracing import Trace, count_common
from agnoload.preparing.texts import MaskedText

# Unicode keeps this code point for use inside a program, so texts are not meant to have it.
STAND_IN = "\ufdd0"
_DIGITS_ALIKE = str.maketrans("123456789", "0" * 9)


@dataclass(frozen=True)
class Delimiters:
    """What a chat template writes around an answer, learnt by rendering a trial conversation.

    The examples are from ChatML, which writes "<|im_start|>assistant\\nHello<|im_end|>\\n".

    Attributes:
        token: Matches any of the tokeniser's added tokens.
        parts: Whether the template needs each content as a list of parts.
        prompt: What is added to ask for an answer, as "<|im_start|>assistant\\n". It may be empty.
        ending: What ends the last answer, as "<|im_end|>". Without added tokens, this is plain
            text. It is None if the template takes no trial.
        after_ending: What follows that ending, as "\\n".
    """

    token: re.Pattern[str]
    parts: bool = False
    prompt: str = ""
    ending: str | None = None
    after_ending: str = ""

    @classmethod
    def of(cls, template: ChatTemplate, added_tokens: Iterable[str]) -> Self:
        names = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        token = re.compile("|".join(map(re.escape, names)) or "(?!)")
        said = [("system", "!"), ("user", "qz?"), ("assistant", STAND_IN), ("user", "?")]
        for parts, first in product([False, True], [1, 0]):  # Some insist on a system turn.
            trial = [Form(parts).message(Turn.saying(*each)) for each in said[first:]]
            with suppress(ValueError):
                asked = template.render(trial[:-2], {}, add_generation_prompt=True)
                prompt = asked[count_common(asked, template.render(trial[:-2], {})) :]
                _, is_there, last = template.render(trial[:-1], {}).partition(STAND_IN)
                earlier = template.render(trial, {}).partition(STAND_IN)[2]
                if is_there and "qz?" in asked and "'qz?'" not in asked:
                    ending, end = last.rstrip() or last, token.search(last)
                    # It may take several tokens to end a turn.
                    if end and (token.sub("", last).strip() or not earlier.startswith(ending)):
                        ending = last[: end.end()]
                    return cls(token, parts, prompt, ending, last[len(ending) :])
        return cls(token)

    @property
    def is_open(self) -> bool:
        """Whether nothing ends an answer until another turn follows it."""
        return self.ending is not None and not self.ending.strip()


class AnswerFinder:
    """Renders conversations with one template, and finds the assistant's turns in the text."""

    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str]) -> None:
        self.template = template
        self.delimiters = Delimiters.of(template, added_tokens)
        self.form = Form.of(template, parts=self.delimiters.parts)
        self._cuts: dict[tuple[object, ...], int] = {}

    def __call__(
        self, turns: Sequence[Turn], weights: Mapping[int, float], variables: Variables
    ) -> MaskedText:
        """Render a conversation. `weights` has the index of each turn that is trained on."""
        if not turns:
            return MaskedText.of("", [])
        trace = Trace.of(self.template, self.form, turns, variables, list(weights))
        order = list(trace.places)
        ranks: dict[int, list[int]] = {}
        for rank, number in enumerate(order):
            ranks.setdefault(trace.marks[number].turn, []).append(rank)
        spans: list[tuple[int, int, float]] = []
        for index, weight in weights.items():
            self._refuse_second_ending(turns[index], index)
            own = ranks[index]
            # These are the places of its marks, and of the nearest on either side.
            around = range(own[0] - 1, own[-1] + 2)
            near = [trace.places[order[n]] if 0 <= n < len(order) else None for n in around]
            start, stop = self._edges(trace, index, near, is_alone=len(own) + 2 == len(near))
            if spans and start < spans[-1][1]:
                raise _not_found(index)
            spans += _weighted(trace, index, start, stop, weight)
        spans = [span for span in spans if span[2]]
        return MaskedText.of(trace.text, [span[:2] for span in spans], [span[2] for span in spans])

    def _refuse_second_ending(self, turn: Turn, index: int) -> None:
        ending = (self.delimiters.ending or "").strip()
        if self.delimiters.token.fullmatch(ending) and turn.text.rstrip().endswith(ending):
            raise ValueError(
                f"turn {index + 1} ends in {ending}, and the chat template adds a second. Remove "
                "it from the text."
            )

    def _edges(
        self, trace: Trace, index: int, near: list[tuple[int, int] | None], *, is_alone: bool
    ) -> tuple[int, int]:
        """Where a turn starts and stops in the text. No other turn's words may lie within it."""
        before, first, last, after = near[0], near[1], near[-2], near[-1]
        assert first and last
        head = before[1] if before else 0, first[0]
        tail = last[1], after[0] if after else len(trace.marked)
        start = self._cut(self._start, trace, index, head)
        stop = self._cut(self._stop, trace, index, tail)
        is_right = is_alone and head[0] <= start <= head[1] and tail[0] <= stop <= tail[1]
        begin, end = trace.in_text(start), trace.in_text(stop)
        if not is_right or begin is None or end is None or begin > end:
            raise _not_found(index)
        return begin, end

    def _cut(
        self, find: Callable[[Trace, int], int], trace: Trace, index: int, gap: tuple[int, int]
    ) -> int:
        """Find an edge in the gap between two marks. Between like turns, like gaps are cut alike.

        That spares most conversations every rendering but the two of their trace.
        """
        turns = trace.turns[max(index - 1, 0) : index + 2]
        if gap[1] - gap[0] > 1000:
            return find(trace, index)
        options = {key: value for key, value in trace.variables.items() if key != "tools"}
        # What the template writes first tells its mode, such as whether it asks for thought.
        opening = trace.marked[: next(iter(trace.places.values()))[0]]
        between = trace.marked[slice(*gap)].translate(_DIGITS_ALIKE)
        key = (find.__name__, opening, between, repr(options), *(turn.shape for turn in turns))
        if key not in self._cuts:
            if len(self._cuts) > 1000:
                self._cuts.clear()
            self._cuts[key] = find(trace, index) - gap[0]
        return gap[0] + self._cuts[key]

    def _start(self, trace: Trace, index: int) -> int:
        delimiters = self.delimiters
        asked = trace.render(index, add_generation_prompt=True) if index else ""
        at, rest = _after_last_mark(trace, asked)
        if not (index and delimiters.prompt):
            # With no generation prompt, the header is what stands before a plain answer.
            stand_in = trace.form.message(Turn.saying("assistant", STAND_IN))
            header = _after_last_mark(trace, trace.render(index, stand_in).rpartition(STAND_IN)[0])
            if header[1].rstrip() != rest.rstrip():
                at, rest = header
            if delimiters.prompt and delimiters.prompt in rest:
                rest = "".join(rest.rpartition(delimiters.prompt)[:2])
        count = count_common(rest, trace.marked[at : at + len(rest)])
        if count == len(rest):
            return at + count
        # The prompt may end in something that a stored answer lacks, such as "<think>". Then the
        # turn starts after the last added token or white space that the two have in common.
        breaks = re.finditer(rf"{delimiters.token.pattern}|\s", rest)
        return at + max((one.end() for one in breaks if one.end() <= count), default=0)

    def _stop(self, trace: Trace, index: int) -> int:
        delimiters, marked = self.delimiters, trace.marked
        through = marked if index + 1 == len(trace.turns) else trace.render(index + 1)
        at, rest = _after_last_mark(trace, through)
        rest = rest.removesuffix(delimiters.after_ending)
        rest = rest if delimiters.is_open else rest.rstrip()
        stop = at + count_common(rest, marked[at : at + len(rest)])
        if stop < at + len(rest):
            # The turn ends in another way once it is not the last.
            if delimiters.ending and marked[at:stop].rstrip().endswith(delimiters.ending):
                return at + len(marked[at:stop].rstrip())
            ends = (token.end() for token in delimiters.token.finditer(marked, at))
            if (end := next((end for end in ends if end > stop), None)) is None:
                raise _not_found(index)
            return end
        # Where an answer has no ending of its own, the token that comes next is what stops it.
        token = delimiters.token.search(marked, stop) if delimiters.is_open else None
        return token.end() if token and not marked[stop : token.start()].strip() else stop


def _after_last_mark(trace: Trace, part: str) -> tuple[int, str]:
    """Where the whole has the last mark of a part's rendering, and what the part has after it."""
    for number, (_, end) in reversed(trace.places_in(part).items()):
        if number in trace.places:
            return trace.places[number][1], part[end:]
    return 0, part


def _weighted(
    trace: Trace, index: int, start: int, stop: int, weight: float
) -> list[tuple[int, int, float]]:
    """A turn's span, cut where its passages have weights of their own."""
    spans, text = [], trace.text
    kept = [one for one in trace.weighted.get(index, []) if one.last in trace.places]
    for one in sorted(kept, key=lambda one: trace.places[one.last]):
        first = next(n for n in range(one.first, one.last + 1) if n in trace.places)
        begin, end = (trace.in_text(trace.places[n][0]) for n in (first, one.last))
        if begin is None or end is None:
            raise _not_found(index)
        begin -= count_common(one.before[::-1], text[start:begin][::-1])
        end += count_common(one.after, text[end:stop])
        spans += [(start, begin, weight)] * (start < begin) + [(begin, end, weight * one.weight)]
        start = end
    return spans + [(start, stop, weight)] * (start < stop or not spans)


def _not_found(index: int) -> ValueError:
    return ValueError(
        f"the chat template does not write turn {index + 1} in one piece after its generation "
        "prompt, so it is not clear what the model must generate. Pass a template that does with "
        "--chat-template, or remove this record."
    )
