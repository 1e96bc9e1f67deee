"""All that a plan starts from, and the steps by which every planner gets there."""

import warnings
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from agnoload.core.checks import whole_number
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.inputs.run import Run
from agnoload.planning.ordering.phase import EpochEnd
from agnoload.planning.planner import Measured, Planner
from agnoload.planning.tables import Corpus, Part, Tables, passes_for

# An ordering stands for every rule that decides which example lands where. A release that changes
# one must add a number, and keep the old rules for states and saved plans that carry the old one.
# Ordering 2 differs from 1 only for mixtures, so every other plan counts as ordering 1.
NEWEST_ORDERING = 2


@dataclass(frozen=True, eq=False)
class Recipe:
    """A plan as it is before any change.

    Attributes:
        tables: what the planner fitted.
        run: the options that all planners share.
        ordering: the version of the rules that order examples.
        shares: the share asked of each source.
    """

    tables: Tables
    run: Run
    ordering: int
    shares: tuple[Fraction, ...]

    @property
    def epoch_end(self) -> EpochEnd:
        planner = self.tables.planner
        if self.run.remainder == "drop" and (planner.mixture or planner.carries):
            return "carry"
        return self.run.remainder


def make_recipe(
    planner: Planner[Any], given: object, data: Measured, run: Run, ordering: int | None
) -> Recipe:
    """Survey the sources, settle their shares, and fit tables to them.

    `given` is the planner's first argument, and `data` is what `planner.measure` made of it.
    """
    ordering = NEWEST_ORDERING if ordering is None else ordering
    ordering = whole_number("ordering", ordering, most=NEWEST_ORDERING)
    mixture = given if isinstance(given, Mixture) else None
    planner = replace(planner, mixture=mixture.describe() if mixture else None)
    by = mixture.by if mixture else "tokens"
    names, within = (mixture.sources, mixture.shares_within_groups()) if mixture else ((), [1.0])
    corpus = make_corpus(planner, data, run, by, tuple(names), tuple(within))
    shares = mixture.shares(corpus.amounts) if mixture else [Fraction(1)]
    if mixture and not mixture.weights:
        _warn_of_empty_sources(corpus, by)
    fit = planner.fit(data, passes_for(shares, corpus.amounts, corpus.names, by), run, None)
    tables = Tables(
        planner=planner,
        by=by,
        corpora=(corpus,),
        parts=(Part(0, fit.rows),),
        stream_source=fit.stream_source,
        stream_group=fit.stream_group,
        widths=fit.shapes.widths,
        max_rows=fit.shapes.max_rows,
    )
    return Recipe(tables=tables, run=run, ordering=ordering if mixture else 1, shares=tuple(shares))


def make_corpus(
    planner: Planner[Any],
    data: Measured,
    run: Run,
    by: str,
    names: tuple[str, ...],
    group_shares: tuple[float, ...],
) -> Corpus:
    """Apply a planner's limits on length to some sources."""
    items, tokens, losses = planner.survey(data, run)
    return Corpus(
        names=names,
        sizes=data.sizes,
        digest=data.digest,
        measured=data,
        items=tuple(items),
        amounts=tuple(tokens if by == "tokens" else items),
        group_shares=group_shares,
        losses=losses,
    )


def _warn_of_empty_sources(corpus: Corpus, by: str) -> None:
    facts = zip(corpus.names, corpus.items, corpus.amounts, strict=True)
    if empty := [name for name, items, amount in facts if items and not amount]:
        warnings.warn(
            f"The source {empty[0]!r} has no {by}, so it gets no share and none of its examples "
            "come. Remove it from the mixture, or pass by='examples'.",
            stacklevel=4,
        )
