"""`Tokeniser`: what `prepare` needs of any tokeniser, and the simplest one, `Bytes`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.ragged import Ragged, offsets_of
from agnoload.files.locations import Location
from agnoload.preparing.texts import Span, spans_of


class Tokeniser(ABC):
    """Holds its whole model, and pickles as that, so that a remote worker needs no file.

    Attributes:
        added_tokens: The id of each token that is recognised where a text spells it out.
    """

    def __init__(self, model: bytes, find: Callable[[str], Location] | None = None) -> None:
        """`find` gives the path of a file that came with the model, or raises OSError."""
        self.model, self._find = model, find
        self.added_tokens: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)

    @abstractmethod
    def encode(self, texts: list[str]) -> Ragged:
        """The ids of each text, with nothing added or cut. Uses all cores, without the GIL."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, with special tokens spelled out."""

    def encode_spans(self, texts: list[str]) -> tuple[Ragged, list[list[Span]]]:
        """The ids of each whole text, and for each of its spans the tokens that overlap it.

        Not every library gives the offsets of tokens. So this finds where a span starts or stops
        among the tokens by also encoding the text up to there.
        """
        encoded = self.encode(texts)
        wholes = _lists(encoded)
        cuts = [[cut for span in filled_spans(text) for cut in span] for text in texts]
        for rank in range(max(map(len, cuts), default=0)):
            rows = [n for n, some in enumerate(cuts) if rank < len(some)]
            parts = _lists(self.encode([texts[n][: cuts[n][rank]] for n in rows]))
            for n, part in zip(rows, parts, strict=True):
                count, is_exact = self._count_within(wholes[n], part)
                cuts[n][rank] = count + (rank % 2 == 1 and not is_exact)
        return encoded, [list(zip(some[::2], some[1::2], strict=True)) for some in cuts]

    def _count_within(self, whole: list[int], part: list[int]) -> tuple[int, bool]:
        """How many tokens of a text lie within its first part, and whether they fill that part."""
        if whole[: len(part)] == part:
            return len(part), True
        count = next((n for n, token in enumerate(whole) if part[n] != token), len(whole))
        # The end of the part was cut into other tokens, so compare their texts. The decoding
        # starts a little earlier, as one character can be four tokens.
        start = max(count - 4, 0)
        rest = self.decode(part[start:])
        for stop in range(count + 1, min(len(part) + len(rest), len(whole)) + 1):
            if rest.startswith(self.decode(whole[start:stop])):
                count = stop
        return count, count == len(whole) or self.decode(whole[start:count]) == rest

    def companion(self, name: str) -> bytes | None:
        """The content of a file that came with the model, or None if there is no such file."""
        with suppress(OSError):
            return self._find(name).read_bytes() if self._find else None
        return None

    def config(self, name: str) -> dict[str, Any]:
        """The settings in such a file, or none if it is missing or holds no JSON object."""
        with suppress(ValueError):
            if isinstance(config := json.loads(self.companion(name) or "{}"), dict):
                return config
        return {}

    @abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @abstractmethod
    def own_id(self, role: str) -> int | None:
        """The id that this tokeniser has for "bos" or "eos", if that can be told."""

    def special_id(self, role: str, token: bool | str) -> int | None:
        if not isinstance(token, bool | str):
            raise ValueError(f"{role}={token!r} should be True, False, or a token like '</s>'.")
        if token is False:
            return None
        number = self.own_id(role) if token is True else self.id_of(token)
        if number is None:
            problem = f"does not say which token is {role.upper()}"
            raise ValueError(
                f"The tokeniser {problem if token is True else f'has no token {token!r}'}. "
                f"Name one from its vocabulary with --{role}-token."
            )
        return number


def ragged_of(values: NDArray[Any], sequences: list[Any]) -> Ragged:
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    return Ragged(values, offsets_of(lengths)[:-1], lengths)


def _lists(ids: Ragged) -> list[list[int]]:
    return [part.tolist() for part in np.split(ids.values, ids.starts[1:])][: len(ids.starts)]


def filled_spans(text: str) -> list[Span]:
    return [(start, stop) for start, stop in spans_of(text) if start < stop]


class Bytes(Tokeniser):
    """The bytes of UTF-8, and then 256 for BOS and 257 for EOS."""

    def encode(self, texts: list[str]) -> Ragged:
        encoded = list(map(str.encode, texts))
        return ragged_of(np.frombuffer(b"".join(encoded), np.uint8), encoded)

    def decode(self, ids: Sequence[int]) -> str:
        names = {256: b"<bos>", 257: b"<eos>"}
        parts = (bytes([n]) if 0 <= n < 256 else names.get(n, b"<%d>" % n) for n in ids)
        return b"".join(parts).decode(errors="replace")

    def id_of(self, token: str) -> int | None:
        return ord(token) if len(token) == 1 and token.isascii() else None

    def own_id(self, role: str) -> int | None:
        return {"bos": 256, "eos": 257}[role]
