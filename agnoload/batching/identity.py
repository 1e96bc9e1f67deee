"""What names the data of a run, so that a resume or another host can tell when they differ."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agnoload.batching.inputs import some_names
from agnoload.core.fields import MASKS, usual_role
from agnoload.core.ragged import Ints
from agnoload.core.source import Cost, Example, Source, Span, split_examples, spread
from agnoload.planning.state import digest
from agnoload.sources.examples import Examples, Items, Transformed, as_source, is_numeric
from agnoload.sources.workers import map_files

_DIGITS, _SAMPLES, _SAMPLED_TOKENS = 8, 8, 1024
_MOST_LISTED = 4096  # Examples of a list that are hashed.


class Identity(NamedTuple):
    """Short hashes of one source. One that is empty is unknown, and is never compared.

    Attributes:
        files: of `source.identity`, which covers the files, the features and the separators.
        sample: of a few examples as the source gives them, unless they change from read to read.
        key: of the `cache_key` of its transforms or, for a list, of many of its examples.
        masks: of the names of the masks that apply to it.
        sources: for a mixture that is given as one source, how many that stands for.
    """

    files: str = ""
    sample: str = ""
    key: str = ""
    masks: str = ""
    sources: str = ""

    def __str__(self) -> str:
        return "/".join(self).rstrip("/")

    @staticmethod
    def parse(text: str) -> "Identity":
        """From a state. Those of the second release have only `files`."""
        return Identity(*text.split("/")[: len(Identity())])

    def difference(self, other: "Identity") -> str:
        """How two sources are known to differ, or nothing.

        >>> Identity("a", "b").difference(Identity("", "c"))
        'other content'
        """
        found = {n for n, a, b in zip(self._fields, self, other, strict=True) if a and b and a != b}
        if found & {"files", "sample"} or ("key" in found and not self.files):
            return "other content"
        if "key" in found:
            return "a transform with another cache_key"
        return "other masks" if "masks" in found else ""


class Identities:
    """The identities of a run's sources, which are worked out once, when they are first needed.

    Args:
        parts: the sources as the user gave them.
        masks: for each, whatever says which masks apply to it.
        names: the sources of the plan, if it is a mixture.
    """

    def __init__(self, parts: Sequence[Any], masks: Sequence[object], names: Sequence[str]) -> None:
        self._parts, self._masks, self._names = parts, masks, names
        self._found: list[Identity] | None = None
        # A data set of the user's own may draw random numbers, so it must not be read at a
        # checkpoint, after which a resumed run would draw others than an unbroken one.
        self._samples = {
            number: _sample(as_source(part), _SAMPLES, may_vary=True)
            for number, part in enumerate(parts)
            if not (isinstance(part, Source) or type(part) in (list, tuple))
        }

    @property
    def each(self) -> list[Identity]:
        if self._found is None:
            remote = any(isinstance(part, Source) and part.is_remote for part in self._parts)
            self._found = map_files(self._find, range(len(self._parts)), remote=remote)
        return self._found

    def _find(self, number: int) -> Identity:
        part = self._parts[number]
        files, source = getattr(part, "identity", None), as_source(part)
        files = _short(files) if isinstance(files, str) else ""
        inside = list(_sources_in(source))
        transforms = [each for each in inside if isinstance(each, Transformed)]
        keys = [each.cache_key for each in transforms if each.cache_key]
        key, sample = _short(keys) if keys else "", self._samples.get(number, "")
        if not (files or transforms or number in self._samples) and source.cost is Cost.OBJECTS:
            key = _sample(source, _MOST_LISTED, may_vary=False, with_text=True)
        if number not in self._samples and (transforms or not (files and source.is_remote)):
            may_vary = bool(transforms) or (not files and source.cost is not Cost.OBJECTS)
            sample = _sample(source, _SAMPLES, may_vary=may_vary)
        joined = str(len(self._names)) if len(self._parts) < len(self._names) else ""
        return Identity(files, sample, key, _short(self._masks[number])[:4], joined)

    def differences(self, saved: Sequence[str]) -> str:
        """How the sources differ from those in a state, which lacks any that were added later."""
        found: dict[str, list[int]] = {}
        for number, (text, own) in enumerate(zip(saved, self.each, strict=False)):
            old = Identity.parse(text)
            # The second release did not say when one source stood for a whole mixture.
            is_unclear = not old.masks and len(saved) == 1 < len(self.each)
            if old.sources == own.sources and not is_unclear:
                found.setdefault(old.difference(own), []).append(number)
        found.pop("", None)
        if len(self.each) == 1:
            return "".join(f"the source has {how}" for how in found)
        return "; ".join(
            f"the sources {some_names([self._names[k] for k in numbers])} have {how}"
            for how, numbers in found.items()
        )

    def check(self, saved: Sequence[str], holder: str = "Batches") -> None:
        if saved and (found := self.differences(saved)):
            raise ValueError(
                f"The state was saved on other data: {found}, so the run could repeat some "
                "examples and miss others. Open the data as the run did, with the same files, "
                "order, transform, separators and masks. To go on at the same places in the new "
                f"data, pass {holder}(..., accept_other_data=True)."
            )

    def facts(self) -> dict[str, str]:
        """What hosts compare. A hash of only some sources has a name that says of which."""
        facts = {}
        for part, what in {"files": "files", "sample": "examples", "key": "list or key"}.items():
            hashes = {k: found for k, one in enumerate(self.each) if (found := getattr(one, part))}
            which = f" (part {_short(list(hashes))})" if len(hashes) < len(self.each) else ""
            facts[f"the data's hash by {what}{which}"] = _short(hashes)
        return facts


def _short(value: object) -> str:
    return digest(value)[:_DIGITS]


def _sources_in(value: object) -> Iterator[Source]:
    """A source and all that it is made of."""
    if isinstance(value, Source):
        yield value
        for name, held in vars(value).items():
            is_data = isinstance(value, Items) and name == "_items" and not isinstance(held, Source)
            yield from () if is_data else _sources_in(held)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], Source | tuple):
        for held in value:
            yield from _sources_in(held)


def _sample(source: Source, count: int, *, may_vary: bool, with_text: bool = False) -> str:
    """A hash of some examples, or "" if they cannot be read, or not twice alike."""
    ids = spread(len(source), count)
    # Decoding may round otherwise on another machine.
    kinds = "biu" + "f" * (not may_vary) + "U" * with_text

    def read() -> str:
        hashes = []
        for some in np.array_split(ids, len(ids) // _SAMPLES + 1):
            hashes += [_hash(example, kinds) for example in _heads(source, some)]
        return _short(hashes)

    try:
        found = read()
        return found if not may_vary or read() == found else ""
    except Exception as error:
        if source.is_remote and isinstance(error, OSError):
            raise
        return ""  # The plan may leave such an example out. If not, its step will raise this.


def _heads(source: Source, ids: Ints) -> list[Example]:
    """Examples, of whose sequences no more than the first tokens need be read."""
    if not len(ids) or isinstance(source, Examples):
        return source.__getitems__(ids.tolist())
    span = Span(np.zeros_like(ids), np.full(len(ids), _SAMPLED_TOKENS))
    fields = {name: field for name, field in source.fields.items() if field.dtype is not None}
    return split_examples(
        source.fetch(ids, {n: span if f.follows else None for n, f in fields.items()})
    )


def _hash(example: Mapping[str, Any], kinds: str) -> int:
    """It is the same in whatever types a format holds the numbers."""
    # Text counts only where there is nothing else, since it may be a path on this machine.
    checksum, with_text = 0, "U" in kinds and not any(map(is_numeric, example.values()))
    for name, value in sorted(example.items()):
        if isinstance(value, str | bytes) and with_text:
            text = value.encode(errors="replace") if isinstance(value, str) else value
            checksum = zlib.crc32(text, checksum)
        if not is_numeric(value):
            continue
        if value.dtype.kind in kinds or usual_role(name) in MASKS:
            head = np.atleast_1d(value)[:_SAMPLED_TOKENS].ravel()[: 4 * _SAMPLED_TOKENS]
            checksum = zlib.crc32(head.astype("<f4").tobytes(), checksum)
    return checksum
