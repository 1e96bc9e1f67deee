"""The ways to hand turns to a template, and which of them a template understands."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, Literal, NamedTuple, Self

from agnoload.preparing.chat.conversation import (
    END_OF_THOUGHT,
    REASONING_KEYS,
    START_OF_THOUGHT,
    Call,
    Passage,
    Turn,
)
from agnoload.preparing.chat.template import ChatTemplate, Message

Variables = Mapping[str, Any]
"""What a record gives the template besides its turns, such as its `tools`."""

# The usual names of the variable without which some templates write no reasoning.
THINKING_ON = {"enable_thinking": True, "thinking": True}
USUAL_ROLES = {"developer": "system", "ipython": "tool"}


class Form(NamedTuple):
    """One way to hand a conversation to a template."""

    parts: bool = False  # Content is a list of typed parts.
    null_content: bool = False  # A turn that only calls has the content None, and not "".
    # Reasoning is under a key, in a part, or in the text between tags. With None it is under a key
    # too, though the template did not write that of a plain answer.
    reasoning: Literal["key", "part", "tags"] | None = None
    needs_switch: bool = False  # A conversation with reasoning needs `THINKING_ON`.
    wraps_tools: bool = False  # Each tool is {"type": "function", "function": ...}.
    usual_roles: bool = False  # A developer's turn is the system's, and ipython's is a tool's.
    results_as_text: bool = False
    arguments_as_text: bool = False

    @classmethod
    def of(cls, template: ChatTemplate, *, parts: bool) -> Self:
        """Learn from trial conversations how a template takes reasoning and calls."""

        def answered(form: Form, turn: Turn) -> str:
            turns = [Turn.saying("user", "qz?"), turn]
            with suppress(ValueError):
                text = template.render(list(map(form.message, turns)), form.variables(turns, {}))
                return text.partition("qz?")[2]
            return ""

        form = cls(parts)
        call = Turn("assistant", calls=(Call("qz_call", {"a": "b"}, {"id": "qz1234567"}),))
        for arguments_as_text in (False, True):
            text = answered(
                cls(parts, null_content=True, arguments_as_text=arguments_as_text), call
            )
            if "qz_call" in text and "None" not in text and "null" not in text:
                form = cls(parts, null_content=True)
        thinks = Turn("assistant", (Passage("qz_thought", is_reasoning=True), Passage("qz!")))
        has_tags = any(END_OF_THOUGHT in source for source in template.sources.values())
        ways: tuple[Literal["key", "part", "tags"], ...] = ("key", "part", "tags")
        for way, switch in product(ways[: 2 + has_tags], (False, True)):
            trial = form._replace(reasoning=way, needs_switch=switch)
            before, is_there, after = answered(trial, thinks).partition("qz_thought")
            is_misplaced = END_OF_THOUGHT in before or before.count(START_OF_THOUGHT) > 1
            # A template that knows no parts prints the list.
            if is_there and "qz!" in after and not is_misplaced and after[0] not in "'\"":
                return trial
        return form

    def variants(self, turns: Sequence[Turn], variables: Variables) -> Iterator["Form"]:
        """This form, and then those that would hand over this conversation in another way."""
        matter = {
            "wraps_tools": any(map(_is_bare, variables.get("tools") or ())),
            "usual_roles": any(turn.role in USUAL_ROLES for turn in turns),
            "results_as_text": any(turn.result is not None for turn in turns),
            "arguments_as_text": any(turn.calls for turn in turns),
        }
        for choice in product(*([False, True][: 1 + matters] for matters in matter.values())):
            changes: dict[str, Any] = dict(zip(matter, choice, strict=True))
            yield self._replace(**changes)

    def variables(self, turns: Sequence[Turn], given: Variables) -> dict[str, Any]:
        is_on = self.needs_switch and any(turn.reasoning for turn in turns)
        variables = {**(THINKING_ON if is_on else {}), **given}
        if self.wraps_tools:
            tools = given["tools"]
            variables["tools"] = [as_tool(tool) if _is_bare(tool) else tool for tool in tools]
        return variables

    def message(self, turn: Turn) -> Message:
        content: Any = turn.text
        role = USUAL_ROLES.get(turn.role, turn.role) if self.usual_roles else turn.role
        message, reasoning = {"role": role, **turn.other}, turn.reasoning
        if reasoning and self.reasoning == "tags":
            content = f"{START_OF_THOUGHT}\n{reasoning}\n{END_OF_THOUGHT}\n\n{content}"
        elif reasoning and self.reasoning == "part":
            thought = {"type": "thinking", "thinking": reasoning}
            content = [thought, {"type": "text", "text": content}][: 1 + bool(content)]
        elif reasoning:
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        if turn.result is not None:
            content = as_json(turn.result) if self.results_as_text else turn.result
        if self.null_content and turn.calls and not content:
            content = None
        elif self.parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        for call in turn.calls:
            is_encoded = self.arguments_as_text and not isinstance(call.arguments, str)
            arguments = as_json(call.arguments) if is_encoded else call.arguments
            entry = {**call.other, **as_tool({"name": call.name, "arguments": arguments})}
            message.setdefault("tool_calls", []).append(entry)
        return message | {"content": content}


def as_tool(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _is_bare(tool: Any) -> bool:
    return isinstance(tool, dict) and "name" in tool and "function" not in tool


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
