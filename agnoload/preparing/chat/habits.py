"""What a chat template writes around an answer, learnt by rendering a trial conversation."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from agnoload.preparing.chat.template import START, ChatTemplate


@dataclass(frozen=True)
class Habits:
    """The examples are from ChatML, which writes "<|im_start|>assistant\\nHello<|im_end|>\\n".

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


def count_common(one: str, other: str) -> int:
    """How many characters two texts start with in common.

    >>> count_common("<think>", "<tool>")
    2
    """
    if other.startswith(one):
        return len(one)
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
