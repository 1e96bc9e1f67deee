import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnoload as ag
from agnoload.memory import bucket_options, fit_budget, pack_options
from agnoload.memory.search import search_options

LENGTHS = np.random.default_rng(0).lognormal(3.5, 0.9, (2, 500)).astype(int).clip(0, 600)
ONE, TWO = {"tokens": LENGTHS[0]}, {"inputs": LENGTHS[0], "targets": LENGTHS[1] // 3}


def transformer(shape, *, base=10**6, floor=0, tile=1, row_tile=1, square=2, crash=None):
    """Linear and quadratic terms, with tiles, an optimiser's own peak and a hard end to memory."""
    rows = -(-next(iter(shape.values()))[0] // row_tile) * row_tile
    lengths = [-(-length // tile) * tile for _, length in shape.values()]
    used = base + max(floor, rows * (300 * sum(lengths) + square * sum(lengths) ** 2))
    return None if crash and used > crash else used


@settings(max_examples=60)
@given(
    lengths=st.sampled_from([ONE, TWO]),
    limit=st.integers(3 * 10**6, 10**8),
    multiples=st.fixed_dictionaries(
        {"row_multiple": st.sampled_from([1, 3, 8]), "length_multiple": st.sampled_from([1, 8])}
    ),
    form=st.fixed_dictionaries(
        {
            "floor": st.sampled_from([0, 10**6]),
            "tile": st.sampled_from([1, 64]),
            "row_tile": st.sampled_from([1, 8]),
            "square": st.sampled_from([0, 2, 10]),
            "crash": st.sampled_from([None, 4 * 10**6]),
        }
    ),
    max_shapes=st.sampled_from([3, 16, None]),
)
def test_every_planned_shape_fits(lengths, limit, multiples, form, max_shapes):
    longest = {name: int(column.max()) for name, column in lengths.items()}
    fit = fit_budget(
        lambda shape: transformer(shape, **form),
        **{"limit": limit + 10**6, "max_length": longest, "headroom": 0, **multiples},
    )
    shared = {"too_long": "truncate", "row_multiple": multiples["row_multiple"]}
    plans = [
        ag.bucket(lengths, **bucket_options(fit), max_shapes=max_shapes, **shared | multiples),
        ag.pack(lengths, **pack_options(fit), **shared),
        ag.pack(lengths, **pack_options(fit, row_length=9), **shared),
    ]
    for shape in (shape for plan in plans for shape in plan.shapes):
        assert (transformer(shape, **form) or np.inf) <= fit["limit"]
    assert fit["probes"] <= 10 * len(fit["shapes"]) + 10


@pytest.mark.parametrize("limit", [3 * 10**6, 10**8, 10**9])
@pytest.mark.parametrize("floor", [0, 10**6])
def test_the_most_rows_and_the_longest_line_are_found_in_few_probes(limit, floor):
    asked = []

    def measure(shape):
        asked.append(shape["tokens"])
        return transformer(shape, floor=floor)

    fit = fit_budget(measure, limit=limit, max_length=8192, headroom=0)
    assert len(set(asked)) == len(asked) == fit["probes"] <= 1.5 * len(fit["shapes"]) + 6
    for shape in fit["shapes"]:
        more = int(shape["rows"] * 1.05) + 1
        assert transformer({"tokens": (more, shape["lengths"]["tokens"])}) > limit
    longest = fit["max_length"]["tokens"]
    assert longest == 8192 or transformer({"tokens": (1, int(longest * 1.01) + 1)}) > limit
    assert max(transformer({"tokens": shape}) for shape in asked) < 3 * limit


def test_headroom_is_left_free():
    fit = fit_budget(transformer, limit="100MB", max_length=64, headroom=0.25)
    assert 70e6 < max(shape["bytes"] for shape in fit["shapes"]) <= 75e6


def test_a_saved_fit_gives_the_same_plan():
    fit = fit_budget(transformer, limit="8MiB", max_length={"inputs": 600, "targets": 200})
    saved = json.loads(json.dumps(fit))
    assert saved == fit
    options = pickle.loads(pickle.dumps(bucket_options(saved)))
    assert (
        ag.bucket(TWO, **options).fingerprint == ag.bucket(TWO, **bucket_options(fit)).fingerprint
    )


def test_memory_that_never_grows_ends_at_max_tokens():
    fit = fit_budget(lambda shape: 5, limit=100, max_length=4096, max_tokens=1024)
    assert 1000 <= fit["max_tokens"]["tokens"] <= 1024
    assert 1000 <= fit["max_length"]["tokens"] <= 1024


def test_a_first_length_that_does_not_fit_is_searched_below():
    fit = fit_budget(
        lambda shape: transformer(shape, crash=1_050_000),
        limit="1GB",
        max_length=4096,
        start_length=4096,
    )
    assert fit["max_length"] == {"tokens": 100}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 1000}, "Nothing fits.*need"),
        ({"limit": "12 gigs"}, "12GiB"),
        ({"limit": 0}, "limit=0"),
        ({"headroom": 1}, "headroom"),
        ({"length_step": 1}, "length_step"),
        ({"max_length": {}}, "no features"),
        ({"max_tokens": 4, "row_multiple": 8}, "max_tokens=4"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_budget(transformer, **{"limit": "1GB", "max_length": 64, **options})


def test_a_fit_is_refused_for_what_it_did_not_measure():
    fit = fit_budget(transformer, limit="1GB", max_length=64)
    with pytest.raises(ValueError, match="longer than the fit"):
        pack_options(fit, row_length=65)
    with pytest.raises(ValueError, match="features"):
        ag.bucket(TWO, max_tokens=4096, max_rows=bucket_options(fit)["max_rows"])
    for broken in ({**fit, "version": 2}, {**fit, "shapes": []}, json.dumps(fit), None):
        with pytest.raises(ValueError, match="not a fit"):
            bucket_options(broken)


def test_a_dummy_of_any_shape_is_like_those_of_the_plan():
    source = [{"tokens": [1] * n, "label": n} for n in range(1, 20)]
    plan = ag.bucket(range(1, 20), max_tokens=80, row_multiple=2, max_shapes=2)
    batches = ag.Batches(source, plan, shard=(1, 2))
    np.testing.assert_equal(batches.dummy(plan.shapes[0]), next(batches.dummies()))
    dummy = batches.dummy({"tokens": (6, 100)})
    assert (dummy["tokens"].shape, dummy["tokens_num_tokens"]) == ((3, 100), 600)
    for shape in ({"tokens": (5, 9)}, {"other": (2, 9)}, {"tokens": 2}, {"tokens": (2, 0)}, (2, 9)):
        with pytest.raises(ValueError, match=r"shape|row_multiple|length"):
            batches.dummy(shape)


def test_a_draft_of_chunks_gives_a_fit_for_rows_that_lengthen():
    source = [{"tokens": np.ones(n, np.int32)} for n in LENGTHS[0]]
    rows = {"overlap": 1, "row_multiple": 4, "num_steps": 20}
    draft = ag.Batches(source, ag.chunk(ONE, max_tokens=516, row_length=129, **rows))
    options = search_options(draft, {"max_length": 513})
    assert (options["start_length"], options["row_multiple"]) == (129, 4)
    fit = fit_budget(transformer, limit=10**7, headroom=0, **options)
    plan = ag.chunk(ONE, **pack_options(fit, row_length=129), **rows)
    longer = pack_options(fit, row_length=513)
    del longer["max_rows"]
    plan = plan.rebudget(at_step=10, **longer)
    assert sorted(shape["tokens"][1] for shape in plan.shapes) == [129, 513]
    assert all(0.7 * 10**7 < transformer(shape) <= 10**7 for shape in plan.shapes)
