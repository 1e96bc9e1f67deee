"""The ways in which data sets write conversations, brought to the one that templates expect.

That one is a list of turns, each a dict with a `role`, and usually with text as its `content`.
Errors say what is wrong with a value, and the caller adds the file and the line.
"""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

Turn = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
# What ShareGPT and its descendants call them.
OTHER_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
# Templates disagree on where a turn's reasoning is, so `transformers` offers it under two names.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def parsed(value: Any) -> Any:
    """The list or dict that a text holds as JSON, as in a CSV cell. Any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_conversation(value: Any) -> bool:
    """Whether a value looks like a list of turns.

    >>> is_conversation([{"from": "human", "value": "Hi"}]), is_conversation(["Hi"])
    (True, False)
    """
    first = value[0] if isinstance(value := parsed(value), list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def chat_flags(record: Any) -> str:
    """The flags that would prepare the conversations in a record, or "" if it has none."""
    fields = record if isinstance(record, dict) else {"messages": record}
    chats = [shlex.quote(name) for name, value in fields.items() if is_conversation(value)]
    if chats and {"chosen", "rejected"} <= fields.keys():
        prompts = [name for name in chats if name not in ("chosen", "rejected", "messages")]
        return "".join(f"--prompt {name} " for name in prompts) + "--chat chosen --chat rejected"
    return " or ".join(f"--chat {name}" for name in chats if name != "prompt" or not chats[1:])


def turns_of(value: Any, field: str) -> list[Turn]:
    """Check a conversation, and give each of its turns the usual keys and role.

    >>> turns_of([{"from": "human", "value": "Hi"}], "conversations")
    [{'role': 'user', 'content': 'Hi'}]
    """
    value = parsed(value)
    if isinstance(value, dict):
        # Some libraries store a list of dicts as a dict of lists. A lone answer may have no list.
        is_columns = value and all(isinstance(column, list) for column in value.values())
        rows = zip(*value.values(), strict=True) if is_columns else [value.values()]
        value = [dict(zip(value, row, strict=True)) for row in rows]
    if not isinstance(value, list):
        shown = "null" if value is None else repr(value)[:60]
        raise ValueError(
            f"{field!r} is {shown}, not a list of turns. Name another field, or fix or remove "
            "this record. If it is the answer alone, name the question too, with --prompt. If it "
            "is a whole conversation that needs no template, name it with --text."
        )
    return [_turn(turn, f"turn {number} of {field!r}") for number, turn in enumerate(value, 1)]


def _turn(given: Any, name: str) -> Turn:
    turn = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    speaker = turn.pop("role", None) or turn.pop("from", None)
    if "content" not in turn and "value" in turn:
        turn["content"] = turn.pop("value")
    has_call = turn.get("tool_calls") or turn.get("function_call")
    if not isinstance(speaker, str) or not ("content" in turn or has_call):
        raise ValueError(
            f"{name} is {repr(given)[:80]}, and should have a 'role' and a 'content', or a 'from' "
            "and a 'value'. Fix or remove this record."
        )
    spoken = speaker.strip().lower()
    role = OTHER_NAMES.get(spoken, spoken)
    if role not in ROLES:
        raise ValueError(
            f"{name} has the unknown role {speaker[:40]!r}, so it is not clear whether to train "
            f"on it. Change it to one of {', '.join(ROLES[:5])}, or remove this record."
        )
    if "content" in turn:
        turn["content"] = _text_of(turn["content"], role, name)
    if spoken == "function_call" and isinstance(calls := parsed(turn.get("content")), dict | list):
        calls = calls if isinstance(calls, list) else [calls]
        turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        turn["content"] = ""
    if keys := [key for key in REASONING_KEYS if key in turn]:
        turn = {"thinking": turn[keys[0]], **turn, "reasoning_content": turn[keys[0]]}
    return {"role": role, **turn}


def _text_of(content: Any, role: str, name: str) -> Any:
    parts: list[Any] = content if isinstance(content, list) else [None]
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    if isinstance(content, str) or role in ("tool", "ipython", "function"):
        return content  # What a tool returns may be any JSON value.
    raise ValueError(
        f"the content of {name} is {repr(content)[:60]}, and only text can be tokenised. Fix or "
        "remove this record."
    )


def after_prompt(prompt: list[Turn], turns: list[Turn]) -> tuple[list[Turn], int]:
    """Put a prompt before a conversation, unless the conversation repeats it, as many do.

    Returns all the turns, and how many of them are the prompt.
    """
    said = [turn.get("content") for turn in turns]
    if not prompt or not turns or turns[0]["role"] == "assistant":
        return prompt + turns, len(prompt)
    if all(turn.get("content") in said for turn in prompt):
        return turns, len(prompt) if turns[: len(prompt)] == prompt else 0
    if prompt[-1]["role"] == "user" and turns[0]["role"] in ("system", "user"):
        raise ValueError(
            "the conversation has a start of its own, which is not the prompt. Leave out "
            "--prompt, or fix or remove this record."
        )
    return prompt + turns, len(prompt)


def count_shared(conversations: Sequence[list[Turn]]) -> int:
    """How many turns all the conversations start with. A last turn never counts as shared."""
    rows = list(zip(*conversations, strict=False))[:-1]
    return next((n for n, row in enumerate(rows) if row.count(row[0]) < len(row)), len(rows))
