"""Which fields of a source are planned: sequences that look like data, or numbers as lengths."""

import logging
import re
from collections.abc import Mapping

import numpy as np

from agnoload.core.fields import Field
from agnoload.core.ragged import Array, Ints
from agnoload.core.source import Source, blocks

logger = logging.getLogger("agnoload")

_PLACES = re.compile(
    r"(^|[/_])(start|end|offset|span|bbox|box)(s|es)?($|_(idx|index|char|pos))", re.I
)
_EMBEDDING = re.compile(r"emb|vec", re.I)
# Text has at most this many characters for each of its tokens, on any tokeniser.
_MOST_CHARACTERS = 16
_FEW = 4
_EXAMPLES_AT_ONCE = 2**14


def check_choice(source: Source, shown: str) -> None:
    """Where no field was named, ask before planning numbers that only annotate a text.

    SQuAD, say, has texts and the offsets of its answers, and only the offsets have lengths.
    """
    if all(field.dtype is not None for field in source.fields.values()):
        return
    example = source[0]
    texts = {name: len(value) for name, value in example.items() if isinstance(value, str)}
    if not texts or not source.lengths:
        return
    doubts, may_be_data = {}, False
    for name, lengths in source.lengths.items():
        field, mean = source.fields[name], float(lengths.mean())
        if _PLACES.search(name):
            doubts[name] = "is named like positions"
        elif mean < _FEW and max(mean, 1) * _MOST_CHARACTERS < max(texts.values()):
            doubts[name] = f"has {mean:.1f} numbers an example, too few to be the text's tokens"
            may_be_data |= field.role == "tokens"
        elif field.is_flat and np.dtype(field.dtype).kind == "f" and not np.ptp(lengths):
            doubts[name] = "has as many floats in every example, as an embedding does"
            may_be_data |= not _EMBEDDING.search(name)  # Clips of audio may be equally long too.
    why = "; ".join(f"{name!r} {doubt}" for name, doubt in doubts.items())
    rest = ",".join(name for name in source.lengths if name not in doubts)
    if not rest and not may_be_data:
        raise ValueError(
            f"{shown} has the texts {list(texts)}, and no field that looks like their tokens: "
            f"{why}. Tokenise the text with `agnoload prepare`, and plan its store. To plan those "
            f"numbers after all, pass --features {','.join(doubts)}."
        )
    if not rest:
        logger.warning(
            "In %s, %s. To plan the texts, tokenise them with `agnoload prepare`. If those numbers "
            "are the data, say so with --features %s.",
            *(shown, why, ",".join(doubts)),
        )
    elif doubts:
        logger.warning("In %s, %s. To leave that out, pass --features %s.", shown, why, rest)


def sequence_lengths(source: Source, shown: str) -> dict[str, Array]:
    """The source's lengths. If it has none, the error says what else could be planned."""
    if any(field.follows for field in source.fields.values()):
        return dict(source.lengths)
    numbers = [name for name, field in source.fields.items() if _is_number(field)]
    hint = "".join(f" If {n!r} gives the length, pass --length-field {n}." for n in numbers[:3])
    raise ValueError(
        f"{shown} has no sequences of numbers to plan. Tokenise text with `agnoload prepare`, or "
        f"choose other --features.{hint}"
    )


def _is_number(field: Field) -> bool:
    is_one = field.follows is None and not field.shape
    return is_one and field.dtype is not None and field.dtype.kind in "iuf"


def as_lengths(
    source: Source, fields: Mapping[str, str], scale: float | dict[str, float] | None, shown: str
) -> dict[str, Ints]:
    """Each field's numbers, times `scale` and rounded up. `scale` may be None, or by feature."""
    scales = scale if isinstance(scale, dict) else dict.fromkeys(fields, scale)
    if scales.keys() - fields.keys():
        raise ValueError(f"--length-scale names {list(scales)}. Name some of {list(fields)}.")
    lengths = {}
    for name, field in fields.items():
        values = _numbers(source, name, f"in {shown} {field!r}")
        # Rounding first keeps 1.1 * 100, which is a little over 110 in floats, at 110.
        scaled = np.round(values * (1 if scales.get(name) is None else scales[name]), 6)
        if (bad := ~((scaled >= 0) & (scaled < 2**31))).any():
            raise ValueError(
                f"In {shown}, example {bad.argmax()} has {values[bad.argmax()]} in "
                f"{field!r}, which gives no length. Check the field and --length-scale."
            )
        if scales.get(name) is None and (fraction := scaled % 1 > 0).any():
            raise ValueError(
                f"In {shown}, {field!r} has fractions such as {values[fraction.argmax()]}. "
                "Pass --length-scale with the frames or tokens in one unit, such as 100 for "
                "seconds of audio in frames of 10 ms."
            )
        lengths[name] = np.ceil(scaled).astype(np.int64)
    return lengths


def _numbers(source: Source, name: str, shown: str) -> Array:
    if not _is_number(field := source.fields.get(name, Field(None))):
        what = "a sequence. A sequence is planned by --features" if field.follows else "not one"
        raise ValueError(f"--length-field needs a number, but {shown} is {what}.")
    parts = (source.fetch(ids, {name: None}) for ids in blocks(len(source), _EXAMPLES_AT_ONCE))
    column = np.concatenate([np.asarray(part[name]) for part in parts])
    # A float32 is read as the decimal that it was written from.
    return (column.astype(str) if column.dtype == np.float32 else column).astype(np.float64)
