"""From examples to the slots of rows, and a model's outputs back to examples in their order."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agnoload.core.checks import whole_number
from agnoload.views.arrays import Array, sharded_like, take_slots, to_numpy, where, whole_rows
from agnoload.views.layout import without_filler
from agnoload.views.segments import AnyBatch, entry_ids, has_places, planned


def per_token(
    batch: AnyBatch, values: str | Array, feature: str | None = None, *, pad_value: float = 0
) -> Array:
    """Spread a per-example value over each example's slots, as [rows, length, ...].

    Args:
        batch: a batch.
        values: the key of a per-example value, such as `"source_ids"`, or an array whose leading
            axes are those of `example_ids`.
        feature: the sequence, if the batch has several.
        pad_value: for the slots that are padding.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [7, 8, 9], "label": 4}, {"tokens": [5, 6], "label": 3}]
    >>> batch = Batches(source, pack([3, 2], max_tokens=6, row_length=6))[0]
    >>> per_token(batch, "label", pad_value=-1).tolist()
    [[4, 4, 4, 3, 3, -1]]
    """
    entries = entry_ids(batch, planned(batch, feature))
    if isinstance(values, str):
        if values not in batch:
            raise ValueError(
                f"The batch has no {values!r}. Pass one of {sorted(batch)}, or for each example's "
                "source make it with Batches(..., extra_keys=['source_ids'])."
            )
        values = batch[values]
    wanted = tuple(batch["example_ids"].shape)
    if tuple(values.shape[: len(wanted)]) != wanted:
        raise ValueError(
            f"The values have shape {tuple(values.shape)}. Pass one for each example, as in "
            f"example_ids: {wanted}."
        )
    by_entry = whole_rows(values if has_places(batch) else values[:, None])
    spread = take_slots(by_entry, whole_rows(entries - 1).clip(0, None))
    return where(entries > 0, sharded_like(spread, entries), pad_value)


class RowPlace(NamedTuple):
    """Where a piece lay. `is_last` is False in a row that is not packed."""

    step: int
    pieces_in_step: int
    is_first: bool
    is_last: bool
    is_row_full: bool


class Piece(NamedTuple):
    """The output for one example, or for one piece of a split one.

    Attributes:
        example: its index in the source.
        start: the first token of the example that it covers.
        values: a NumPy array of [tokens, ...], or the example's one value.
        per_token: whether `values` has one element for each token.
        place: None unless the plan splits examples. It shows whether the example may go on.
    """

    example: int
    start: int
    values: NDArray[Any]
    per_token: bool = True
    place: RowPlace | None = None


def unpack(batch: AnyBatch, outputs: Array, feature: str | None = None) -> list[Piece]:
    """Cut outputs into a `Piece` for each example, empty ones included, in row order.

    Tokens come back in the order of their positions, also after `zigzag` or `pad_left`. A row that
    another tool packed counts as one example.

    Args:
        batch: the batch that the outputs are for.
        outputs: [rows, length, ...]. They may lack the filler rows. For rows that overlap they may
            lack the last slot, as after `shift_rows`; a token that is never an input then has no
            output.
        feature: the sequence, if the batch has several.

    >>> from agnoload import Batches, pack
    >>> source = [{"tokens": [5, 6]}, {"tokens": [7, 8, 9]}]
    >>> batch = Batches(source, pack([2, 3], max_tokens=6, row_length=6))[0]
    >>> [(piece.example, piece.values.tolist()) for piece in unpack(batch, batch["tokens"] * 10)]
    [(1, [70, 80, 90]), (0, [50, 60])]
    """
    feature, batch = planned(batch, feature), _rows_for(batch, outputs)
    segments, positions = (to_numpy(batch[feature + k]) for k in ("_segment_ids", "_positions"))
    entries = to_numpy(entry_ids(batch, feature))
    last, is_full = entries.max(1) * has_places(batch), np.asarray(entries.all(1))
    step = int(batch.get("step", -1)), int(batch.get("num_examples", -1))
    may_overlap = f"{feature}_num_row_targets" in batch or f"{feature}_num_tokens" not in batch
    is_shifted = may_overlap and np.shape(outputs)[1:2] == (segments.shape[1] - 1,)
    if is_shifted:
        # A row's last token is only a target there. Its output comes from the row that it starts.
        entries = entries[:, :-1] * (entries[:, 1:] > 0)
        segments, positions = segments[:, :-1], positions[:, :-1]
    values = _checked(outputs, entries.shape, f"each slot of {feature!r}")
    ids, starts = _entries(batch)
    real, per_row = entries > 0, ids.size // len(entries)
    entry = (np.arange(len(entries))[:, None] * per_row + entries - 1)[real]
    lengths = np.bincount(entry, minlength=ids.size)
    ends, tokens = (
        lengths.cumsum(),
        values[real][np.lexsort((positions[real], segments[real], entry))],
    )

    def piece(k: int) -> Piece:
        row, column = divmod(k, per_row)
        place = RowPlace(*step, column == 0, column + 1 == int(last[row]), bool(is_full[row]))
        own = tokens[ends[k] - lengths[k] : ends[k]]
        return Piece(
            int(ids[k]), int(starts[k]), own, True, place if "example_starts" in batch else None
        )

    return [
        piece(k) for k in np.flatnonzero((ids >= 0) & ((lengths > 0) | (not is_shifted))).tolist()
    ]


def unpack_examples(batch: AnyBatch, outputs: Array) -> list[Piece]:
    """`unpack` for one output an example.

    Args:
        batch: the batch that the outputs are for.
        outputs: [rows, ...], or [rows, max_segments, ...] if packed.
    """
    batch = _rows_for(batch, outputs)
    shape = tuple(batch["example_ids"].shape)
    values = _checked(outputs, shape, "each of example_ids")
    ids, starts = _entries(batch)
    real = ids >= 0
    found = zip(ids[real].tolist(), starts[real].tolist(), values[real.reshape(shape)], strict=True)
    return [Piece(example, start, np.asarray(value), False) for example, start, value in found]


def in_dataset_order(
    pieces: Iterable[Piece], examples: int | ArrayLike, *, lengths: ArrayLike | None = None
) -> list[NDArray[Any]]:
    """One output an example, in the order of the source. Split examples are joined.

    Args:
        pieces: those of all steps and hosts.
        examples: how many the source has or, if the plan drops some, `plan.kept_examples()`.
        lengths: the tokens to expect of each example of the source. They are needed, and asked for,
            only if the plan splits examples and one of them ends just where it could be cut.

    Raises:
        ValueError: if an example or a piece is repeated or missing.

    >>> pieces = [Piece(1, 0, np.array([5])), Piece(0, 2, np.array([9])), Piece(0, 0, np.ones(2))]
    >>> [values.tolist() for values in in_dataset_order(pieces, 2)]
    [[1.0, 1.0, 9.0], [5]]
    """
    found: dict[int, list[Piece]] = {example: [] for example in _expected(examples)}
    sizes = None if lengths is None else np.asarray(lengths)
    if sizes is not None and (sizes.ndim != 1 or len(sizes) <= max(found, default=-1)):
        raise ValueError(
            f"lengths has shape {sizes.shape}. Pass one feature's, for every example of the source."
        )
    for piece in pieces:
        if not isinstance(piece, Piece):
            raise ValueError(
                f"pieces holds a {type(piece).__name__}. Join the results of unpack in one flat "
                "list: pieces += unpack(batch, outputs)."
            )
        if piece.example not in found:
            raise ValueError(
                f"There is an output for example {piece.example}, which is not among the "
                f"{len(found):,} expected. Pass the size of the source that was planned."
            )
        found[piece.example].append(piece)
    if missing := [example for example, parts in found.items() if not parts]:
        raise ValueError(
            f"{len(missing):,} of {len(found):,} examples have no output (first: example "
            f"{missing[0]}). Gather every step from every host. If the plan drops examples, pass "
            "plan.kept_examples()."
        )
    for parts in found.values():
        parts.sort(key=lambda piece: piece.start)
    joined = [
        _joined(parts, None if sizes is None else int(sizes[example]))
        for example, parts in found.items()
    ]
    if sizes is None:
        _require_last_pieces(list(found.values()))
    return joined


def _require_last_pieces(examples: list[list[Piece]]) -> None:
    """Refuse an example whose last known piece ends where the plan may have cut it.

    `pack` and `bucket` cut pieces of one length, the longest. `chunk` cuts at the ends of full
    rows, so only the first piece of a row goes on with an example. The last row of a shuffled pass
    may be short and end within an example too, whose rest has then come in an earlier row.
    """
    pieces = [(piece, piece.place) for parts in examples for piece in parts if piece.place]
    longest = max((len(piece.values) for piece, _ in pieces), default=0)
    is_chunk = any(len(piece.values) < longest for parts in examples for piece in parts[:-1])
    may_be_chunk = is_chunk or all(place.is_first for piece, place in pieces if piece.start)
    seen = Counter(place.step for _, place in pieces)
    complete = {place.step for _, place in pieces if seen[place.step] == place.pieces_in_step}
    first_gap = next(step for step in range(len(complete) + 1) if step not in complete)
    for *_, last in examples:
        if last.place is None:
            continue
        has_all_before = 0 <= last.place.step < first_gap
        ends_chunk = last.place.is_last and (last.place.is_row_full or not has_all_before)
        if (may_be_chunk and ends_chunk) or (not is_chunk and len(last.values) == longest):
            raise ValueError(
                f"The outputs of example {last.example} end at token "
                f"{last.start + len(last.values)}, where the plan may have split it, so its last "
                "piece may be missing. Pass lengths=, the tokens of each example of the source."
            )


def _expected(examples: Any) -> list[int]:
    if np.ndim(examples) == 0:
        return list(range(whole_number("examples", examples, 0)))
    indices = np.asarray(examples)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise ValueError(
            f"examples is {indices.dtype} of shape {indices.shape}. Pass a count, or indices."
        )
    return [int(index) for index in np.unique(indices)]


def _joined(parts: list[Piece], length: int | None) -> NDArray[Any]:
    example = parts[0].example
    if len({piece.start for piece in parts}) < len(parts):
        raise ValueError(
            f"Example {example} has more than one output. Evaluate one epoch, and take each shard "
            "from one host only."
        )
    if not all(piece.per_token for piece in parts):
        if parts[-1].start:
            raise ValueError(
                f"Example {example} is split, and has a value for each piece. Use unpack on "
                "per-token outputs, and reduce them after they are joined."
            )
        return parts[0].values
    starts = [piece.start for piece in parts]
    ends = [piece.start + len(piece.values) for piece in parts]
    if starts != [0, *ends[:-1]] or length not in (None, ends[-1]):
        raise ValueError(
            f"The outputs of example {example} cover the tokens "
            f"{list(zip(starts, ends, strict=True))}, not each "
            f"{'' if length is None else f'of its {length} '}exactly once. Gather every step of "
            "one plan from every host."
        )
    return np.concatenate([piece.values for piece in parts])


def _rows_for(batch: AnyBatch, outputs: Array) -> AnyBatch:
    """The batch, without its filler rows if the outputs have none for them."""
    rows = np.shape(outputs)[:1]
    if rows == batch["example_ids"].shape[:1]:
        return batch
    smaller = without_filler({key: to_numpy(value) for key, value in batch.items()})
    return smaller if rows == smaller["example_ids"].shape[:1] else batch


def _entries(batch: AnyBatch) -> tuple[NDArray[Any], NDArray[Any]]:
    """The example and first token of every place for a segment, flat."""
    ids = to_numpy(batch["example_ids"]).reshape(-1)
    if "example_starts" in batch:
        return ids, to_numpy(batch["example_starts"]).reshape(-1)
    return ids, np.zeros_like(ids)


def _checked(outputs: Array, shape: tuple[int, ...], what: str) -> NDArray[Any]:
    values = to_numpy(outputs)
    if values.shape[: len(shape)] != shape:
        raise ValueError(
            f"The outputs have shape {values.shape}. Pass one for {what}, in an array whose "
            f"shape starts with {shape}."
        )
    return values
