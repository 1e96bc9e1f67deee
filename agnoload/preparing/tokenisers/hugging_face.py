"""A tokenizer.json as a `Tokeniser`, with `tokenizers` 0.x or 1.0."""

import json
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.ragged import Ragged
from agnoload.files.locations import Location
from agnoload.preparing.texts import Span
from agnoload.preparing.tokenisers.joined_texts import JoinedTexts
from agnoload.preparing.tokenisers.tokeniser import Tokeniser, filled_spans, ragged_of

USUAL_TOKENS = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[BOS]", "[CLS]"),
    "eos": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]", "[SEP]"),
}
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_START, _STOP = itemgetter(0), itemgetter(1)  # Of a token's offsets.


class HuggingFace(Tokeniser):
    def __init__(self, model: bytes, find: Callable[[str], Location] | None = None) -> None:
        super().__init__(model, find)
        with needs_extra("text"):
            from tokenizers import Tokenizer
        # Settings left over from training would cut or pad texts, or split them at random. The
        # post-processor would add tokens that nobody asked for, and trim the offsets of others.
        spec = json.loads(model) | dict.fromkeys(["truncation", "padding", "post_processor"])
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self._loaded = Tokenizer.from_str(json.dumps(spec))
        self._joined = None
        if hasattr(self._loaded, "compile"):  # From 1.0.
            self._joined = JoinedTexts.of(self._loaded)
        self._vocabulary = self._joined or self._tokenizer
        names = [token["content"] for token in spec.get("added_tokens", [])]
        self.added_tokens = {name: n for name in names if (n := self.id_of(name)) is not None}

    @cached_property
    def _tokenizer(self) -> Any:
        """Seldom needed where texts are joined, and compiling takes up to a second."""
        return self._loaded.compile() if hasattr(self._loaded, "compile") else self._loaded

    def encode(self, texts: list[str]) -> Ragged:
        with _explaining_failure():
            if self._joined and (ids := self._joined.encode(texts)):
                return ids
            # Before 1.0, `encode_batch` also works out offsets, and so is slower.
            encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)
            return _ids_of(encode(texts, add_special_tokens=False))

    def encode_spans(self, texts: list[str]) -> tuple[Ragged, list[list[Span]]]:
        if hasattr(self._loaded, "compile"):  # 1.0 gives no offsets.
            return super().encode_spans(texts)
        with _explaining_failure():
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        spans = [
            [
                (bisect_right(offsets, start, key=_STOP), bisect_left(offsets, stop, key=_START))
                for start, stop in filled_spans(text)
            ]
            for text, offsets in zip(texts, (one.offsets for one in encodings), strict=True)
        ]
        return _ids_of(encodings), spans

    def decode(self, ids: Sequence[int]) -> str:
        text = ""
        for is_known, run in groupby(ids, self._has):  # The library leaves out ids that it lacks.
            if is_known:
                text += self._tokenizer.decode(list(run), skip_special_tokens=False)
            else:
                text += "".join(f"<{number}>" for number in run)
        return text

    def _has(self, number: int) -> bool:
        return 0 <= number < 2**32 and self._tokenizer.id_to_token(number) is not None

    def id_of(self, token: str) -> int | None:
        number: int | None = self._vocabulary.token_to_id(token)
        return number

    def own_id(self, role: str) -> int | None:
        for config in map(self.config, CONFIG_FILES):
            token, number = config.get(f"{role}_token"), config.get(f"{role}_token_id")
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str):
                return self.id_of(token)
            if type(number) is int and 0 <= number < self._tokenizer.get_vocab_size():
                return number
        # Only added tokens count: "</s>" may be in a vocabulary merely because HTML has it.
        usual = self.added_tokens.keys() & USUAL_TOKENS[role]
        return self.id_of(usual.pop()) if len(usual) == 1 else None


def _ids_of(encodings: list[Any]) -> Ragged:
    ids = array("I")
    for encoding in encodings:
        ids.fromlist(encoding.ids)
    return ragged_of(np.frombuffer(ids, np.uintc), encodings)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # The library raises no narrower type.
        raise ValueError(
            f"The tokeniser cannot encode this text ({error}). Use one that has a token for "
            "unknown text, or works on bytes."
        ) from None
