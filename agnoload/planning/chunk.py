"""The planner that joins documents and cuts them into full rows."""

from dataclasses import replace
from typing import Self

import numpy as np

from agnoload.core.checks import PerFeature, per_feature, whole_number
from agnoload.core.ragged import Ints
from agnoload.planning.inputs.items import LengthLosses
from agnoload.planning.inputs.lengths import LONGEST, LengthsLike
from agnoload.planning.inputs.measured import Documents, lay_end_to_end
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.options import (
    Budget,
    MaxRows,
    Remainder,
    RowLimit,
    Run,
    Schedule,
    unless_mostly_filler,
)
from agnoload.planning.ordering.row_supply import RowSupply
from agnoload.planning.ordering.step_index import EpochEnd
from agnoload.planning.ordering.token_rows import TokenRows
from agnoload.planning.plan import Plan
from agnoload.planning.planner import (
    Passes,
    Planner,
    PlannerOptions,
    Shapes,
    ShapesInUse,
    Streams,
    Survey,
)
from agnoload.planning.tables import each_once, make_recipe


def chunk(
    lengths: LengthsLike | Mixture,
    *,
    max_tokens: PerFeature | Schedule,
    row_length: PerFeature,
    overlap: int = 0,
    row_multiple: int = 1,
    max_rows: MaxRows = None,
    remainder: Remainder = "pad",
    shuffle: bool = True,
    seed: int = 0,
    num_epochs: int | None = None,
    num_steps: int | None = None,
    ordering: int | None = None,
) -> Plan:
    """Join each source's documents in stored order, and cut them into full rows.

    Every token comes once in a pass. Rows are shuffled over the whole source, and the cuts move
    between passes. Each part of a document in a row is a segment, with positions from 0. An empty
    document is counted as too short. In a mixture, a row holds one source.

    Args:
        lengths: `{feature: tokens per document}`, one array (the feature `"tokens"`), or a `mix`.
        max_tokens: the most slots of one global step, the overlap included. For B rows of T targets
            with `overlap=1`, pass `B * (T + 1)`.
        row_length: the length of every row.
        overlap: how many tokens at the end of a row come again at the start of the next. With 1, a
            row of T + 1 tokens gives T inputs and T targets, and no target is lost at a cut. With
            more, as for perplexity with a sliding window, batches have a `loss_mask` that is 0 on
            the tokens that are only context, so each token is a target once.
        row_multiple: the number of rows is a multiple of this: devices times microbatches.
        max_rows: as in `bucket`.
        remainder: with `"pad"`, an epoch's last steps have padding. With `"drop"` no step has any:
            tokens that do not fill a step come in the next epoch, if there is one.
        shuffle: False turns the shuffle off, and makes the order independent of the seed.
        seed: selects the order. All hosts pass the same.
        num_epochs: the length of the run; 1 by default.
        num_steps: the length of the run instead, through as many epochs as it takes.
        ordering: as in `bucket`.

    >>> step = chunk([5, 2, 1], max_tokens=8, row_length=4, shuffle=False)[0]
    >>> step.indices.tolist(), step.lengths["tokens"].tolist(), step.rows.tolist()
    ([0, 0, 1, 2], [4, 1, 2, 1], [0, 1, 1, 1])
    """
    documents = lay_end_to_end(lengths)
    features = documents.features
    run = Run.check(
        max_tokens, features, row_multiple, remainder, shuffle, seed, num_epochs, num_steps
    )
    total = int(documents.token_edges[-1])
    if not total:
        raise ValueError(
            "All lengths are 0, so there is no token to chunk. Check how they were measured."
        )
    by_steps = (run.num_steps or 0) * max(map(max, run.budgets))
    if max(by_steps, (run.num_epochs or 0) * total) > 2**60:
        raise ValueError("The run has more tokens than a plan can count. Make it shorter.")
    widths = per_feature("row_length", row_length, features, most=LONGEST)
    options: PlannerOptions = {
        "overlap": whole_number("overlap", overlap, 0),
        "max_rows": RowLimit(max_rows, features).for_one_shape(widths),
    }
    planner = ChunkPlanner(features, options).with_row_length(widths)
    return Plan(make_recipe(planner, lengths, documents, run, ordering))


class ChunkPlanner(Planner[Documents]):
    """Each source is one stream of windows on its tokens."""

    name = "chunk"
    arranges_many = True
    carries = True
    measure = staticmethod(lay_end_to_end)

    def survey(self, data: Documents, run: Run) -> Survey:
        """An empty document has no token to put in a row, so it is counted as too short."""
        count = len(self.features)
        losses = LengthLosses(
            examples=sum(data.sizes),
            too_short=int(data.empty.sum()),
            tokens=(int(data.token_edges[-1]),) * count,
            tokens_lost=(0,) * count,
        )
        return Survey((data.sizes - data.empty).tolist(), (data.tokens * count).tolist(), losses)

    def fit(self, data: Documents, passes: Passes, run: Run, in_use: ShapesInUse | None) -> Streams:
        sources = np.flatnonzero([bool(count) for count in passes])
        # A pass may end with a short row only where it ends with the epoch.
        joined = run.remainder == "drop" or in_use is not None or not each_once(passes)
        rows = self._rows(data, sources, joined, run.seed)
        return Streams(rows, sources, np.zeros_like(sources), self.one_shape)

    def _rows(self, data: Documents, sources: Ints, joined: bool, seed: int | None) -> TokenRows:
        row_length, overlap = self.options["row_length"][0], self.options["overlap"]
        return TokenRows.build(
            data, sources, row_length=row_length, overlap=overlap, joined=joined, seed=seed
        )

    def step_rows(self, shapes: Shapes, count: Ints, budget: Budget, epoch_end: EpochEnd) -> Ints:
        """The full budget, unless a whole epoch would leave over half of one step as padding."""
        most = self.most_rows(shapes, budget)
        if epoch_end != "pad":
            return most
        return unless_mostly_filler(count, most, budget.row_multiple)

    def max_segments(self, rows: RowSupply) -> int:
        return rows.most_entries

    def has_pieces(self, losses: LengthLosses) -> bool:
        return True

    def with_row_length(self, row_length: tuple[int, ...]) -> Self:
        if len(set(row_length)) > 1:
            raise ValueError(
                f"row_length={list(row_length)} differs between features, but chunk cuts them all "
                "at the same places. Pass one int."
            )
        if row_length[0] <= (overlap := self.options["overlap"]):
            raise ValueError(
                f"With overlap={overlap}, a row of row_length={row_length[0]} has no token of its "
                "own. Pass a larger row_length, or a smaller overlap."
            )
        return replace(self, options={**self.options, "row_length": row_length})

    def recut(
        self, data: Documents, old: RowSupply, sources: Ints, cursors: Ints, run: Run, before: Self
    ) -> tuple[RowSupply, Ints]:
        assert isinstance(old, TokenRows)
        return self._rows(data, sources, old.windows.joined, old.windows.seed).after(old, cursors)

    def restart(
        self, data: Documents, old: RowSupply, sources: Ints, passes: Ints, run: Run
    ) -> RowSupply:
        assert isinstance(old, TokenRows)
        rows = self._rows(data, sources, old.windows.joined, old.windows.seed)
        return replace(rows, windows=replace(rows.windows, next_pass=passes))
