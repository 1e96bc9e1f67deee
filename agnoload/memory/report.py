"""The memory of each shape of a plan, against a limit."""

from dataclasses import dataclass

from agnoload.memory.sizes import format_bytes
from agnoload.planning.report import table
from agnoload.planning.step import Shape, rows_of

_ADVICE = "Lower max_tokens or the longest length, or take the budget from fit_budget."


@dataclass(frozen=True)
class ShapeMemory:
    """The bytes on one device at the peak of a step of this global shape, in named parts."""

    shape: Shape
    parts: dict[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """Every shape's memory, largest shape first. It prints as a table."""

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
