"""The records in a saved plan, and their names in the file.

The names on the left are the file format, and never change. The code on the right may be renamed.
A field that is added needs a default, which it has in the files that lack it.
"""

from collections.abc import Callable, Mapping
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from agnoload.planning.inputs.documents import Documents
from agnoload.planning.inputs.histogram import LengthHistogram
from agnoload.planning.inputs.items import ItemTable, LengthLosses
from agnoload.planning.inputs.lengths import SourceSizes
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.run import Run
from agnoload.planning.ordering.leftover_rows import LeftoverRows
from agnoload.planning.ordering.row_streams import RowStreams
from agnoload.planning.ordering.tape import Tape
from agnoload.planning.ordering.token_rows import TokenRows
from agnoload.planning.planner import Planner, planner_named
from agnoload.planning.recipe import Recipe
from agnoload.planning.tables import Corpus, Part, Tables


class Record(NamedTuple):
    """One kind of record.

    Attributes:
        kind: the class that is written as this record, or None for one that is only read.
        fields: its fields, separated by spaces. `stored:attribute` is a field whose name in the
            file differs from that in the code.
        build: makes the value from its attributes, where calling `kind` does not.
    """

    kind: type | None
    fields: str
    build: Callable[..., Any] | None = None

    @property
    def attributes(self) -> dict[str, str]:
        """For each field's name in the file, its name in the code."""
        return {field.split(":")[0]: field.split(":")[-1] for field in self.fields.split()}


def _planner(name: str, **fields: Any) -> Planner[Any]:
    return planner_named(name)(**fields)


def _fraction(numerator: int, denominator: int) -> Fraction:
    return Fraction(numerator, denominator)


def _first_format(
    *,
    layout: RowStreams,
    groups: Any,
    run: Run,
    sources: Any,
    ledger: LengthLosses,
    lengths_digest: str,
    options: Mapping[str, Any],
) -> Recipe:
    """The recipe of a file of format 1, which is always of ordering 1.

    Its groups' rows an epoch and their streams' shares are not read. They follow from the weights.
    """
    options = dict(options)
    mixture = options.pop("mixture")
    amounts = tuple(
        round(n * mean) for n, mean in zip(sources.items, sources.per_item, strict=True)
    )
    shares = [Fraction(1)]
    if mixture:
        weights = mixture["weights"] and tuple(map(Fraction, mixture["weights"]))
        members = dict.fromkeys(sources.names)
        weighed = Mixture({}, members, weights, Fraction(mixture["temperature"]), sources.by)
        shares = weighed.shares(amounts)
    stream_group = np.empty_like(groups.streams)
    stream_group[groups.streams] = np.arange(len(groups.widths)).repeat(
        np.diff(groups.stream_edges)
    )
    corpus = Corpus(
        names=sources.names,
        sizes=sources.sizes,
        digest=lengths_digest,
        measured=None,
        items=sources.items,
        amounts=amounts,
        group_shares=(1.0,) * len(amounts),
        losses=ledger,
    )
    tables = Tables(
        planner=_planner(groups.rule, features=groups.features, options=options, mixture=mixture),
        by=sources.by,
        corpora=(corpus,),
        parts=(Part(0, layout),),
        stream_source=groups.stream_source,
        stream_group=stream_group,
        widths=groups.widths,
        max_rows=groups.max_rows,
    )
    return Recipe(tables=tables, run=run, ordering=1, shares=tuple(shares))


RECORDS = {
    # Both formats have these.
    "Layout": Record(
        RowStreams,
        "seed order stock:items kind_edges pool_edges row_edges entry_edges:segment_edges "
        "entry_pool:segment_pool entry_slot:segment_seat stream_edges stream_mixed row_order",
    ),
    "Stock": Record(
        ItemTable, "source first members skip count start size:lengths whole:source_lengths"
    ),
    "Run": Record(
        Run, "thresholds budgets unit row_multiple remainder seed num_epochs num_steps given_seed"
    ),
    "Ledger": Record(
        LengthLosses,
        "examples too_short too_long truncated split tokens tokens_lost truncated_features",
    ),
    # Only format 1 has these.
    "Recipe": Record(
        None, "layout groups run sources ledger lengths_digest options", _first_format
    ),
    "Groups": Record(
        None,
        "rule features widths max_rows quadratic_length whole fraction stream_edges streams shares "
        "phases stream_source",
        SimpleNamespace,
    ),
    "Sources": Record(None, "names sizes items asked per_item by", SimpleNamespace),
    # Only format 2 has these.
    "Start": Record(Recipe, "tables run ordering shares"),
    "Fraction": Record(Fraction, "numerator denominator", _fraction),
    "Planner": Record(Planner, "name features options mixture plain_too_long", _planner),
    "Tables": Record(
        Tables, "planner by corpora parts stream_source stream_group widths max_rows pieces"
    ),
    "Corpus": Record(Corpus, "names sizes digest measured items amounts group_shares losses"),
    "Part": Record(Part, "corpus rows"),
    "Histogram": Record(LengthHistogram, "features lengths counts source order digest"),
    "Sizes": Record(SourceSizes, "features sizes amounts digest"),
    "Documents": Record(Documents, "features token_edges source_edges empty extremes digest"),
    "LeftoverRows": Record(LeftoverRows, "body head head_stream head_rows next_pass passed_over"),
    "TokenRows": Record(TokenRows, "documents tape run_edges run_starts bound"),
    "Tape": Record(Tape, "row_length overlap joined seed period next_pass head source"),
}
