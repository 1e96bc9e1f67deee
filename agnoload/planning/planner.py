"""What a planner is. Each has a file of its own, such as bucket.py or pack.py."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypedDict, TypeVar

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.planning.inputs.items import ItemTable, LengthLosses, TooLong, TooLongOption
from agnoload.planning.inputs.lengths import SourceSizes
from agnoload.planning.inputs.measured import Documents, LengthHistogram, measure
from agnoload.planning.inputs.options import NO_LIMIT, Budget, Run, capacity, row_cost
from agnoload.planning.ordering.hashing import Keys
from agnoload.planning.ordering.placement import rotate_sources, spread
from agnoload.planning.ordering.row_supply import Entries, RowSupply
from agnoload.planning.ordering.step_index import EpochEnd

Measured = LengthHistogram | Documents | SourceSizes
"""All that a planner keeps of some sources' lengths, so that it can fit tables again later."""

Passes = Sequence[Fraction]
"""For each source, how often an epoch goes through it."""

Data = TypeVar("Data", bound=Measured)


class Survey(NamedTuple):
    """What the limits on length leave: each source's items and tokens, and what they lost."""

    items: list[int]
    tokens: list[int]
    losses: LengthLosses


class Shapes(NamedTuple):
    """For each shape group, its padded lengths as [groups, features] and its most rows a step."""

    widths: Ints
    max_rows: Ints


class Streams(NamedTuple):
    """What a planner fitted to some sources.

    Attributes:
        rows: their streams of rows.
        stream_source: each stream's source.
        stream_group: each stream's shape group.
        shapes: the shape groups, including any that were in use before.
        old_groups: for each group that was in use before, its number now. None leaves them alone.
    """

    rows: RowSupply
    stream_source: Ints
    stream_group: Ints
    shapes: Shapes
    old_groups: Ints | None = None


class ShapesInUse(NamedTuple):
    """The shapes of a running plan, and how many rows of each an epoch is to have."""

    shapes: Shapes
    rows: Ints


class PlannerOptions(TypedDict, total=False):
    """A planner's own options, checked. Tuples are by feature, except those of buckets."""

    row_length: tuple[int, ...]
    max_rows: int | str | None  # For a function, a hash of its answers.
    max_segments: int | None
    max_shapes: int | None
    length_multiple: tuple[int, ...]
    quadratic_length: int | None
    min_length: Any  # `bucket` has these two by feature, and `boundaries` as one number.
    max_length: Any
    too_long: TooLongOption
    keep_last: bool
    overlap: int
    bucket_boundaries: tuple[int, ...]
    bucket_batch_sizes: tuple[int, ...]
    truncate_to: tuple[int, ...]
    groups: str | None  # A hash of which examples `balance` keeps together.
    shards: int
    filler_rows: tuple[int, ...]


@dataclass(frozen=True)
class Planner(ABC, Generic[Data]):
    """A way to turn lengths into rows. `Plan` does all the rest, and never asks which it has.

    Attributes:
        features: the planned features, sorted.
        options: the planner's own options as JSON values. They go into the fingerprint.
        mixture: the options of `mix` as JSON values, or None for a plain data set.
        plain_too_long: whether `too_long` was given as one string, and not by feature.
        max_passes: a mixture's caps, if it has any. They change no step, so no state holds them.
        name: its name in states, saved plans and reports.
        budget_name: the name of the option that holds its budget.
        knows_lengths: False if it plans from a number of examples alone.
        even_steps: whether the steps of a shape share an epoch's rows evenly.
        arranges_many: whether `arrange` takes several steps at once. It needs a single shape.
        carries: whether `remainder="drop"` leaves rows for the next epoch even without a mixture.
    """

    features: tuple[str, ...]
    options: PlannerOptions
    mixture: Mapping[str, Any] | None = None
    plain_too_long: bool = False
    max_passes: Mapping[str, float] | None = None

    name: ClassVar[str]
    budget_name: ClassVar[str] = "max_tokens"
    knows_lengths: ClassVar[bool] = True
    even_steps: ClassVar[bool] = False
    arranges_many: ClassVar[bool] = False
    carries: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def measure(lengths: Any) -> Data:
        """Check and measure the planner's first argument, which may be a mixture."""

    @abstractmethod
    def survey(self, data: Data, run: Run) -> Survey:
        """Apply the limits on length. A mixture's shares are of what they leave."""

    @abstractmethod
    def fit(self, data: Data, passes: Passes, run: Run, in_use: ShapesInUse | None) -> Streams:
        """Fit rows and shapes to the sources that are gone through `passes` times an epoch.

        Sources with 0 passes get no stream. `in_use` is given when sources join in mid-run.
        """

    @cached_property
    def too_long(self) -> tuple[TooLong, ...]:
        """For each feature, what happens to an example that is too long in it."""
        given = self.options.get("too_long", "error")
        return tuple(given[name] if isinstance(given, Mapping) else given for name in self.features)

    @property
    def feature(self) -> str | None:
        """The feature whose tokens a mixture shares out, if it names one."""
        return (self.mixture or {}).get("feature")

    @cached_property
    def shared(self) -> list[int]:
        """The places of the features whose tokens a mixture shares out."""
        return [k for k, name in enumerate(self.features) if self.feature in (name, None)]

    @property
    def one_shape(self) -> Shapes:
        """The shape of a planner whose options have a `row_length` and a `max_rows`."""
        max_rows = NO_LIMIT if self.options["max_rows"] is None else self.options["max_rows"]
        return Shapes(np.array([self.options["row_length"]]), np.array([max_rows]))

    def step_rows(self, shapes: Shapes, count: Ints, budget: Budget, epoch_end: EpochEnd) -> Ints:
        """The rows of a step for each group, given the `count` of its rows in an epoch.

        The result must not depend on where in the run the budget starts, or on the run's length.
        """
        return self.most_rows(shapes, budget)

    def most_rows(self, shapes: Shapes, budget: Budget) -> Ints:
        """The most rows of each group that the budget holds. It is an error if that is none."""
        widths, multiple = shapes.widths, budget.row_multiple
        quadratic_length = self.options.get("quadratic_length")
        most = capacity(widths, budget, quadratic_length, shapes.max_rows)
        if most.all():
            return most
        group = int(np.where(most == 0, widths.sum(axis=1), -1).argmax())
        if shapes.max_rows[group] < multiple:
            named = dict(zip(self.features, widths[group].tolist(), strict=True))
            raise ValueError(
                f"Only {shapes.max_rows[group]} rows of {named} are allowed, which is under "
                f"row_multiple={multiple}. Allow more rows, or lower row_multiple or the length."
            )
        need = [multiple * cost for cost in row_cost(widths[group], quadratic_length).tolist()]
        feature = next(k for k, tokens in enumerate(need) if tokens > budget.tokens[k])
        raise ValueError(
            f"max_tokens={budget.tokens[feature]} is too small for row_multiple={multiple} rows "
            f"of length {widths[group, feature]} in {self.features[feature]!r}. Raise "
            f"max_tokens to {need[feature]}, lower row_multiple, or plan shorter rows."
        )

    def arrange(
        self, entries: Entries, steps: int, num_rows: int, row_multiple: int, keys: Keys | None
    ) -> tuple[Entries, Ints]:
        """The entries of some steps in their final order, and the row of each within its step.

        With `keys`, one for each step, no source may fall to the same shard in step after step.
        `steps` is 1 unless the planner `arranges_many`; the steps then have equally many rows.
        """
        used, packed = len(entries.per_row) // steps, len(entries.per_row) < entries.table.shape[1]
        if keys is not None:
            sources = entries.sources[entries.per_row.cumsum() - 1] if packed else entries.sources
            orders = [
                first + rotate_sources(sources[first : first + used], key)
                for first, key in zip(range(0, steps * used, used), keys.tolist(), strict=True)
            ]
            entries = entries.in_order(np.concatenate(orders))
        places = spread(used, num_rows)
        if steps > 1:
            places = np.tile(places, steps)
        return entries, places.repeat(entries.per_row) if packed else places

    def max_segments(self, rows: RowSupply) -> int | None:
        """The width of per-example arrays, or None if every row has one entry."""
        return None

    def has_pieces(self, losses: LengthLosses) -> bool:
        """Whether an entry can be one of several pieces of an example."""
        return bool(losses.split)

    def with_row_length(self, row_length: tuple[int, ...]) -> Self:
        """This planner with another row length, if it has one. `recut` and `restart` need it."""
        raise ValueError(
            f"A plan from `{self.name}` has no row_length to change. Plan with `pack` or `chunk`."
        )

    def recut(
        self, data: Data, old: RowSupply, sources: Ints, cursors: Ints, run: Run, before: Self
    ) -> tuple[RowSupply, Ints]:
        """Fit the streams of `old`, one for each of `sources`, to go on from their `cursors`.

        `before` is the planner that fitted them. The new streams start at the cursor 0 with what
        is left of the current pass. The second result gives the lengths of those pieces.
        """
        raise NotImplementedError

    def restart(
        self, data: Data, old: RowSupply, sources: Ints, passes: Ints, run: Run
    ) -> RowSupply:
        """As `recut`, but each new stream starts with the whole pass of that number in `passes`."""
        raise NotImplementedError


AnyPlanner = Planner[Any]


class ItemPlanner(Planner[LengthHistogram]):
    """A planner of whole examples, or pieces of them, which works from a histogram of lengths."""

    measure = staticmethod(measure)

    @abstractmethod
    def items(self, data: LengthHistogram, run: Run) -> tuple[ItemTable, LengthLosses]:
        """What `Limits.apply` gives under this planner's limits on length."""

    def survey(self, data: LengthHistogram, run: Run) -> Survey:
        items, losses = self.items(data, run)
        counts, tokens = np.zeros((2, len(data.sizes)), np.int64)
        np.add.at(counts, items.source, items.count)
        np.add.at(tokens, items.source, items.count * items.lengths[:, self.shared].sum(axis=1))
        return Survey(counts.tolist(), tokens.tolist(), losses)


def planner_named(name: str) -> type[AnyPlanner]:
    """The planner that a saved plan names."""
    planners = Planner.__subclasses__()
    for planner in planners:  # This also visits the subclasses that it appends.
        if getattr(planner, "name", None) == name:
            return planner
        planners += planner.__subclasses__()
    raise ValueError(f"it was made by the unknown planner {name!r}")
