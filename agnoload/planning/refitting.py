"""New tables in mid-run: for sources that join, and for a new row length."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.planning.inputs.run import Run
from agnoload.planning.ordering.hashing import Purpose, key_for
from agnoload.planning.ordering.shape_groups import RATE_BITS
from agnoload.planning.planner import Fit, InUse, Measured
from agnoload.planning.recipe import make_corpus
from agnoload.planning.tables import Corpus, Part, Tables, passes_for


def with_corpus(tables: Tables, added: Corpus, run: Run) -> Tables:
    """The tables with more sources, which have no streams yet."""
    check_new_names(added, tables)
    return replace(tables, corpora=(*tables.corpora, _surveyed(tables, added, run)), pieces=None)


def check_new_names(added: Corpus, tables: Tables) -> None:
    if clash := [name for name in added.names if name in tables.names]:
        raise ValueError(
            f"The plan has a source named {clash[0]!r} already. Give the new one another name, or "
            "leave it out of add= if only its weight is to change."
        )


def with_streams(tables: Tables, shares: Sequence[Fraction], run: Run) -> Tables:
    """The tables with streams for every source that has a share. Existing streams stay."""
    fitted = set(tables.stream_source.tolist())
    if all(source in fitted for source, share in enumerate(shares) if share):
        return tables
    passes = passes_for(shares, tables.amounts, tables.names, tables.by)
    for number, corpus in enumerate(tables.corpora):
        first = tables.first_source(number)
        own = range(first, first + len(corpus.sizes))
        wanted = [Fraction(0) if source in fitted else passes[source] for source in own]
        if not any(wanted):
            continue
        rows = np.zeros(len(tables.widths), object)
        np.add.at(rows, tables.stream_group, tables.rates(passes))
        in_use = InUse(tables.shapes, (rows >> RATE_BITS).astype(np.int64))
        seeded = _seeded(run, len(tables.parts))
        fit = tables.planner.fit(_measured(corpus), wanted, seeded, in_use)
        groups = tables.stream_group
        if fit.old_groups is not None:
            groups = fit.old_groups[groups]
        tables = replace(
            tables,
            parts=(*tables.parts, Part(number, fit.rows)),
            stream_source=np.append(tables.stream_source, first + fit.stream_source),
            stream_group=np.append(groups, fit.stream_group),
            widths=fit.shapes.widths,
            max_rows=fit.shapes.max_rows,
            pieces=None,
        )
    return tables


def with_row_length(tables: Tables, row_length: tuple[int, ...], cursors: Ints, run: Run) -> Tables:
    """The same streams in rows of another length, each going on from its cursor."""
    planner = tables.planner.with_row_length(row_length)
    new = replace(tables, planner=planner, widths=np.array([row_length]))
    # The budget is checked first, since fitting takes long.
    planner.most_rows(new.shapes, run.last_budget)
    corpora = tuple(_surveyed(new, corpus, run) for corpus in tables.corpora)
    parts, pieces = [], []
    for number, (part, own) in enumerate(tables.each_part()):
        corpus = corpora[part.corpus]
        sources = tables.stream_source[own] - tables.first_source(part.corpus)
        if empty := [source for source in sources.tolist() if not corpus.items[source]]:
            raise ValueError(
                f"row_length={max(row_length)} leaves no example of the source "
                f"{corpus.names[empty[0]]!r}. Pass a larger row_length."
            )
        old = Fit(part.rows, sources, tables.stream_group[own], tables.shapes)
        seeded = _seeded(run, number)
        fit, lengths = planner.recut(_measured(corpus), old, cursors[own], seeded, tables.planner)
        parts.append(Part(part.corpus, fit.rows))
        pieces.append((len(lengths), int(lengths.sum()), int(lengths.max(initial=0))))
    counts, tokens, longest = zip(*pieces, strict=True)
    left = sum(counts), sum(tokens), max(longest)
    return replace(new, corpora=corpora, parts=tuple(parts), pieces=left)


def _surveyed(tables: Tables, corpus: Corpus, run: Run) -> Corpus:
    data = _measured(corpus)
    return make_corpus(tables.planner, data, run, tables.by, corpus.names, corpus.group_shares)


def _seeded(run: Run, part: int) -> Run:
    """Each part gets a seed of its own, or sources of one size would be shuffled alike."""
    if run.seed is None or not part:
        return run
    return replace(run, seed=key_for(run.seed, Purpose.CHANGE, part, 0))


def _measured(corpus: Corpus) -> Measured:
    if corpus.measured is None:
        raise ValueError(
            "This plan was loaded from a file of format 1, which lacks the lengths that this "
            "change needs. Build the plan again from its lengths, and resume that from the state."
        )
    return corpus.measured
