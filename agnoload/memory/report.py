"""Amounts of memory, and that of each shape of a plan against a limit."""

import re
from dataclasses import dataclass
from fractions import Fraction

from agnoload.core.checks import whole_number
from agnoload.planning.report import table
from agnoload.planning.step import Shape, rows_of


def limit_in_bytes(limit: int | str | None) -> int:
    """A limit, from bytes or from text with a unit.

    >>> limit_in_bytes("12GB"), limit_in_bytes("1.5 KiB")
    (12000000000, 1536)
    """
    if limit is None:
        raise ValueError(
            "This device does not say how much memory it has. Pass limit='12GiB', say."
        )
    if not isinstance(limit, str):
        return whole_number("limit", limit)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?)B|B)?", limit.strip().upper())
    if not match:
        raise ValueError(
            f"limit={limit!r} is no amount of memory. Pass bytes, or text like '12GiB' or '500MB'."
        )
    unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    return whole_number("limit", int(Fraction(match[1]) * unit))


def format_bytes(size: int) -> str:
    """Bytes for people.

    >>> format_bytes(3 << 29), format_bytes(12)
    ('1.50 GiB', '12 B')
    """
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:,.2f} {' KMGT'[power]}iB" if power else f"{size} B"


_ADVICE = "Lower max_tokens or the longest length, or take the budget from fit_budget."


@dataclass(frozen=True)
class ShapeMemory:
    """The memory of one device at the peak of a step.

    Attributes:
        shape: the step's global `{feature: (rows, length)}`.
        parts: bytes, by what takes them.
        bytes: their sum.
    """

    shape: Shape
    parts: dict[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """Every shape's memory. It prints as a table.

    Attributes:
        limit: the bytes that one device has, if that is known.
        shapes: a `ShapeMemory` for each shape, largest first.
    """

    limit: int | None
    shapes: tuple[ShapeMemory, ...]

    @property
    def peak(self) -> int:
        """The most bytes that any step takes on one device."""
        return max((entry.bytes for entry in self.shapes), default=0)

    def __repr__(self) -> str:
        title = f"memory of one device: at most {format_bytes(self.peak)}"
        title += f" of {format_bytes(self.limit)}" if self.limit else ""
        if not self.shapes:
            return title
        header = ["rows", *self.shapes[0].shape, *self.shapes[0].parts, "total"]
        rows = [
            [f"{rows_of(entry.shape):,}"]
            + [f"{length:,}" for _, length in entry.shape.values()]
            + [format_bytes(size) for size in (*entry.parts.values(), entry.bytes)]
            + ([f"{entry.bytes / self.limit:.0%}"] if self.limit else [])
            for entry in self.shapes
        ]
        return "\n".join([title, *table(header + ["of limit"] * bool(self.limit), rows)])


def require_room(shape: Shape, found: ShapeMemory | None, limit: int | None) -> ShapeMemory:
    """`found`, if it is within the limit. None stands for running out of memory."""
    if found is None:
        raise ValueError(f"A step of shape {shape} runs out of memory. {_ADVICE}")
    if limit is not None and found.bytes > limit:
        parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in found.parts.items())
        raise ValueError(
            f"A step of shape {shape} needs {format_bytes(found.bytes)} on a device ({parts}), "
            f"which is over the limit of {format_bytes(limit)}. {_ADVICE}"
        )
    return found
