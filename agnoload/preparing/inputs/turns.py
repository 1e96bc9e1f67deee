"""Telling conversations from other values, and the flags that would prepare them."""

import json
import shlex
from contextlib import suppress
from typing import Any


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
    first = parsed(value[0]) if isinstance(value := parsed(value), list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def chat_flags(record: Any) -> str:
    """The flags that would prepare the conversations in a record, or "" if it has none."""
    fields = record if isinstance(record, dict) else {"messages": record}
    nested = {
        f"{name}.{key}": item
        for name, value in fields.items()
        if isinstance(value, dict)
        for key, item in value.items()
    }
    chats = [shlex.quote(n) for n, value in (fields | nested).items() if is_conversation(value)]
    for pair in (("chosen", "rejected"), ("preferred_output", "non_preferred_output")):
        if chats and {*pair} <= fields.keys():
            prompts = [f"--prompt {name}" for name in chats if name not in (*pair, "messages")]
            return " ".join([*prompts, *(f"--chat {name}" for name in pair)])
    return " or ".join(f"--chat {name}" for name in chats if name != "prompt" or not chats[1:])
