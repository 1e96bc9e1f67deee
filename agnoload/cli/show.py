"""`agnoload show`: print examples, or the rows of a step, as the text that is trained on."""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.batching.batches import Batches
from agnoload.batching.masks import Masks
from agnoload.cli.parser import Add, Parser, add_storage_options, add_tokenizer, in_flags
from agnoload.cli.plan.flags import add_source_flags
from agnoload.cli.plan.request import (
    SOURCE_FLAGS,
    config_in,
    config_of,
    locate_with,
    own_options,
    split_name,
)
from agnoload.cli.plan.sections import step_of
from agnoload.config.batches import ConfigBatches
from agnoload.config.building import Config
from agnoload.core.fields import MASKS, is_per_token
from agnoload.core.ragged import Ints
from agnoload.core.source import Source, find_leaders, heads, leads, spread
from agnoload.files.access import Access
from agnoload.files.locations import Location
from agnoload.formats.opening import open_source
from agnoload.formats.store.reader import Store
from agnoload.planning.plan import Plan
from agnoload.preparing.tokenisers import Tokeniser, load_tokeniser

NUM_EXAMPLES = 3
GREEN, PLAIN = "\x1b[32m", "\x1b[0m"
CONTEXT_TOKENS = 8
# A flat file may be one example of billions of tokens.
MAX_TOKENS_SHOWN = 100_000
PLAN_OPTIONS = ("max_tokens", "row_length", "chunk", "overlap", "too_long", "seed")
DESCRIPTION = "Print tokens as text, with loss tokens, example edges and padding marked."
EXAMPLES = """examples:
  agnoload show data.yaml --step 81300
  agnoload show chats --examples 0:5,70
  agnoload show chats --step 0 --max-tokens 4096 --row-length 1024
  agnoload show web=web code=code --step 81300 --plan run.plan
"""


def add_flags(parser: Parser) -> None:
    parser.epilog = EXAMPLES
    add: Add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="[NAME=]STORE",
        help="a config or a source; several for a saved mixture",
    )
    add_tokenizer(add, required=False)
    numbers = f"numbers and ranges, from 0, such as 0:5,70 (default: 0:{NUM_EXAMPLES})"
    add("--examples", metavar="N,N:N", help=numbers)
    add_source_flags(add := parser.group("data"))
    add_storage_options(add)

    add = parser.group("the rows of a step")
    add("--step", type=int, metavar="K", help="default: 0, if a plan is given")
    add("--plan", metavar="FILE", help="a saved plan, for exactly the rows of a run")
    add("--max-tokens", type=int, metavar="N", help="or plan here, with this budget")
    add("--row-length", type=int, metavar="N", help="and pack into rows of this length")
    add("--chunk", action="store_true", help="or join documents, and cut them into such rows")
    add(
        "--overlap",
        type=int,
        metavar="N",
        help="with --chunk, the tokens that the next row repeats",
    )
    add("--too-long", choices=["error", "drop", "truncate", "split"], help="default: error")
    add("--seed", type=int, metavar="K", help="default: 0")


def run(arguments: argparse.Namespace) -> None:
    try:
        for line in _lines(arguments.paths, vars(arguments)):
            print(line)
    except ValueError as error:
        raise ValueError(in_flags(str(error), (*SOURCE_FLAGS, *PLAN_OPTIONS))) from error


def _lines(paths: list[str], options: dict[str, Any]) -> Iterator[str]:
    if config := config_in(paths, options):
        return _lines_of_config(config, options)
    planning, is_saved = options.keys() & PLAN_OPTIONS, "plan" in options
    is_step = planning or is_saved or "step" in options
    if is_step and options["examples"] is not None:
        raise ValueError("--examples cannot go with the options for a step. Pass one or the other.")
    if is_step and (planning if is_saved else "max_tokens" not in options):
        raise ValueError("A step needs a plan. Pass --plan, or --max-tokens to make one, not both.")
    if paths[1:] and not is_saved:
        raise ValueError("Several stores need the --plan that mixes them. Or name only one.")
    # Stores without names are matched to the plan's sources by their order.
    named = {name or f"#{k}": path for k, (name, path) in enumerate(map(split_name, paths))}
    if len(named) < len(paths):
        raise ValueError(f"The {len(paths)} stores are called {list(named)}. Name each once.")
    is_named = not any(name.startswith("#") for name in named)
    opening = {name: options[name] for name in SOURCE_FLAGS if name in options}
    storage = opening["storage_options"] = options.get("storage_options")
    sources = {n: open_source(path, **own_options(opening, n, named)) for n, path in named.items()}
    first, *others = sources.values()
    marker = _marker((locate_with(path, options) for path in named.values()), options)
    if not is_step:
        return _examples(first, _numbers(options["examples"], len(first)), marker)
    plan = (
        Plan.load(options["plan"], storage_options=storage)
        if is_saved
        else config_of(named, options).plan(dict.fromkeys(named, first.lengths))
    )
    batches = Batches((sources if is_named else [first, *others]) if others else first, plan)
    return _rows(first, batches, step_of(plan, options.get("step", 0)).number, marker)


def _lines_of_config(config: Config, options: dict[str, Any]) -> Iterator[str]:
    if options["examples"] is not None or "plan" in options:
        raise ValueError("A config has its own plan, and no --examples. Choose its rows by --step.")
    batches, openings = ConfigBatches(config), config.openings().values()
    paths = (locate_with(path, config.options_of(o)) for o in openings for path in o.paths)
    marker = _marker(paths, options)
    source = batches.source
    first = next(iter(source.values())) if batches.plan.outline.source_names else source
    return _rows(first, batches, step_of(batches.plan, options.get("step", 0)).number, marker)


def _marker(paths: Iterable[Location], options: dict[str, Any]) -> "Marker":
    given, access = options["tokenizer"], Access(storage_options=options.get("storage_options"))
    return Marker(load_tokeniser(given, access) if given else _remembered(paths, access))


def _remembered(paths: Iterable[Location], access: Access) -> Tokeniser:
    """The tokeniser that the stores among these paths were prepared with."""
    stores = []
    for path in paths:
        with suppress(OSError, ValueError):
            stores.append(Store(path))
    names = [store.tokenizer for store in stores if store.tokenizer]
    if len({name.checksum for name in names}) != 1:
        raise ValueError("These data do not name one tokeniser as theirs. Pass --tokenizer.")
    try:
        tokeniser = load_tokeniser(names[0].name, access)
        if tokeniser.checksum != names[0].checksum:
            raise ValueError("It has changed since.")
    except (OSError, ValueError) as error:
        made = f"The store was prepared with the tokeniser {names[0].name!r}."
        raise ValueError(f"{made} {error} Pass --tokenizer.") from None
    return tokeniser


class Marker:
    """Writes rows for stdout, each on one line, with marks that need no colour to be read.

    The five marks stand around loss tokens, between examples, and around padding. Where the data
    hold one of them, it is escaped, as are control characters.
    """

    def __init__(self, tokeniser: Tokeniser) -> None:
        self.decode = tokeniser.decode
        is_unicode = (getattr(sys.stdout, "encoding", None) or "utf").lower().startswith("utf")
        self.marks = tuple("⟦⟧┃⟨⟩" if is_unicode else "[]|{}")
        self.has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")

    def legend(self, *, has_masks: bool, has_rows: bool = False) -> str:
        start, stop, edge, left, right = self.marks
        loss = f"Tokens {start}within these marks{stop} carry loss."
        rows = f" {edge} stands between examples, and {left}...{right} counts padding."
        return (loss if has_masks else "The data have no loss mask.") + rows * has_rows

    def row(self, ids: Ints, loss: NDArray[np.bool_] | None, segments: Ints) -> str:
        """A row of a batch. `segments` numbers its examples, and is 0 for padding."""
        *_, edge, left, right = self.marks
        loss = np.zeros(len(ids), bool) if loss is None else loss
        return edge.join(
            self._sequence(ids[start:stop].tolist(), loss[start:stop])
            if segments[start]
            else f"{left}{stop - start:,} padding{right}"
            for start, stop in _runs(segments)
        )

    def _sequence(self, tokens: list[int], loss: NDArray[np.bool_]) -> str:
        (opening, closing, *_), text = self.marks, ""
        if self.has_colour:
            opening, closing = GREEN + opening, closing + PLAIN
        for start, stop in _runs(loss):
            # Decode after a few earlier tokens, as many tokenisers drop a space at the very start.
            first = max(start - CONTEXT_TOKENS, 0)
            before, part = self.decode(tokens[first:start]), self.decode(tokens[first:stop])
            is_same = part.startswith(before)
            part = part[len(before) :] if is_same else self.decode(tokens[start:stop])
            part = "".join(map(self._escape, part))
            text += opening + part + closing if loss[start] else part
        return text

    def _escape(self, character: str) -> str:
        if character in (*self.marks, "\\"):
            return f"\\{character}"
        return character if character.isprintable() else ascii(character)[1:-1]


def _runs(values: Ints | NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Where each run of equal values starts and stops."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return list(pairwise([0, *changes.tolist(), len(values)])) if len(values) else []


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


def _token_features(source: Source) -> dict[str, Masks]:
    """Each sequence of token ids, with the masks that go with it."""
    fields, found = source.fields, {}
    beside = {n: f for n, f in fields.items() if f.role in MASKS or is_per_token(n)}
    leaders = source.aligned | find_leaders(source, beside)
    for name, field in fields.items():
        if field.holds_ids and name not in leaders and leads(name, field):
            roles = {n: f.role for n, f in fields.items() if name in (n, leaders.get(n))}
            found[name] = Masks.of(name, roles).probed(source, spread(len(source)))
    if not found:
        raise ValueError(
            f"None of the features {list(fields)} holds token ids. If they are text, tokenise "
            "them first with agnoload prepare."
        )
    return found


def _examples(source: Source, numbers: list[int], marker: Marker) -> Iterator[str]:
    features = _token_features(source)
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


def _rows(first: Source, batches: Batches, step: int, marker: Marker) -> Iterator[str]:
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
