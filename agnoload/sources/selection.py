"""`features=`: features chosen from sources, renamed, and put side by side. Masks come along."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from agnoload.core.fields import (
    ALONG,
    MASKS,
    SEQ_LENGTHS,
    Field,
    Fields,
    named_leader,
    renamed_field,
    usual_role,
)
from agnoload.core.ragged import Column, Ints
from agnoload.core.source import (
    Example,
    Lengths,
    Source,
    Spans,
    companions,
    leads,
    no_sequences,
)
from agnoload.sources.cache import digest

Features = Sequence[str] | Mapping[str, str]
Names = dict[str, str]
"""The name that each feature is to have, mapped to the one that it has in the data."""


def checked_names(features: Features | None) -> Names | None:
    """The `features` argument in one form.

    >>> checked_names(["a"]), checked_names({"new": "old"})
    ({'a': 'a'}, {'new': 'old'})
    """
    if features is None:
        return None
    if isinstance(features, Mapping):
        pairs = list(features.items())
    else:
        pairs = [(name, name) for name in features] if isinstance(features, list | tuple) else []
    if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ValueError(
            f"features={features!r} is not a list of one or more names, such as ['tokens'], or a "
            "dict of new names to old, such as {'inputs': 'en'}."
        )
    return dict(pairs)


def resolve(names: Names, available: Iterable[str], where: str) -> Names:
    """Check that the features exist. The name of a group stands for all that is in it.

    >>> resolve({"t": "text"}, ["id", "text/en", "text/de"], "The data")
    {'t/en': 'text/en', 't/de': 'text/de'}
    """
    available = list(available)
    resolved = {}
    for new, old in names.items():
        found = [old] if old in available else [n for n in available if n.startswith(f"{old}/")]
        if not found:
            raise ValueError(
                f"{where} has no feature {old!r}. It has {available}: name some of those in "
                "features=, as a list or as {new name: old name}."
            )
        resolved.update({new + name[len(old) :]: name for name in found})
    return resolved


def is_wanted(column: str, names: Names) -> bool:
    """Whether a top-level feature or something in it was asked for, or it may be a mask."""
    is_named = any(f"{old}/".startswith(f"{column}/") for old in names.values())
    return is_named or usual_role(column) in ALONG or column == SEQ_LENGTHS


def masks_beside(names: Names, fields: Fields) -> Names:
    """The masks and positions that were not chosen, but may belong to a feature that was.

    A format that reads only some columns reads these too. `keep_masks` then sorts them out.
    """
    chosen = set(names.values())
    own = [name for name, field in fields.items() if field.follows == name and leads(name, field)]
    masks = {}
    for name, field in fields.items():
        leader = field.follows if field.follows != name else named_leader(name, own)
        is_theirs = leader in chosen if leader else not chosen.isdisjoint(own)
        if (field.role in ALONG or name == SEQ_LENGTHS) and name not in chosen and is_theirs:
            masks[name if name not in names else f"{name}_{field.role}"] = name
    return masks


def keep_masks(source: Source, names: Names | None) -> Source:
    """For a source that has read `names` and `masks_beside`: keep the masks that are theirs."""
    if not names or not len(source):
        return source
    chosen = resolve({new: new for new in names}, source.fields, repr(source))
    masks = {name: field for name, field in source.fields.items() if name not in chosen}
    if masks.keys() <= source.aligned.keys():
        return source
    # A mask's name starts like the one that its tokens had before they were renamed.
    leaders = {n: new for n in masks for new, old in names.items() if named_leader(n, [old])}
    leaders = {name: new for name, new in leaders.items() if masks[name].role in MASKS}
    leaders |= companions(source, {n: f for n, f in masks.items() if n not in leaders}, chosen)
    side = _Side(source, chosen, {name: name for name in leaders})
    return Selection([side], source.aligned | leaders, renames=False)


def selected(source: Source, names: Names | None) -> Source:
    """These features of a source with their masks, or all features if none are named."""
    if not names or not len(source):
        return source
    return select([(source, resolve(names, source.fields, repr(source)))])


def select(sides: Sequence[tuple[Source, Names]]) -> Source:
    """Put features of equally long sources side by side, each with its masks."""
    taken = {new for _, names in sides for new in names}
    found, leaders = [], {}
    for source, names in sides:
        found.append(side := _Side(source, names, {}))
        if not len(source):
            continue
        # A mask and its tokens may have been chosen as two sides, from the same data.
        chosen = {n: o for other, more in sides if _is_same(other, source) for n, o in more.items()}
        new_names = {old: new for new, old in reversed((chosen | names).items())}
        beside = {
            name: source.fields[name] for name in masks_beside(chosen, source.fields).values()
        }
        for mask, leader in companions(source, beside, new_names).items():
            if mask == leader and mask not in taken:
                side.masks[mask] = leaders[mask] = mask
            elif leader in names.values():
                is_free = len(sides) == 1 and mask not in taken
                name = mask if is_free else f"{new_names[leader]}_{mask}"
                side.masks[name], leaders[name] = mask, new_names[leader]
        for new, old in names.items():
            if source.aligned.get(old) in new_names:
                leaders[new] = new_names[source.aligned[old]]
    return Selection(found, leaders)


def _is_same(one: Source, other: Source) -> bool:
    """Identities are asked for only where they matter, since they may take a read."""
    if one is other:
        return True
    return bool(len(one) and one.aligned and one.identity) and one.identity == other.identity


class _Side(NamedTuple):
    """A source, the features that were chosen from it, and the masks that come along."""

    source: Source
    chosen: Names
    masks: Names


class Selection(Source):
    """Example i holds some features of example i of each of some equally long sources.

    Args:
        leaders: the feature that each aligned one follows, by their new names.
        renames: False if the source has made this choice already, and so has its identity.
    """

    def __init__(
        self, sides: Sequence[_Side], leaders: Mapping[str, str], *, renames: bool = True
    ) -> None:
        self._chosen = [(side.source, side.chosen) for side in sides]
        self._sides = [(side.source, side.chosen | side.masks) for side in sides]
        self._leaders, self._renames = leaders, renames
        self.cost = max(side.source.cost for side in sides)
        self.unasked = [name for side in sides for name in side.masks]

    def __repr__(self) -> str:
        return f"Selection({', '.join(f'{list(names)} of {of!r}' for of, names in self._sides)})"

    def __len__(self) -> int:
        return len(self._sides[0][0])

    def find_fields(self) -> Fields:
        return {
            new: renamed_field(source.fields.get(old, Field(None)), new, self._leaders.get(new))
            for source, names in self._sides
            for new, old in names.items()
        }

    def find_lengths(self) -> Lengths:
        lengths = {}
        for source, names in self._sides:
            known, aligned = source.lengths, source.aligned
            for new, old in names.items():
                # A mask that is kept without its tokens has their lengths as its own.
                if new not in self._leaders and aligned.get(old, old) in known:
                    lengths[new] = known[aligned.get(old, old)]
        if not lengths:
            raise no_sequences("The selection", self.fields)
        return lengths

    def find_identity(self) -> str | None:
        if not self._renames:
            return self._chosen[0][0].identity
        chosen = [(source.identity, list(names.values())) for source, names in self._chosen]
        return digest(chosen) if all(identity for identity, _ in chosen) else None

    def locate(self, index: int) -> str:
        return self._sides[0][0].locate(index)

    def _reads(self, wanted: Collection[str]) -> Iterator[tuple[Source, Names]]:
        """A feature that was chosen under two names is read twice, since its spans may differ."""
        for source, names in self._sides:
            left = {new: old for new, old in names.items() if new in wanted}
            while left:
                read = {new: old for old, new in {old: new for new, old in left.items()}.items()}
                yield source, read
                left = {new: old for new, old in left.items() if new not in read}

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        for source, names in self._reads(spans):
            found = source.read(ids, {old: spans[new] for new, old in names.items()})
            columns |= {new: found[old] for new, old in names.items()}
        return columns

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        for source, names in self._reads(spans):
            source.prefetch(ids, {old: spans[new] for new, old in names.items()})

    def _side_by_side(self, *examples: Example) -> Example:
        return {
            new: example[old]
            for example, (_, names) in zip(examples, self._sides, strict=True)
            for new, old in names.items()
        }

    def examples(self, ids: Ints) -> list[Example]:
        return list(map(self._side_by_side, *(source.examples(ids) for source, _ in self._sides)))

    def __iter__(self) -> Iterator[Example]:
        return map(self._side_by_side, *(source for source, _ in self._sides))
