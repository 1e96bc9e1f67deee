"""Plans of 15T tokens in 30,000 files, and runs of absurd length: an answer or a refusal."""

import tracemalloc

import numpy as np
import pytest

import agnoload as ag

FILES = (7629 + np.arange(1000) % 7) * 2**16
RUN = {"max_tokens": 4096 * 4097, "row_length": 4097, "overlap": 1, "num_steps": 1_200_000}
LONGER = {"row_length": 32_769, "max_tokens": 512 * 32_769}
FEW = np.random.default_rng(0).integers(1, 60, 501)


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.usefixtures("little_memory")
def test_a_huge_mixture_is_followed_changed_and_reported():
    plan = ag.chunk(
        ag.mix({f"s{k}": FILES for k in range(30)}, weights=range(1, 31)), remainder="drop", **RUN
    )
    assert sum(each.tokens["tokens"] for each in plan.progress(10**6).values()) == 4096 * 4097e6
    plan = plan.skip(at_step=5, steps=100_000).remix(at_step=700_000, weights=[1] * 30)
    with pytest.raises(ValueError, match=r"pieces, which take \d+ GB .* Pass restart=True"):
        plan.rebudget(at_step=800_000, **LONGER)
    restarted = plan.rebudget(at_step=800_000, restart=True, **LONGER)
    with pytest.raises(ValueError, match="Pass restart=True"):
        restarted.rebudget(at_step=800_000, **LONGER)
    report = restarted.report()
    assert report.skipped == pytest.approx(4096e5, rel=1e-3)
    assert 1e12 < report.changes[-1].repeated < 400_000 * 2**24
    assert not report.memory_advice


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize(
    ("shuffle", "at_step", "pieces"), [(True, 10, 40_960), (False, 500_000, 1)]
)
def test_a_new_row_length_costs_only_what_its_pieces_do(shuffle, at_step, pieces):
    plan = ag.chunk(np.tile(FILES, 30), shuffle=shuffle, **RUN).rebudget(at_step=at_step, **LONGER)
    assert plan.report().changes[0].pieces == pytest.approx(pieces, rel=0.01)
    assert plan[at_step].num_tokens == {"tokens": 512 * 32_769}


@pytest.mark.parametrize("planner", [ag.chunk, ag.pack])
def test_a_report_after_a_skip_of_a_trillion_steps(planner):
    plan = planner(FEW, max_tokens=256, row_length=64, num_steps=6000)
    a_step = np.mean([len(step.indices) for step in plan])
    assert plan.skip(at_step=5, steps=10**12).report().skipped == pytest.approx(a_step * 1e12, 0.01)


def test_dropped_rows_are_not_counted_for_billions_of_epochs():
    plan = ag.fixed(501, batch_size=8, num_steps=99, remainder="drop").skip(at_step=5, steps=10**12)
    with pytest.raises(ValueError, match="span 16,129,032,258 epochs"):
        plan.report()
