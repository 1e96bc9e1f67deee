"""The options of `Batches`, checked once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import DTypeLike

from agnoload.batching.augmenting import Augment
from agnoload.core.checks import one_of, whole_number

EXTRA_KEYS = ("source_ids", "epoch", "lengths")

PadTo = Mapping[str, int | Callable[[dict[str, int]], int]]


@dataclass(frozen=True, eq=False)
class Options:
    """Each field is the argument of `Batches` with the same name."""

    features: Sequence[str] | None
    pad_value: float | Mapping[str, float]
    dtypes: Mapping[str, DTypeLike]
    aligned: Mapping[str, str | None]
    loss_mask: str | Sequence[str] | Literal[False] | None
    loss_counts: Any
    read_ahead: int
    extra_keys: Sequence[str]
    augment: Augment | None
    exact_lengths: bool | Sequence[str]
    pad_to: PadTo
    lengths_only: Sequence[str]
    join: Sequence[str] | None

    def __post_init__(self) -> None:
        for option in ("features", "extra_keys", "exact_lengths", "lengths_only"):
            value = getattr(self, option)
            if isinstance(value, str):
                raise ValueError(f"{option}={value!r} is one string. Pass a list: [{value!r}].")
        if not isinstance(self.exact_lengths, bool | Sequence):
            raise ValueError(
                f"exact_lengths={self.exact_lengths!r} is no truth value. Pass True, False or a "
                "list of the features whose planned lengths are only bounds."
            )
        if not isinstance(self.pad_to, Mapping):
            raise ValueError(f"pad_to={self.pad_to!r} names no feature. Pass {{feature: length}}.")
        for key in self.extra_keys:
            one_of("extra_keys", key, EXTRA_KEYS)
        whole_number("read_ahead", self.read_ahead, 0)


def require_among(option: str, given: Sequence[str], names: Sequence[str], kind: str) -> None:
    if unknown := [name for name in given if name not in names]:
        raise ValueError(
            f"{option} names the unknown {kind} {unknown[0]!r}. Batches hold {list(names)}."
        )
