"""Hugging Face tokenisers, SentencePiece models and plain bytes, behind one interface."""

import json
import os
import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.extras import needs_extra
from agnoload.preparing.joined_texts import JoinedTexts
from agnoload.ragged import Ragged, offsets_of
from agnoload.sources.workers import num_cores

USUAL_TOKENS = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[BOS]", "[CLS]"),
    "eos": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]", "[SEP]"),
}
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")


class Tokeniser(ABC):
    """Holds its whole model, and pickles as that, so that a remote worker needs no file."""

    def __init__(self, model: bytes) -> None:
        self.model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)

    @abstractmethod
    def encode(self, texts: list[str]) -> Ragged:
        """The ids of each text, with nothing added or cut. Uses all cores, without the GIL."""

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


def _ragged(values: NDArray[Any], sequences: list[Any]) -> Ragged:
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    return Ragged(values, offsets_of(lengths)[:-1], lengths)


class Bytes(Tokeniser):
    """The bytes of UTF-8, and then 256 for BOS and 257 for EOS."""

    def encode(self, texts: list[str]) -> Ragged:
        encoded = list(map(str.encode, texts))
        return _ragged(np.frombuffer(b"".join(encoded), np.uint8), encoded)

    def id_of(self, token: str) -> int | None:
        return ord(token) if len(token) == 1 and token.isascii() else None

    def own_id(self, role: str) -> int | None:
        return {"bos": 256, "eos": 257}[role]


class SentencePiece(Tokeniser):
    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        with needs_extra("text"):
            import sentencepiece
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        if not model or not self._processor.get_piece_size():
            raise ValueError("it has no vocabulary")

    def encode(self, texts: list[str]) -> Ragged:
        sequences = self._processor.encode(texts, num_threads=num_cores())
        ids = array("I")
        for sequence in sequences:
            ids.fromlist(sequence)
        return _ragged(np.frombuffer(ids, np.uintc), sequences)

    def id_of(self, token: str) -> int | None:
        number: int = self._processor.piece_to_id(token)
        return number if self._processor.id_to_piece(number) == token else None

    def own_id(self, role: str) -> int | None:
        number: int = getattr(self._processor, f"{role}_id")()
        return number if number >= 0 else None


class HuggingFace(Tokeniser):
    """`find` gives the path of a file that came with tokenizer.json, or raises OSError."""

    def __init__(self, model: bytes, find: Callable[[str], Path] | None = None) -> None:
        super().__init__(model)
        with needs_extra("text"):
            from tokenizers import Tokenizer
        # Settings left over from training would cut or pad texts, or split them at random.
        spec = json.loads(model) | {"truncation": None, "padding": None}
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self._added = {token["content"] for token in spec.get("added_tokens", [])}
        self._find = find
        self._loaded = Tokenizer.from_str(json.dumps(spec))
        self._joined = None
        if hasattr(self._loaded, "compile"):  # From 1.0.
            self._joined = JoinedTexts.of(self._loaded)
        self._vocabulary = self._joined or self._tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        """Seldom needed where texts are joined, and compiling takes up to a second."""
        return self._loaded.compile() if hasattr(self._loaded, "compile") else self._loaded

    def encode(self, texts: list[str]) -> Ragged:
        try:
            return (self._joined and self._joined.encode(texts)) or self._encode_apart(texts)
        except MemoryError:
            raise
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(
                f"The tokeniser cannot encode this text ({error}). Use one that has a token for "
                "unknown text, or works on bytes."
            ) from None

    def _encode_apart(self, texts: list[str]) -> Ragged:
        # Before 1.0, `encode_batch` also works out character offsets.
        encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)
        encodings = encode(texts, add_special_tokens=False)
        ids = array("I")
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        return _ragged(np.frombuffer(ids, np.uintc), encodings)

    def id_of(self, token: str) -> int | None:
        number: int | None = self._vocabulary.token_to_id(token)
        return number

    def own_id(self, role: str) -> int | None:
        for name in CONFIG_FILES if self._find else ():
            with suppress(OSError, ValueError, AttributeError):
                config = json.loads(self._find(name).read_bytes())  # type: ignore[misc]
                token, number = config.get(f"{role}_token"), config.get(f"{role}_token_id")
                token = token.get("content") if isinstance(token, dict) else token
                if isinstance(token, str):
                    return self.id_of(token)
                if type(number) is int and 0 <= number < self._tokenizer.get_vocab_size():
                    return number
        # Only added tokens count: "</s>" may be in a vocabulary merely because HTML has it.
        usual = self._added.intersection(USUAL_TOKENS[role])
        return self.id_of(usual.pop()) if len(usual) == 1 else None


def load_tokeniser(name: str | os.PathLike[str]) -> Tokeniser:
    """Load "bytes", a tokenizer.json, a SentencePiece model, a folder with one, or a Hub name."""
    if not isinstance(name, str | os.PathLike):
        raise ValueError(
            f"tokenizer is a {type(name).__name__}, and should be a path, a Hugging Face name or "
            "'bytes'. Save it with save_pretrained(folder) and pass the folder."
        )
    if name == "bytes":
        return Bytes(b"")
    path = Path(name).expanduser()
    if path.is_dir():
        found = [*path.glob("tokenizer.json"), *sorted(path.glob("*.model"))]
        if not found or (found[0].suffix == ".model" and found[1:]):
            raise ValueError(f"{path} has no tokenizer.json or single .model file. Name the file.")
        path = found[0]
    if path.exists():
        return _from_file(path, path.with_name if path.name == "tokenizer.json" else None)
    is_repository = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(name))
    if not isinstance(name, str) or not is_repository or path.suffix in (".json", ".model"):
        raise FileNotFoundError(f"There is no tokeniser at {path}. Check the path.")
    return _from_hub(name)


def _from_file(path: Path, find: Callable[[str], Path] | None) -> Tokeniser:
    model = path.read_bytes()
    try:
        is_json = re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', model)
        return HuggingFace(model, find) if is_json else SentencePiece(model)
    except ImportError:
        raise
    except Exception as error:  # The libraries raise no narrower type.
        advice = "Check that it is the right file, whole."
        if "legacy" in str(error):
            advice = "tokenizers 1.0 cannot read every older file: pip install 'tokenizers<1'."
        raise ValueError(
            f"{path} cannot be loaded as a tokenizer.json or a SentencePiece model "
            f"({type(error).__name__}: {str(error)[:200]}). {advice}"
        ) from None


def _from_hub(name: str) -> Tokeniser:
    with needs_extra("text"):
        from huggingface_hub import hf_hub_download

    def find(file: str) -> Path:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # Its types differ between versions and HTTP clients.
            raise OSError(" ".join(str(error).split())[:300]) from None

    problems = []
    for file in ("tokenizer.json", "tokenizer.model", "spiece.model"):
        try:
            return _from_file(find(file), find)
        except OSError as error:
            problems.append(error)
    raise ValueError(
        f"The tokeniser {name!r} is not a file here, and could not be fetched from the Hugging "
        f"Face Hub ({problems[0]}). Check the name, log in if it is gated, or pass the path of a "
        "tokenizer.json or a SentencePiece model."
    )
