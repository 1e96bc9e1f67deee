"""What the layers above a plan need to know about it, whichever planner made it."""

from agnoload.planning.step import Shape
from agnoload.planning.timeline import Timeline


class Outline:
    """The facts that hold for all steps of a plan. Get them from `plan.outline`.

    Attributes:
        planner: the function that made it, such as "pack". Given boundaries count as "bucket".
        source_names: the sources of a mixture, added ones too, in the order of their example ids.
            It is empty for a plain data set.
        source_sizes: the number of examples in each source. A plain data set is one source.
        knows_lengths: False if the plan was made from a number of examples alone.
        segments: if a row can hold several entries, the width of per-example arrays for each
            tuple of row lengths. It is empty if every row holds one entry.
        max_segments: the largest of those widths, or None if every row holds one entry.
        has_pieces: whether an entry can be one of several pieces of an example.
        truncated_unnamed: the features that a `too_long` of one string truncates in some example.
        keep_last: whether a truncated example ends with its own last token.
        overlap: how many tokens at the end of a row come again at the start of another row.
        shuffle: whether the order is shuffled.
        seed: the seed that the user gave, even for a plan that is not shuffled.
        ordering: the version of the rules that order examples.
        length_multiple: for each feature, the number that its padded lengths are multiples of.
        longest: for each feature, the largest padded length of the shapes that the run ends with.
        max_tokens: for each feature, the budget that the run settles on.
        row_multiple: the row multiple that the run settles on.
        telling_examples: the ids of a few examples of very different lengths. Reading them shows
            which features of a source have the same lengths as a planned one.
    """

    def __init__(self, timeline: Timeline) -> None:
        recipe, last, every = timeline.recipe, timeline.last_phase, timeline.all_tables
        planner, run = recipe.tables.planner, recipe.run
        losses = [corpus.losses for tables in every for corpus in tables.corpora]
        truncated = {name for each in losses for name in each.truncated_features}
        self.planner = "bucket" if planner.name == "boundaries" else planner.name
        self.source_names = last.blend.tables.names
        self.source_sizes = last.blend.tables.sizes
        self.knows_lengths = planner.knows_lengths
        self.segments: dict[tuple[int, ...], int] = {}
        for tables in every:
            if tables.max_segments:
                widths = tuple(tables.widths[0].tolist())
                self.segments[widths] = max(self.segments.get(widths, 0), tables.max_segments)
        self.max_segments = max(self.segments.values(), default=None)
        self.has_pieces = any(map(planner.has_pieces, losses))
        self.truncated_unnamed = tuple(sorted(truncated)) if planner.plain_too_long else ()
        self.keep_last = bool(planner.options.get("keep_last"))
        self.overlap = planner.options.get("overlap", 0)
        self.shuffle = run.seed is not None
        self.seed = run.seed or run.given_seed
        self.ordering = recipe.ordering
        self.length_multiple = planner.options.get("length_multiple", (1,) * len(planner.features))
        self.longest: tuple[int, ...] = tuple(last.blend.tables.widths.max(axis=0).tolist())
        self.max_tokens = timeline.last_tokens
        self.row_multiple = last.budget.row_multiple
        self.telling_examples = tuple(recipe.tables.stream_sets[0].rows.telling_examples())

    def segments_for(self, shape: Shape) -> int | None:
        """The width of per-example arrays in a step of this shape.

        It goes by the plan's own features, which come first in a shape that has others too.
        """
        if len(self.segments) < 2:
            return self.max_segments
        lengths = tuple(length for _, length in shape.values())
        return self.segments.get(lengths[: len(self.longest)], self.max_segments)
