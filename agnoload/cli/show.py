"""`agnoload show`: print examples, or the rows of a step, as the text that is trained on."""

import argparse
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.batches import Batches
from agnoload.batching.masks import Masks
from agnoload.cli.parser import Add, Parser, add_tokenizer, chosen, in_flags
from agnoload.cli.plan.data import own_options, split_name
from agnoload.cli.plan.flags import SOURCE, add_source_flags, planner_and_options
from agnoload.core.fields import MASKS, Role, is_per_token
from agnoload.core.ragged import Ints
from agnoload.core.source import Source, find_leaders, heads, leads, spread
from agnoload.formats.opening import open_source
from agnoload.planning.plan import Plan
from agnoload.preparing.tokenisers import Tokeniser, load_tokeniser

NUM_EXAMPLES = 3
GREEN, PLAIN = "\x1b[32m", "\x1b[0m"
CONTEXT_TOKENS = 8
# A flat file may be one example of billions of tokens.
MAX_TOKENS_SHOWN = 100_000
PLAN_OPTIONS = ("max_tokens", "row_length", "too_long", "seed")
DESCRIPTION = "Print tokens as text, with loss tokens, example edges and padding marked."
EXAMPLES = """examples:
  agnoload show chats --tokenizer tokenizer.json --examples 0:5,70
  agnoload show chats --tokenizer tokenizer.json --step 0 --max-tokens 4096 --row-length 1024
  agnoload show web=web code=code --tokenizer tokenizer.json --step 81300 --plan run.plan
"""


def add_flags(parser: Parser) -> None:
    parser.epilog = EXAMPLES
    add: Add = parser.add_argument
    add("paths", nargs="+", metavar="[NAME=]STORE", help="any source; several for a mixture's plan")
    add_tokenizer(add)
    numbers = f"numbers and ranges, from 0, such as 0:5,70 (default: 0:{NUM_EXAMPLES})"
    add("--examples", metavar="N,N:N", help=numbers)
    add_source_flags(parser.group("data"))

    add = parser.group("the rows of a step")
    add("--step", type=int, metavar="K", help="default: 0, if a plan is given")
    add("--plan", metavar="FILE", help="a saved plan, for exactly the rows of a run")
    add("--max-tokens", type=int, metavar="N", help="or plan here, with this budget")
    add("--row-length", type=int, metavar="N", help="and pack into rows of this length")
    add("--too-long", choices=["error", "drop", "truncate", "split"], help="default: error")
    add("--seed", type=int, metavar="K", help="default: 0")


def run(arguments: argparse.Namespace) -> None:
    try:
        _show(arguments)
    except ValueError as error:
        raise ValueError(in_flags(str(error), (*SOURCE, *PLAN_OPTIONS))) from error


def _show(arguments: argparse.Namespace) -> None:
    is_step = bool(chosen(arguments, (*PLAN_OPTIONS, "plan", "step")))
    if is_step and arguments.examples is not None:
        raise ValueError("--examples cannot go with the options for a step. Pass one or the other.")
    if "plan" in arguments and chosen(arguments, PLAN_OPTIONS):
        raise ValueError("A saved plan has its own options. Pass --plan or --max-tokens, not both.")
    if is_step and not chosen(arguments, ("plan", "max_tokens")):
        raise ValueError("A step needs a plan. Pass --plan FILE, or --max-tokens to make one.")
    if arguments.paths[1:] and "plan" not in arguments:
        raise ValueError("Several stores need the --plan that mixes them. Or name only one.")
    sources = _open(arguments.paths, chosen(arguments, SOURCE))
    first = next(iter(sources.values()))
    marker = Marker.for_stream(load_tokeniser(arguments.tokenizer), sys.stdout)
    if not is_step:
        lines = _examples(first, _numbers(arguments.examples, len(first)), marker)
    else:
        if "plan" in arguments:
            plan = Plan.load(arguments.plan)
        else:
            planner, options = planner_and_options(arguments)
            plan = planner(first.lengths, **options)
        lines = _rows(sources, plan, getattr(arguments, "step", 0), marker)
    for line in lines:
        print(line)


@dataclass(frozen=True)
class Marker:
    r"""Writes sequences and rows, each on one line, with marks that need no colour to be read.

    Attributes:
        marks: Five characters: around loss tokens, between examples, and around padding. Where the
            data hold one of them, it is escaped, as are control characters.
        has_colour: Whether loss tokens are green as well.

    >>> from agnoload.preparing.tokenisers import Bytes
    >>> marker = Marker(Bytes(b""), tuple("[]|{}"))
    >>> print(marker.sequence(np.array([*b"[1]\n2"]), np.arange(5) == 4))
    \[1\]\n[2]
    """

    tokeniser: Tokeniser
    marks: tuple[str, ...]
    has_colour: bool = False

    @classmethod
    def for_stream(cls, tokeniser: Tokeniser, stream: IO[str]) -> Self:
        is_unicode = (getattr(stream, "encoding", None) or "utf").lower().startswith("utf")
        has_colour = stream.isatty() and not os.environ.get("NO_COLOR")
        return cls(tokeniser, tuple("⟦⟧┃⟨⟩" if is_unicode else "[]|{}"), has_colour)

    def legend(self, *, has_masks: bool, has_rows: bool = False) -> str:
        start, stop, edge, left, right = self.marks
        loss = f"Tokens {start}within these marks{stop} carry loss."
        rows = f" {edge} stands between examples, and {left}...{right} counts padding."
        return (loss if has_masks else "The data have no loss mask.") + rows * has_rows

    def row(self, ids: Ints, loss: NDArray[np.bool_] | None, segments: Ints) -> str:
        """A row of a batch. `segments` numbers its examples, and is 0 for padding."""
        *_, edge, left, right = self.marks
        parts = [
            self.sequence(ids[start:stop], None if loss is None else loss[start:stop])
            if segments[start]
            else f"{left}{stop - start:,} padding{right}"
            for start, stop in _runs(segments)
        ]
        return edge.join(parts)

    def sequence(self, ids: Ints, loss: NDArray[np.bool_] | None) -> str:
        tokens, text = ids.tolist(), ""
        opening, closing = self.marks[:2]
        if self.has_colour:
            opening, closing = GREEN + opening, closing + PLAIN
        for start, stop in _runs(np.zeros(len(ids), bool) if loss is None else loss):
            part = self._escape(self._decode(tokens, start, stop))
            text += opening + part + closing if loss is not None and loss[start] else part
        return text

    def _decode(self, tokens: list[int], start: int, stop: int) -> str:
        """Decode after a few earlier tokens, as many tokenisers drop a space at the very start."""
        decode, first = self.tokeniser.decode, max(start - CONTEXT_TOKENS, 0)
        before, text = decode(tokens[first:start]), decode(tokens[first:stop])
        return text[len(before) :] if text.startswith(before) else decode(tokens[start:stop])

    def _escape(self, text: str) -> str:
        own = (*self.marks, "\\")
        return "".join(
            f"\\{c}" if c in own else c if c.isprintable() else ascii(c)[1:-1] for c in text
        )


def _runs(values: Ints | NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Where each run of equal values starts and stops."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return list(pairwise([0, *changes.tolist(), len(values)])) if len(values) else []


def _open(paths: list[str], options: Mapping[str, Any]) -> dict[str, Source]:
    named: dict[str, str] = {}
    for name, path in map(split_name, paths):
        if name in named:
            raise ValueError(f"Two stores are called {name!r}. Give each its own name.")
        named[name or f"#{len(named)}"] = path
    return {n: open_source(path, **own_options(options, n, named)) for n, path in named.items()}


def _numbers(given: str | None, size: int) -> list[int]:
    """The example numbers that `--examples` names.

    >>> _numbers("0:2,7", size=10)
    [0, 1, 7]
    """
    numbers: list[int] = []
    for item in (given or f":{NUM_EXAMPLES}").split(","):
        found = re.fullmatch(r"(\d+)|(\d*):(\d*)", item.strip())
        start = int(found[1] or found[2] or 0) if found else size
        stop = start + 1 if not found or found[1] else min(int(found[3] or size), size)
        if not start < stop <= size:
            raise ValueError(
                f"--examples has {item!r}, and there are {size:,} examples, counted from 0. Pass "
                "numbers or ranges, such as 0:5,70."
            )
        numbers += range(start, stop)
    return numbers


def _token_features(source: Source) -> dict[str, dict[str, Role]]:
    """Each sequence of token ids, with its own role and those of the features that go with it."""
    fields = source.fields
    beside = {n: f for n, f in fields.items() if f.role in MASKS or is_per_token(n)}
    leaders = source.aligned | find_leaders(source, beside)
    found = {
        name: {n: f.role for n, f in fields.items() if name in (n, leaders.get(n))}
        for name, field in fields.items()
        if field.holds_ids and name not in leaders and leads(name, field)
    }
    if not found:
        raise ValueError(
            f"None of the features {list(fields)} holds token ids. If they are text, tokenise "
            "them first with agnoload prepare."
        )
    return found


def _examples(source: Source, numbers: list[int], marker: Marker) -> Iterator[str]:
    features = {
        name: Masks.of(name, roles, source, spread(len(source)), has_loss=True)
        for name, roles in _token_features(source).items()
    }
    yield marker.legend(has_masks=any(masks.loss for masks in features.values()))
    for number, (name, masks) in product(numbers, features.items()):
        found = heads(source, np.array([number]), [name, *masks.names], MAX_TOKENS_SHOWN)
        length, arrays = found[name].whole.item(), {n: c.flatten()[None] for n, c in found.items()}
        for other, column in found.items():
            if column.whole.item() != length:
                raise ValueError(
                    f"{source.locate(number)} has {length:,} tokens in {name!r}, but "
                    f"{column.whole.item():,} values in {other!r}. Give them one length."
                )
        positions = np.arange(arrays[name].size)[None]
        segments, _, weights = masks.apply(arrays, np.ones_like(positions), positions)
        loss, is_cut = None if weights is None else weights[0] > 0, length > MAX_TOKENS_SHOWN
        counts = _counts(length - np.count_nonzero(segments == 0), loss)
        among = " among those shown" * (is_cut and loss is not None)
        yield f"\nexample {number}, {name}: {counts}{among}"
        yield marker.row(arrays[name][0], loss, segments[0])
        if is_cut:
            yield f"Only its first {MAX_TOKENS_SHOWN:,} tokens are shown."


def _rows(sources: dict[str, Source], plan: Plan, step: int, marker: Marker) -> Iterator[str]:
    if not 0 <= step < len(plan):
        raise ValueError(f"--step is {step}, and the plan has the steps 0 to {len(plan) - 1}.")
    first, *others = sources.values()
    is_named = not any(name.startswith("#") for name in sources)
    batches = Batches((sources if is_named else [first, *others]) if others else first, plan)
    batch, keys = batches[step], batches.schema.loss_masks
    losses = {
        name: batch[keys[name]] > 0 if name in keys else None
        for name in _token_features(first)
        if name in batches.schema.with_segments
    }
    yield marker.legend(has_masks=any(loss is not None for loss in losses.values()), has_rows=True)
    for row, ids in enumerate(batch["example_ids"]):
        held = [str(number) for number in np.atleast_1d(ids) if number >= 0]
        examples = f"example{'s' * (len(held) > 1)} {', '.join(held)}" if held else "filler"
        for name, loss in losses.items():
            segments = batch[f"{name}_segment_ids"][row]
            row_loss = None if loss is None else loss[row] & (segments > 0)
            counts = _counts(np.count_nonzero(segments), row_loss)
            yield f"\nstep {step}, row {row}, {name}: {examples}; {counts}"
            yield marker.row(batch[name][row], row_loss, segments)


def _counts(num_tokens: object, loss: NDArray[np.bool_] | None) -> str:
    return f"{num_tokens:,} tokens" + ("" if loss is None else f", {loss.sum():,} with loss")
