"""A pre-training run that changes course, through the loaders and the memory trials."""

import json

import numpy as np
import pytest
import torch

import agnoload as ag
from agnoload.adapters import torchdata
from agnoload.adapters.torch import loader
from agnoload.adapters.torch_memory import check_memory, fit_budget
from agnoload.views import shift_rows
from tests.adapters.runs import assert_same

LENGTHS = {
    name: np.random.default_rng(seed).integers(3, 60, 40)
    for seed, name in enumerate(["web", "code", "maths"])
}
SOURCES = {
    name: [{"tokens": (np.arange(n) + k) % 31 + 1} for k, n in enumerate(lengths)]
    for name, lengths in LENGTHS.items()
}
CHANGES = {
    2: lambda plan: plan.skip(at_step=2, steps=3),
    4: lambda plan: plan.remix(
        at_step=4, weights={"web": 1, "code": 0, "maths": 2}, add={"maths": LENGTHS["maths"]}
    ),
    7: lambda plan: plan.rebudget(at_step=7, row_length=33),
}


def batches_after(step, shard=(0, 1)):
    """The run with the changes that it has made by this step."""
    mixture = ag.mix({name: LENGTHS[name] for name in ("web", "code")}, weights=[3, 1])
    plan = ag.chunk(mixture, max_tokens=136, row_length=17, overlap=1, row_multiple=2, num_steps=10)
    for at_step, change in CHANGES.items():
        plan = change(plan) if at_step <= step else plan
    sources = {name: SOURCES[name] for name in SOURCES if name != "maths" or step >= 4}
    return ag.Batches(sources, plan, shard=shard)


@pytest.mark.parametrize(
    ("make", "options"),
    [(loader, {}), (torchdata.loader, {"num_workers": 2, "persistent_workers": True})],
)
def test_a_loop_takes_every_kind_of_change_and_resumes_from_each(make, options):
    steps, seen, states = make(batches_after(0, (1, 2)), **options), [], []
    for batch in steps:
        seen.append(batch)
        if len(seen) in CHANGES:
            steps.set_batches(batches_after(len(seen)))
        states.append(json.loads(json.dumps(steps.state_dict())))
    # Per-example arrays are as wide as the plan of the moment needs.
    assert_same(seen, [batches_after(step, (1, 2))[step] for step in range(10)])
    final = batches_after(10)
    assert [b["tokens"].tolist() for b in seen] == [
        b["tokens"].tolist() for b in final.with_shard(1, 2)
    ]
    # New weights, skips and row lengths come from the state. An added source has to be there.
    for built, saved in [(0, 3), (4, 8), (10, 1), (10, 8)]:
        resumed = make(batches_after(built), **options)
        resumed.load_state_dict(states[saved - 1])
        assert_same(resumed, batches_after(max(built, saved))[saved:])


def test_a_state_names_the_added_source_that_a_loader_lacks():
    with pytest.raises(ValueError, match="maths"):
        loader(batches_after(0)).load_state_dict(batches_after(5).state(5))


def test_memory_trials_take_chunks_and_see_the_longer_rows_to_come():
    model, shapes = torch.nn.Embedding(32, 16), set()

    def step(batch):
        x = model(shift_rows(batch).inputs)
        shapes.add(tuple(x.shape[:2]))
        (x @ x.mT).sum().backward()

    setting = {"state": [model], "progress": False}
    report = check_memory(step, batches_after(10), **setting)
    assert shapes == {(8, 16), (4, 32)} and report.shapes[0].bytes != report.shapes[1].bytes
    assert len(check_memory(step, batches_after(10), 7, **setting).shapes) == 1
    fit = fit_budget(step, batches_after(0), limit="200KiB", **setting)
    assert fit["max_tokens"]["tokens"] > 136
