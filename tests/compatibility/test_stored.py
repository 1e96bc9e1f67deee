"""Files, plans and states of the second release give the batches that it gave, with no warning."""

import pytest

import agnoload as ag
from tests.compatibility import cases, stored

SOURCES, BATCHES, PLANS, SAMPLERS = (
    cases.golden(f"{stored.RELEASE}/{name}") for name in ["sources", "batches", "plans", "samplers"]
)
# Opening a file may say that it is copied into the cache.
pytestmark = pytest.mark.filterwarnings("ignore:.*cache")


def listed(examples):
    return [
        {name: getattr(value, "tolist", lambda v=value: v)() for name, value in example.items()}
        for example in examples
    ]


def resumed(batches, state, recwarn):
    recwarn.clear()
    batches, step = batches.resume(state)
    assert step == state["step"] and not recwarn.list
    return batches


def test_every_case_has_a_golden_and_every_golden_a_case():
    assert set(SOURCES) == set(stored.SOURCES)
    assert set(BATCHES) == set(stored.BATCHES)
    assert set(PLANS) == set(stored.PLANS)
    assert set(SAMPLERS) == set(stored.SAMPLERS)


@pytest.mark.parametrize("name", stored.HELD)
def test_a_released_store_holds_its_examples(name):
    assert listed(stored.opened(name)) == listed(stored.HELD[name])


@pytest.mark.parametrize("name", ["answers", "answers-sharded"])
def test_a_released_store_keeps_its_loss_mask(name):
    store = stored.opened(name)
    assert store.loss_masks == store.aligned == {"loss_mask": "tokens"}
    for batch in stored.bucketed(store):
        examples = [stored.ANSWERS[k] for k in batch["example_ids"] if k >= 0]
        count = sum(example["loss_mask"].sum() for example in examples)
        assert batch["loss_mask"].sum() == batch["loss_mask_num_tokens"] == count


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_keeps_its_identity(name):
    source = stored.SOURCES[name]()
    assert source.identity == SOURCES[name]["identity"]
    if data := SOURCES[name]["data"]:
        batches = stored.bucketed(source)
        assert batches.resume({**batches.plan.state(0), "data": data})[1] == 0
        with pytest.raises(ValueError, match="other content"):
            batches.resume({**batches.plan.state(0), "data": ["0" * 8]})


@pytest.mark.parametrize("name", [name for name in SOURCES if "batches" in SOURCES[name]])
def test_a_source_gives_the_released_batches(name):
    batches = stored.bucketed(stored.SOURCES[name]())
    assert stored.digest_of_batches(batches) == SOURCES[name]["batches"]


@pytest.mark.parametrize("name", BATCHES)
def test_planners_and_options_give_the_released_batches(name):
    assert stored.digest_of_batches(stored.BATCHES[name]()) == BATCHES[name]


@pytest.mark.parametrize("name", PLANS)
def test_a_released_state_brings_its_changes(name, recwarn):
    golden = PLANS[name]
    for batches in stored.batches_and_changed(name):
        batches = resumed(batches, golden["state"], recwarn)
        assert stored.digest_of_batches(batches) == golden["batches"]
        again = batches.state(golden["state"]["step"])
        assert again["fingerprint"] == golden["state"]["fingerprint"]
        assert again.keys() == golden["state"].keys() - {"data"}
        assert resumed(batches, again, recwarn).plan == batches.plan


@pytest.mark.parametrize("name", PLANS)
def test_a_released_plan_file_opens_as_the_same_steps(name, recwarn):
    golden, state = PLANS[name], PLANS[name]["state"]
    plan = ag.Plan.load(cases.GOLDEN / stored.RELEASE / f"{name}.plan", verify=True)
    assert cases.facts_of(plan, state["step"]).items() <= golden.items()
    batches = resumed(stored.batches_and_changed(name)[0].with_plan(plan), state, recwarn)
    assert stored.digest_of_batches(batches) == golden["batches"]


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_released_sampler_state_resumes_onto_the_same_batches(name, recwarn):
    sampler = stored.sampler(name)
    recwarn.clear()
    sampler.load_state_dict(SAMPLERS[name]["state"])
    assert stored.rest_of_two_epochs(sampler) == SAMPLERS[name]["batches"]
    assert not recwarn.list
