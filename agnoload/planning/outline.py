"""What the layers above a plan need to know about it, whichever planner made it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outline:
    """The facts that hold for all steps of a plan. Get them from `plan.outline`.

    Attributes:
        source_names: the sources of a mixture, in the order of their example ids. It is empty for
            a plain data set.
        source_sizes: the number of examples in each source. A plain data set is one source.
        knows_lengths: False if the plan was made from a number of examples alone.
        max_segments: the width of per-example arrays if a row can hold several entries, or None
            if every row holds one.
        has_pieces: whether an entry can be one of several pieces of an example.
        keep_last: whether a truncated example ends with its own last token.
        overlap: how many tokens at the end of a row come again at the start of another row.
        seed: the seed of the shuffle, or None for a plan that is not shuffled.
        length_multiple: for each feature, the number that its padded lengths are multiples of.
        telling_examples: the ids of a few examples of very different lengths. Reading them shows
            which features of a source have the same lengths as a planned one.
    """

    source_names: tuple[str, ...]
    source_sizes: tuple[int, ...]
    knows_lengths: bool
    max_segments: int | None
    has_pieces: bool
    keep_last: bool
    overlap: int
    seed: int | None
    length_multiple: tuple[int, ...]
    telling_examples: tuple[int, ...]
