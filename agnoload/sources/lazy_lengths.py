"""Lengths that are worked out when they are first asked for."""

from abc import abstractmethod
from typing import Any

from agnoload.sources.cache import CachedArrays
from agnoload.sources.source import Lengths, Source


class LazyLengths(Source):
    """A source that finds its lengths once, and does not carry them to workers."""

    # Not `cached_property`: in Python 3.11 all instances share its lock, which a fork can inherit.
    _lengths: Lengths | None = None

    @abstractmethod
    def _find_lengths(self) -> Lengths: ...

    @property
    def lengths(self) -> Lengths:
        if self._lengths is None:
            self._lengths = self._find_lengths()
        return self._lengths

    def __getstate__(self) -> dict[str, Any]:
        is_only_a_path = isinstance(self._lengths, CachedArrays)
        return {**vars(self), "_lengths": self._lengths if is_only_a_path else None}
