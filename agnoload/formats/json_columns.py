"""Arrow's JSON type, which pyarrow gives as plain text at any depth of a column."""

from typing import Any


class JsonText(str):
    """A text that its column's type declares to be JSON."""


def has_json(kind: object) -> bool:
    return "arrow.json" in str(kind)


def tag_json(value: Any, kind: Any) -> Any:
    """A Python value of the Arrow type `kind`, with each part of the type JSON as a `JsonText`."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return JsonText(value)
    if isinstance(value, dict):
        return {key: tag_json(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [tag_json(item, kind.value_type) for item in value]
    return value
