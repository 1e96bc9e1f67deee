"""Tokenisers behind one interface: plain bytes, Hugging Face and SentencePiece."""

import copy
import hashlib
import json
import logging
import os
import re
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np

from agnoload.core.extras import needs_extra
from agnoload.core.ragged import Ragged, offsets_of
from agnoload.files.access import Access
from agnoload.files.locations import Location, locate
from agnoload.preparing.texts import CharRange, spans_of
from agnoload.sources.workers import num_cores

log = logging.getLogger(__name__)


class Tokeniser(ABC):
    """Holds its whole model, and pickles as that, so that a remote worker needs no file.

    Attributes:
        added_tokens: The id of each token that is recognised where a text spells it out.
        adds: Which of "bos" and "eos" the tokeniser would put around a text, if it were let.
        misread_ends: Its BOS and EOS, if it takes their spellings for ordinary characters.
    """

    ADDS = "would itself add"

    def __init__(self, model: bytes, find: Callable[[str], Location] | None = None) -> None:
        """`find` gives the path of a file that came with the model, or raises OSError."""
        self.model, self._find = model, find
        self.added_tokens: dict[str, int] = {}
        self.adds: set[str] = set()
        self.misread_ends: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[type["Tokeniser"], tuple[bytes]]:
        return type(self), (self.model,)

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.model).hexdigest()[:32]

    def misreads(self, text: str) -> bool:
        """Whether a text starts or ends with a BOS or EOS that would stay ordinary characters."""
        return text.startswith(self.misread_ends) or text.rstrip().endswith(self.misread_ends)

    @abstractmethod
    def encode(self, texts: list[str]) -> Ragged:
        """The ids of each text, with nothing added or cut. Uses all cores, without the GIL."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, with special tokens and unknown ids spelled out."""
        return "".join(
            self._decode(list(run)) if name is None else name * len(list(run))
            for name, run in groupby(ids, self._spelling)
        )

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _spelling(self, number: int) -> str | None:
        """What to write for an id that `_decode` would leave out or refuse. None for any other."""

    def encode_spans(self, texts: list[str]) -> tuple[Ragged, list[list[CharRange]]]:
        """The ids of each whole text, and for each of its spans the tokens that overlap it.

        Not every library gives the offsets of tokens. So this finds where a span starts or stops
        among the tokens by also encoding the text up to there.
        """
        encoded = self.encode(texts)
        wholes = _lists(encoded)
        cuts = [[cut for span in _filled_spans(text) for cut in span] for text in texts]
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

    def special_id(self, role: str, token: bool | str | None) -> int | None:
        if not isinstance(token, bool | str | None):
            raise ValueError(f"{role}={token!r} should be True, False, or a token like '</s>'.")
        if token is False or token is None:
            return None
        number = self.own_id(role) if token is True else self.id_of(token)
        if number is None:
            problem = f"does not say which token is {role.upper()}"
            raise ValueError(
                f"The tokeniser {problem if token is True else f'has no token {token!r}'}. "
                f"Name one from its vocabulary with --{role}-token."
            )
        return number


def _threads() -> int:
    """As many as `tokenizers` takes. A worker process is given only its share of the cores."""
    given = os.environ.get("RAYON_NUM_THREADS", "")
    return (given.isdigit() and int(given)) or num_cores()


def _from_lists(sequences: Iterable[list[int]]) -> Ragged:
    ids, ends = array("I"), [0]
    for sequence in sequences:
        ids.fromlist(sequence)
        ends.append(len(ids))
    offsets = np.array(ends, np.int64)
    return Ragged(np.frombuffer(ids, np.uintc), offsets[:-1], np.diff(offsets))


def _lists(ids: Ragged) -> list[list[int]]:
    return [part.tolist() for part in np.split(ids.values, ids.starts[1:])][: len(ids.starts)]


def _filled_spans(text: str) -> list[CharRange]:
    return [(start, stop) for start, stop in spans_of(text) if start < stop]


class Bytes(Tokeniser):
    """The bytes of UTF-8, and then 256 for BOS and 257 for EOS."""

    def encode(self, texts: list[str]) -> Ragged:
        encoded = list(map(str.encode, texts))
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return Ragged(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(lengths)[:-1], lengths)

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def _spelling(self, number: int) -> str | None:
        names = {256: "<bos>", 257: "<eos>"}
        return None if 0 <= number < 256 else names.get(number, f"<{number}>")

    def id_of(self, token: str) -> int | None:
        return ord(token) if len(token) == 1 and token.isascii() else None

    def own_id(self, role: str) -> int | None:
        return {"bos": 256, "eos": 257}[role]


USUAL_TOKENS = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[BOS]", "[CLS]"),
    "eos": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]", "[SEP]"),
}
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_START, _STOP = itemgetter(0), itemgetter(1)  # Of a token's offsets.


class HuggingFace(Tokeniser):
    """A tokenizer.json, read by `tokenizers` 0.x or 1.0."""

    def __init__(self, model: bytes, find: Callable[[str], Location] | None = None) -> None:
        super().__init__(model, find)
        with needs_extra("text"):
            import tokenizers
        # Settings left over from training would cut or pad texts, or split them at random. The
        # post-processor would add tokens that nobody asked for, and trim the offsets of others.
        spec = json.loads(model)
        self.adds = _added_by(spec.get("post_processor") or {})
        spec |= dict.fromkeys(["truncation", "padding", "post_processor"])
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self._loaded = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._joined = None
        if hasattr(self._loaded, "compile"):  # From 1.0.
            if "RAYON_NUM_THREADS" in os.environ:  # It no longer reads this itself.
                tokenizers.set_max_threads(_threads())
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
            return _from_lists(one.ids for one in encode(texts, add_special_tokens=False))

    def encode_spans(self, texts: list[str]) -> tuple[Ragged, list[list[CharRange]]]:
        if hasattr(self._loaded, "compile"):  # 1.0 gives no offsets.
            return super().encode_spans(texts)
        with _explaining_failure():
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        spans = [
            [
                (bisect_right(offsets, start, key=_STOP), bisect_left(offsets, stop, key=_START))
                for start, stop in _filled_spans(text)
            ]
            for text, offsets in zip(texts, (one.offsets for one in encodings), strict=True)
        ]
        return _from_lists(one.ids for one in encodings), spans

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _spelling(self, number: int) -> str | None:
        is_known = 0 <= number < 2**32 and self._tokenizer.id_to_token(number) is not None
        return None if is_known else f"<{number}>"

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


def _added_by(processor: dict[str, Any]) -> set[str]:
    """Which ends of a text the post-processor of a tokenizer.json puts a token at."""
    pieces = processor.get("single") or [{}]
    ends = {"bos": ("cls", pieces[0]), "eos": ("sep", pieces[-1])}
    own = {end for end, (key, piece) in ends.items() if key in processor or "SpecialToken" in piece}
    return own.union(*map(_added_by, processor.get("processors", [])))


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


# The mark has no letters or spaces, since those can change how an added token next to it matches.
# Its characters all differ, so a match cannot start in the text before it.
MARK = "\x01\x02\x03"
INPUTS_PER_CORE = 64  # A few kilobytes each. Longer ones cost more a token.
LONG_TEXT = 500  # Characters, from which on average joining costs more than it saves.
PROBES = ("", "A word", "two  words ", " ", "", "\u0301\u00df 12", "\n", " 3.\t", "\u4e2d")


class JoinedTexts:
    """Many texts in one input of `tokenizers` 1.0, for the same ids at a third of the cost.

    That library makes an object for each input, which takes longer than encoding a sentence. But it
    cuts an input at its added tokens before anything else, and encodes each piece by itself. So
    texts can be joined by a new added token, `MARK`, and their ids cut apart there.
    """

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import AddedToken

        marked = copy.copy(tokenizer)
        marked.add_tokens([AddedToken(MARK, normalized=False)])
        self._compiled = marked.compile()
        self._mark: int = self._compiled.token_to_id(MARK)
        self._dtype = np.min_scalar_type(max(self._compiled.get_vocab().values()))

    @classmethod
    def of(cls, tokenizer: Any) -> Self | None:
        """Return None if joining would change the ids that this `Tokenizer` gives a text."""
        if getattr(tokenizer.piece_normalizer, "prepend", None) == "first":
            return None
        joined = cls(tokenizer)
        return joined if joined._is_exact() else None

    def _is_exact(self) -> bool:
        others = [t.content for n, t in self._compiled.added_tokens.items() if n != self._mark]
        if not set(MARK).isdisjoint("".join(others)):
            return False
        # Try some texts both ways, in case a later version of the library behaves differently.
        texts = [*PROBES, *(text for token in others[:8] for text in (token, " a ", f"b{token} "))]
        inputs = [MARK.join([*texts, ""]), *texts]
        try:
            together, *apart = self._compiled.encode_batch(inputs, add_special_tokens=False)
        except Exception:  # It has no token for unknown text, which the corpus may never need.
            return False
        return bool(together.ids == [n for one in apart for n in (*one.ids, self._mark)])

    def token_to_id(self, token: str) -> int | None:
        return None if token == MARK else self._compiled.token_to_id(token)

    def encode(self, texts: list[str]) -> Ragged | None:
        """The ids of each text. None if there is no text, or one holds the mark itself."""
        if not texts:
            return None
        some = texts[:: len(texts) // 64 + 1]
        is_long = sum(map(len, some)) >= LONG_TEXT * len(some)
        step = len(texts) // (INPUTS_PER_CORE * _threads()) + 1
        joined = (MARK.join([*texts[at : at + step], ""]) for at in range(0, len(texts), step))
        inputs = texts if is_long else list(joined)
        encodings = self._compiled.encode_batch(inputs, add_special_tokens=False)
        parts = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        ids = np.concatenate(parts, dtype=self._dtype, casting="unsafe")
        if is_long:
            lengths = np.fromiter(map(len, parts), np.int64, len(parts))
            return None if self._mark in ids else Ragged(ids, offsets_of(lengths)[:-1], lengths)
        is_mark = ids == self._mark
        ends = np.flatnonzero(is_mark)
        if len(ends) != len(texts):
            return None
        lengths = np.diff(ends, prepend=-1) - 1
        return Ragged(ids[~is_mark], offsets_of(lengths)[:-1], lengths)


class SentencePiece(Tokeniser):
    """A SentencePiece model."""

    ADDS = "does not say whether its model expects"  # T5 expects EOS, and Llama BOS.

    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        with needs_extra("text"):
            import sentencepiece
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        if not model or not self._processor.get_piece_size():
            raise ValueError("it has no vocabulary")
        ends = (self._processor.bos_id(), self._processor.eos_id())
        self.adds = {end for end, number in zip(("bos", "eos"), ends, strict=True) if number >= 0}
        self.misread_ends = tuple(self._processor.id_to_piece(n) for n in ends if n >= 0)
        self._has_warned = False

    def encode(self, texts: list[str]) -> Ragged:
        if not self._has_warned and (text := next(filter(self.misreads, texts), "")):
            self._has_warned = True
            log.warning(
                "Texts such as %r start or end with %s. SentencePiece takes those for ordinary "
                "characters: remove them, and pass --bos or --eos.",
                *(text[:60], " or ".join(self.misread_ends)),
            )
        return _from_lists(self._processor.encode(texts, num_threads=_threads()))

    def _decode(self, ids: list[int]) -> str:
        return str(self._processor.decode(ids))

    def _spelling(self, number: int) -> str | None:
        if not 0 <= number < self._processor.get_piece_size():
            return f"<{number}>"
        is_special = self._processor.is_control(number) or self._processor.is_unknown(number)
        return str(self._processor.id_to_piece(number)) if is_special else None

    def id_of(self, token: str) -> int | None:
        number: int = self._processor.piece_to_id(token)
        return number if self._processor.id_to_piece(number) == token else None

    def own_id(self, role: str) -> int | None:
        number: int = getattr(self._processor, f"{role}_id")()
        return number if number >= 0 else None


def load_tokeniser(name: str | os.PathLike[str], access: Access | None = None) -> Tokeniser:
    """Load "bytes", a tokenizer.json, a SentencePiece model, a folder with one, or a Hub name."""
    if not isinstance(name, str | os.PathLike):
        raise ValueError(
            f"tokenizer is a {type(name).__name__}, and should be a path, a Hugging Face name or "
            "'bytes'. Save it with save_pretrained(folder) and pass the folder."
        )
    if name == "bytes":
        return Bytes(b"")
    path = locate(name, access)
    if path.is_dir():
        inside: list[Location] = list(path.iterdir())
        found = [file for file in inside if file.name == "tokenizer.json"]
        found = found or [file for file in inside if file.suffix == ".model"]
        if len(found) != 1:
            raise ValueError(f"{path} has no tokenizer.json or single .model file. Name the file.")
        path = found[0]
    if path.exists():
        folder = path.parent
        return _from_file(
            path, (lambda file: folder / file) if path.name == "tokenizer.json" else None
        )
    is_repository = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(name))
    if not isinstance(name, str) or not is_repository or path.suffix in (".json", ".model"):
        raise FileNotFoundError(f"There is no tokeniser at {path}. Check the path.")
    return _from_hub(name)


def lasting_name(name: str | os.PathLike[str]) -> str:
    """A name for a tokeniser that holds in any working folder, with no credentials of a URL."""
    if "://" in str(name):
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", str(name))
    path = os.path.expanduser(name)
    return os.path.abspath(path) if name != "bytes" and os.path.exists(path) else str(name)


def _from_file(path: Location, find: Callable[[str], Location] | None) -> Tokeniser:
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
