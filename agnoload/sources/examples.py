"""Sources that are read an example at a time: any sequence, and whatever is behind a transform.

Their fields come from their first example, and their lengths from a scan.
"""

import dataclasses
import hashlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from agnoload.core.fields import (
    ALONG,
    MASKS,
    SEQ_LENGTHS,
    Field,
    Fields,
    Role,
    renamed_field,
    sequence_field,
    usual_role,
)
from agnoload.core.ragged import (
    Array,
    Column,
    DType,
    Ints,
    Ragged,
    Scattered,
    are_long,
    merge,
    offsets_of,
)
from agnoload.core.source import (
    Cost,
    Example,
    Lengths,
    Source,
    Spans,
    companions,
    leads,
    masks_in,
    narrowed,
    no_sequences,
    spread,
)
from agnoload.files.locations import Location
from agnoload.sources.cache import cached_arrays, digest, entry
from agnoload.sources.selection import Names, masks_beside, resolve
from agnoload.sources.workers import num_cores, run_jobs

_PROBES = 32
_FETCH_AT_ONCE = 2048  # Remote examples that a scan asks for together, so in few requests.
_READ_AT_ONCE = 32  # Examples may be minutes of audio, so few are held at a time.
_NUMBERS = "biufcV"  # bfloat16 and its kin have the kind V.


def as_example(item: Any) -> Example:
    """Flatten whatever a data set or a transform returned, with numbers as NumPy values.

    >>> as_example({"text": {"en": "Hi"}, "ids": [4, 2]})
    {'text/en': 'Hi', 'ids': array([4, 2])}
    >>> as_example([4, 2]), as_example(([4], [2]))
    ({'tokens': array([4, 2])}, {'0': array([4]), '1': array([2])})
    """
    if type(item) is dict:
        for name, value in item.items():
            if type(value) is not np.ndarray or type(name) is not str:
                break
        else:  # The usual result of a transform, which is read for every example of every batch.
            return item.copy()
    elif isinstance(item, str | bytes):
        return {"text" if isinstance(item, str) else "record": item}
    elif dataclasses.is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    elif hasattr(item, "_asdict"):
        item = item._asdict()
    elif isinstance(item, tuple) and not all(isinstance(part, Number) for part in item):
        item = dict(enumerate(item))
    elif not isinstance(item, Mapping):
        item = {"tokens": item}
    example: Example = {}
    _flatten(item, "", example)
    return example


def _flatten(nested: Mapping[Any, Any], prefix: str, example: Example) -> None:
    for key, value in nested.items():
        name = f"{prefix}{key}"
        if name in example:
            raise ValueError(f"Two features are both called {name!r} once flattened. Rename one.")
        if type(value) is np.ndarray or isinstance(value, str | bytes):
            example[name] = value
        elif type(value) is not list and isinstance(value, Mapping):
            _flatten(value, f"{name}/", example)
        else:
            example[name] = _as_numpy(value)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        if not value:
            return np.zeros(0, np.int64)  # NumPy would choose float64, which no token is.
        if isinstance(value[0], str | bytes | Mapping):
            return value
    elif hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # NumPy has no such type, and float32 is exact.
            value = value.float()
    try:
        array = np.asarray(value)
    except ValueError:  # Rows of unequal length.
        return value
    return array[()] if array.dtype.kind in _NUMBERS else value


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMBERS


def is_sequence(value: object) -> bool:
    """Whether a value of an example is a numeric sequence, which is what has a length."""
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in _NUMBERS


def fields_of(examples: Iterable[Example]) -> dict[str, Field]:
    """The fields of the first example. Later ones are read for those that it has empty or null."""
    fields: dict[str, Field] = {}
    unknown: list[str] | None = None
    for example in examples:
        names, unknown = list(example) if unknown is None else unknown, []
        for name in names:
            value = example.get(name)
            if value is None or (is_sequence(value) and value.shape == (0,)):
                # Any other type of number holds a byte, should another source have one.
                empty = sequence_field(name, np.dtype(np.uint8))
                fields[name] = fields.get(name, Field(None)) if value is None else empty
                unknown.append(name)
            elif not is_numeric(value):
                fields[name] = Field(None)
            else:
                dtype = value.dtype.newbyteorder("=")
                is_one = not value.ndim
                fields[name] = (
                    Field(dtype) if is_one else sequence_field(name, dtype, value.shape[1:])
                )
        if not unknown:
            break
    return fields


class LengthsKey(NamedTuple):
    """Where lengths are kept, and a name for the data and the transform that they came from."""

    folder: Location
    name: str


class Examples(Source):
    """A source that gives `examples`. Columns are stacked from those."""

    cost = Cost.DECODING
    key: LengthsKey | None = None
    names: Names | None = None  # The features that were chosen, on which cached lengths depend.

    @abstractmethod
    def examples(self, ids: Ints) -> list[Example]: ...

    def sample_ids(self) -> Ints:
        return spread(len(self))

    def find_fields(self) -> Fields:
        return fields_of(self._one(index) for index in self.sample_ids().tolist())

    def _one(self, index: int) -> Example:
        return self.examples(np.array([index]))[0]

    def read(self, ids: Ints, spans: Spans) -> dict[str, Column]:
        back = None
        if any(span is not None for span in spans.values()):  # Pieces may be of one example.
            ids, back = np.unique(ids, return_inverse=True)
        examples = self._having(ids, spans)
        columns: dict[str, Column] = {}
        for name, span in spans.items():
            column = self._stack(examples, ids, name)
            if back is not None:
                column = merge([column], back, column.dtype)
            columns[name] = column if isinstance(column, np.ndarray) else narrowed(column, span)
        return columns

    def _having(self, ids: Ints, names: Collection[str]) -> list[Example]:
        """Examples of which only these features are going to be read."""
        examples = self.examples(ids)
        _refuse_other_masks(self, examples, ids.tolist(), self.fields)
        return examples

    def _stack(self, examples: list[Example], ids: Ints, name: str) -> Column:
        """One feature of several examples, each checked against its field."""
        field = self.fields[name]
        values: list[Any] = [example.get(name) for example in examples]
        is_sequence = field.follows is not None
        if field.is_flat and set(map(type, values)) == {np.ndarray}:
            dtypes, ndims = {v.dtype for v in values}, {v.ndim for v in values}
            if ndims == {1} and {d.kind for d in dtypes} in ({"i"}, {"u"}, {"f"}, {"b"}):
                lengths = np.fromiter(map(len, values), np.int64, len(values))
                if len(dtypes) == 1 and dtypes.pop().isnative and are_long(lengths):
                    return Scattered.of(values, lengths)
                return Ragged.end_to_end(np.concatenate(values), lengths)
        arrays: list[Array] = []
        for number, example, value in zip(ids.tolist(), examples, values, strict=True):
            if name not in example:
                raise ValueError(
                    f"{self.locate(number)} has no feature {name!r}, only {list(example)}. "
                    "Use the same names in the plan and in every example."
                )
            if not is_numeric(value):
                raise ValueError(
                    f"{self.locate(number)} has {value!r:.60} in {name!r}, which is not an even "
                    "array of numbers. Tokenise it, or leave it out with features=[...]."
                )
            value = example[name]
            if is_sequence and value.shape[:1] == (0,):  # An empty list has no type of its own.
                value = np.empty((0, *field.shape), bool)
            if value.shape[is_sequence:] != field.shape or value.ndim < is_sequence:
                usual = ("n", *field.shape) if is_sequence else field.shape
                raise ValueError(
                    f"{self.locate(number)} has the shape {value.shape} in {name!r}, but others "
                    f"have {usual}. Only the first dimension of a sequence may vary."
                )
            arrays.append(value)
        if not is_sequence:
            return np.array(arrays)
        filled = [each for each in arrays if len(each)] or [arrays[0].astype(field.dtype)]
        return Ragged.end_to_end(np.concatenate(filled), np.array(list(map(len, arrays))))

    def find_lengths(self) -> Lengths:
        if not len(self):
            raise ValueError("The source has no examples, so it has no lengths. Check the data.")
        if not self._measured():
            raise no_sequences(self.locate(0), self.fields)
        probes = [self._probe(), self._probe()]
        if probes[0][0] != probes[1][0]:
            raise ValueError(
                "Reading the same examples twice gave different lengths, so no plan could hold. "
                "Make the length of each example the same every time: seed random crops by example."
            )
        if self.key is None:
            return self.scan()
        # The user vouches for a transform with cache_key=, and may forget to change it. What it
        # makes of some examples is therefore in the name too; only their lengths, if it is random.
        sample = probes[0] if probes[0] == probes[1] else probes[0][0]
        path = entry(self.key.folder, "lengths", self.key.name, len(self), self.names, sample)
        return cached_arrays(path, self.scan)

    def _measured(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.follows == name]

    def _probe(self) -> tuple[str, str]:
        """Hashes of the lengths, and of the values, of a few examples from all over the data."""
        lengths, values = [], hashlib.sha256()
        ids = spread(len(self), _PROBES)
        self._fetch_ahead(ids)
        for index in ids.tolist():
            for name, value in sorted(self._one(index).items()):
                if is_sequence(value):
                    lengths.append((name, len(value)))
                    values.update(value.tobytes())
        return digest(lengths), values.hexdigest()

    def _probe_lengths(self) -> str:
        return self._probe()[0]

    def _fetch_ahead(self, ids: Ints) -> None:
        if self.is_remote and len(ids):
            self.prefetch(ids, dict.fromkeys(self.fields))

    def scan(self) -> Lengths:
        size = len(self)
        step = min(max(size // (64 * num_cores()), 64), 16_384)
        jobs = [range(at, min(at + step, size)) for at in range(0, size, step)]
        advice = " (cache_key= would keep them)" if self.key is None else ""
        parts = run_jobs(
            self.measure,
            jobs,
            sizes=[len(job) for job in jobs],
            label=f"Measuring lengths{advice}",
            unit=" examples",
            trial=self._probe_lengths,
            # Sending a list to a worker would take longer than measuring it.
            share=self.cost > Cost.OBJECTS,
        )
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def measure(self, indices: range) -> Lengths:
        """The lengths of some examples. A misfit is refused now, and not in mid-run."""
        ids, lengths = np.arange(indices.start, indices.stop), []
        names = self._measured()
        self._fetch_ahead(ids[:_FETCH_AT_ONCE])
        for at in range(0, len(ids), _READ_AT_ONCE):
            if not at % _FETCH_AT_ONCE:
                self._fetch_ahead(ids[at + _FETCH_AT_ONCE :][:_FETCH_AT_ONCE])
            some = ids[at : at + _READ_AT_ONCE]
            for index, example in zip(some.tolist(), self.examples(some), strict=True):
                self.check_alike(example, index)
                lengths.append([len(example[name]) for name in names])
        return dict(zip(names, np.array(lengths, np.int32).T, strict=True))

    def check_alike(self, example: Example, index: int) -> None:
        found = {name: value for name, value in example.items() if is_sequence(value)}
        usual = {name: field for name, field in self.fields.items() if field.follows}
        if found.keys() != usual.keys():
            raise ValueError(
                f"{self.locate(index)} has the sequence features {sorted(found)}, but the first "
                f"example has {sorted(usual)}. Fix the missing or null value, fill it in with "
                "transform=, or leave the feature out of features=."
            )
        for name, value in found.items():
            dtype, shape = np.dtype(usual[name].dtype), usual[name].shape
            fits = value.dtype == dtype or np.can_cast(value.dtype, dtype, "same_kind")
            fits |= value.dtype.kind in "iu" and usual[name].holds_ids
            fits |= usual[name].role == "loss_mask"  # Weights may start with whole numbers.
            if len(value) and not (fits and value.shape[1:] == shape):
                raise ValueError(
                    f"{self.locate(index)} has {value.dtype}{list(value.shape)} in {name!r}, but "
                    f"the first example has {dtype}{['n', *shape]}. Give every example an array "
                    "of one dtype, that differs only in its first dimension."
                )


class Items(Examples):
    """Anything with `len` and `[i]`, such as a list or a data set, or the records of some files.

    If features are named, it has those and the masks that may be theirs.
    """

    def __init__(self, items: Any, names: Names | None = None, key: LengthsKey | None = None):
        self._items, self._size, self.key = items, len(items), key
        self.chosen: Names | None = None
        if isinstance(items, Source):
            self.cost = max(items.cost, Cost.OBJECTS)
        elif isinstance(items, list | tuple | np.ndarray):
            self.cost = Cost.OBJECTS
        if names and self._size:
            self._held = fields = self.find_fields()
            self.names = resolve(names, fields, self.locate(0))
            self.unasked = masks = masks_beside(self.names, fields)
            self.chosen = read = self.names | masks
            self._fields = {new: renamed_field(fields[old], new, None) for new, old in read.items()}

    def __repr__(self) -> str:
        return f"Items({self._size:,} examples from {type(self._items).__name__})"

    def __len__(self) -> int:
        return self._size

    def find_fields(self) -> Fields:
        """In a list, a reward or an advantage may be the int 0 in one example and 0.5 in others.

        Among classes and masks, a fraction is more likely a mistake, so they keep their type.
        """
        fields = dict(super().find_fields())
        if type(self._items) in (list, tuple) and self._size and type(self._items[0]) is dict:
            for name, first in self._items[0].items():
                is_plain = name in fields and fields[name].role not in ALONG and "label" not in name
                if is_plain and _may_be_floats(first) and _has_fractions(self._items, name):
                    fields[name] = fields[name]._replace(dtype=np.dtype(np.float64))
        return fields

    def find_identity(self) -> str | None:
        inner = getattr(self._items, "identity", None)
        return digest(inner, self.names) if isinstance(inner, str) else None

    def locate(self, index: int) -> str:
        return self._items.locate(index) if isinstance(self._items, Source) else f"Example {index}"

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        if isinstance(self._items, Source):
            self._items.prefetch(ids, {})

    def as_given(self, ids: Ints) -> list[Any]:
        """The items as they are, in one call where the data set has one for that."""
        items, indices, found = self._items, ids.tolist(), []
        if isinstance(items, Source):
            return items.examples(ids)
        try:
            # The class is asked, since a wrapper may pass on what it does not mean to offer.
            if callable(getattr(type(items), "__getitems__", None)):
                together = items.__getitems__(indices)
                # A torch Dataset may return a collated batch instead, which is of no use here.
                if isinstance(together, list) and len(together) == len(indices):
                    return together
            for index in indices:
                found.append(items[index])
        except Exception as error:
            alone = found or not hasattr(type(items), "__getitems__")
            which = indices[len(found)] if alone else f"one of {indices[:20]}"
            error.add_note(f"The source raised this while reading example {which}.")
            raise
        return found

    def _having(self, ids: Ints, names: Collection[str]) -> list[Example]:
        # Counting a step reads every host's masks. From a list of dicts, nothing else is converted.
        if type(self._items) in (list, tuple) and not self.chosen:
            items = self.as_given(ids)
            if set(map(type, items)) == {dict} and set().union(*items) <= self.fields.keys():
                with suppress(KeyError):
                    if {type(item[name]) for name in names for item in items} == {np.ndarray}:
                        return items
                    return [as_example({name: item[name] for name in names}) for item in items]
        return super()._having(ids, names)

    def examples(self, ids: Ints) -> list[Example]:
        examples = []
        for index, item in zip(ids.tolist(), self.as_given(ids), strict=True):
            example = as_example(_present(item, self, index))
            if self.chosen:
                if not all(old in example for old in (self.names or {}).values()):
                    resolve(self.names or {}, example, self.locate(index))
                if not example.keys() <= self._held.keys():
                    _refuse_other_masks(self, [example], [index], self._held)
                example = {new: example[old] for new, old in self.chosen.items() if old in example}
            examples.append(example)
        return examples


def _may_be_floats(value: object) -> bool:
    """Whether it is an int of Python's, or a list of such small ones that they are no token ids."""
    if type(value) is list:
        return len(value) > 0 and all(type(each) is int and abs(each) < 2 for each in value)
    return type(value) is int


def _has_fractions(items: Iterable[Any], name: str) -> bool:
    """Whether some example's value, or the last in its list, is a float that no integer holds."""
    values = (item.get(name) for item in items if type(item) is dict)
    lasts = (value[-1] if type(value) is list and value else value for value in values)
    return any(isinstance(last, float | np.floating) and last % 1 > 0 for last in lasts)


def _refuse_other_masks(
    source: Source, examples: list[Example], ids: list[int], known: Collection[str]
) -> None:
    for name in (n for n in set().union(*examples).difference(known) if usual_role(n) in MASKS):
        for index, example in zip(ids, examples, strict=True):
            if is_sequence(_as_numpy(example.get(name))):
                raise ValueError(
                    f"{source.locate(index)} has the mask {name!r}, but the first example has "
                    "none, so it would not be applied. Give every example the mask, with all "
                    "tokens on where none is to be left out, or mix the two kinds as two sources."
                )


def _present(item: Any, source: Source, index: int) -> Any:
    if item is None:
        raise ValueError(
            f"{source.locate(index)} is None, as from a filter or a transform that returns "
            "nothing. A plan needs an example at every index: filter the data beforehand."
        )
    return item


def as_source(data: Any) -> Source:
    return data if isinstance(data, Source) else Items(data)


class Transformed(Examples):
    """A function of each example. Masks that it does not return are carried past it.

    Args:
        is_raw: whether the function gets the items of an `Items` as they are.
        is_new: False to keep the identity of `inner`, as the states of such sources have it.
        cache_key: the user's name for the function, which states record.
    """

    action, copies = "transformed", False
    masks: Collection[str] = ()  # Features that are loss masks, though their names do not say so.

    def __init__(
        self,
        inner: Source,
        function: Callable[..., Any],
        key: LengthsKey | None = None,
        *,
        is_raw: bool = False,
        is_new: bool = True,
        cache_key: str | None = None,
    ) -> None:
        self._is_new, self.cache_key = is_new, cache_key
        self.inner, self.function, self.key, self._is_raw = inner, function, key, is_raw
        self.cost = max(inner.cost, Cost.DECODING)
        self._carried: dict[str, Field] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"

    def __len__(self) -> int:
        return len(self.inner)

    def find_identity(self) -> str | None:
        """What the function does is not in it."""
        inner = self.inner.identity
        return inner and (digest(inner, None) if self._is_new else inner)

    def locate(self, index: int) -> str:
        return self.inner.locate(index)

    def prefetch(self, ids: Ints, spans: Spans) -> None:
        self.inner.prefetch(ids, dict.fromkeys(self.inner.fields))

    def inputs(self, ids: Ints) -> list[Any]:
        """What the function gets. Arrays are widened, and are copies if `copies` says so."""
        inner = self.inner
        if inner.cost is Cost.ARRAYS and all(f.dtype is not None for f in inner.fields.values()):
            with suppress(ValueError):  # A null, which the function may be there to fill in.
                columns = inner.read(ids, dict.fromkeys(inner.fields))
                values = zip(*map(_fresh_values, columns.values()), strict=True)
                return [dict(zip(columns, each, strict=True)) for each in values]
        items = (
            inner.as_given(ids)
            if self._is_raw and isinstance(inner, Items)
            else inner.examples(ids)
        )
        return [_widened(item, self.copies) for item in items]

    def function_for(self) -> Callable[[Any, int], Any]:
        """The function of an item and its id, for one thread to use."""
        return lambda item, _: self.function(item)

    def _results(self, items: list[Any], ids: list[int]) -> list[Example]:
        examples, apply = [], self.function_for()
        for item, index in zip(items, ids, strict=True):
            try:
                result = None if item is None else apply(item, index)
            except StopIteration as error:
                # A loop above this would take it for the end of the data, and lose the rest.
                place = self.locate(index)
                raise RuntimeError(f"{place}: the transform raised {error!r}.") from error
            except Exception as error:
                error.add_note(f"{self.locate(index)} was being {self.action}.")
                raise
            examples.append(as_example(_present(result, self, index)))
        return examples

    def find_fields(self) -> Fields:
        """A mask keeps its role under its name. One that the function drops is carried along."""
        ids, before = self.sample_ids(), self._inner_fields()
        each = (self._results(self.inputs(one), one.tolist())[0] for one in ids[:, None])
        if not (leaders := companions(self.inner, before)):
            return fields_of(each)
        results, inputs = list(each), list(map(as_example, self.inputs(ids)))
        fields = fields_of(results)
        returned = [name for name in leaders if name in fields and fields[name].is_flat]
        fields |= {name: fields[name]._replace(role=before[name].role) for name in returned}
        made = {field.role for name, field in masks_in(fields).items() if name not in leaders}
        tokens = [
            n for n, field in fields.items() if field.follows and leads(n, field) and n != "labels"
        ]
        carried: dict[str, Field] = {}
        for name, leader in leaders.items() if tokens else ():
            lengths = _lengths_in(results if name in fields else inputs, name)
            alike = [other for other in tokens if _lengths_in(results, other) == lengths]
            candidates = alike or tokens
            follows = leader if leader in candidates else candidates[-1]
            if name == leader:
                carried |= {} if name in fields else {name: before[name]}
            elif name in returned and name in self.inner.aligned and alike:
                fields[name] = fields[name]._replace(follows=follows)
            elif name not in fields and _is_carried(before[name].role, made, fits=bool(alike)):
                carried[name] = before[name]._replace(follows=follows)
        self._carried, self.unasked = carried, {*carried, *self.inner.unasked}
        return fields | carried

    def _inner_fields(self) -> Fields:
        fields = self.inner.fields
        named = [n for n in self.masks if n in fields and fields[n].is_flat and leads(n, fields[n])]
        return {**fields, **{name: fields[name]._replace(role="loss_mask") for name in named}}

    def _measured(self) -> list[str]:
        return [name for name in super()._measured() if name not in self._carried]

    def _finished(self, items: list[Any], ids: list[int]) -> list[Example]:
        inner = self.inner.fields
        may_carry = any(
            f.role in ALONG or n in (SEQ_LENGTHS, *self.masks) for n, f in inner.items()
        )
        fields = self.fields if may_carry else {}  # This finds `_carried`.
        # They are copied first, since the function may change its item in place.
        given = map(as_example, items) if self._carried else ()
        masks = [{n: np.array(item[n]) for n in self._carried if n in item} for item in given]
        examples = self._results(items, ids)
        if self.inner.cost is not Cost.ARRAYS and all(type(item) is dict for item in items):
            has_others = not set().union(*items) <= inner.keys()
            if has_others and not masks_in(self.fields):  # Else the function has seen to them.
                _refuse_other_masks(self, items, ids, inner)
        for example, own in zip(examples, masks, strict=False):
            for name, mask in own.items():
                tokens = example.get(fields[name].follows or "", ())
                is_mask = fields[name].role in MASKS
                example.setdefault(name, _fitted(mask, fields[name], tokens) if is_mask else mask)
        return examples

    def examples(self, ids: Ints) -> list[Example]:
        return self._finished(self.inputs(ids), ids.tolist())

    def __iter__(self) -> Iterator[Example]:
        if self._is_raw:
            return super().__iter__()
        # The inner source may have a quicker way to read in order.
        return (
            self._finished([_widened(item, self.copies)], [index])[0]
            for index, item in enumerate(self.inner)
        )


def _lengths_in(examples: list[Example], name: str) -> list[tuple[int, ...]]:
    return [np.shape(example.get(name, 0))[:1] for example in examples]


def _is_carried(role: Role, made: Collection[Role], *, fits: bool) -> bool:
    """Whether a mask that a function drops still applies, given the roles of those that it made."""
    if role == "positions":
        return True
    if role == "padding_mask":
        return fits and role not in made  # If the lengths have changed, the padding is gone.
    # A function that makes a mask of its own has taken charge of the loss.
    return "loss_mask" not in made and (fits or "labels" not in made)


def _fitted(mask: Array, field: Field, tokens: Array) -> Array:
    """A carried mask for its tokens. Batches refuse one that has some off and does not fit."""
    is_on = mask >= 0 if field.role == "labels" else mask == 1
    if len(mask) == len(tokens) or not (field.role == "padding_mask" or is_on.all()):
        return mask
    return (
        np.array(tokens, mask.dtype) if field.role == "labels" else np.ones(len(tokens), mask.dtype)
    )


def _wide_type(values: Array) -> DType:
    """Token ids become int32 or wider. In a store's uint16, -100 would silently wrap round."""
    is_narrow = values.ndim == 1 and values.dtype.char in "bBhHI"
    return np.promote_types(values.dtype, np.int32) if is_narrow else values.dtype


def _fresh_values(column: Column) -> list[Any]:
    if isinstance(column, np.ndarray):
        return list(column)
    values = column.flatten()
    values, edges = values.astype(_wide_type(values), copy=False), offsets_of(column.lengths)
    return [values[start:end] for start, end in itertools.pairwise(edges.tolist())]


def _widened(item: Any, copies: bool) -> Any:
    if type(item) is not dict and not (copies and isinstance(item, Mapping)):
        return item
    item = dict(item)
    for name, value in item.items():
        if isinstance(value, np.ndarray):
            item[name] = value.astype(_wide_type(value), copy=copies)
        elif copies and isinstance(value, list):
            item[name] = value.copy()
    return item
