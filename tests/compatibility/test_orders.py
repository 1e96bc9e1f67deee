"""States and saved plans of the first release go on with the very steps that it would have given.

Users hold such states, so nothing under golden/ ever changes. A planner that orders differently
needs a new ordering version, with the old rules kept.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import agnoload as ag
from tests.compatibility import cases

PLANS, SAVED, SAMPLERS = map(cases.golden, ["plans", "saved_plans", "samplers"])


def assert_resumes(plan, golden):
    """Later releases may add keys to a state, but the old ones keep their values."""
    old = golden["state"]
    plan, step = plan.resume(old)
    assert step == old["step"]
    assert {"state": old, **cases.facts_of(plan, step)} == golden
    assert plan.fingerprint == old["fingerprint"]
    new = plan.state(step)
    assert {key: new[key] for key in old} == old


def test_every_case_has_a_golden_and_every_golden_a_case():
    assert set(PLANS) == set(cases.PLANS)
    assert set(SAVED) == set(cases.SAVED)
    assert set(SAMPLERS) == set(cases.SAMPLERS)


@pytest.mark.parametrize("name", PLANS)
def test_a_released_state_resumes_onto_the_same_steps(name):
    plan, old = cases.PLANS[name](), PLANS[name]["state"]
    assert_resumes(plan, PLANS[name])
    if "mixture" not in old["options"] and not old["changes"]:
        # Such a plan is the same without any state, for runs that resume by `start_step` alone.
        assert plan.fingerprint == old["fingerprint"]


@pytest.mark.parametrize("name", [name for name in PLANS if cases.CHANGES[name]])
def test_a_program_that_makes_its_changes_again_resumes_too(name):
    assert_resumes(cases.changed(name), PLANS[name])


@pytest.mark.parametrize("name", [name for name in PLANS if name.endswith("shuffled, rebudgeted")])
def test_changes_that_the_saved_run_had_not_made_yet_give_the_same_steps(name):
    # A state's step is not in its fingerprint, so this is what the release saved at step 2.
    early = {**PLANS[name.removesuffix(", rebudgeted")]["state"], "step": 2}
    assert cases.digest_of_steps(cases.changed(name).resume(early)[0]) == PLANS[name]["order"]


@pytest.mark.parametrize("name", SAVED)
def test_a_released_plan_file_opens_as_the_same_steps(name):
    golden = SAVED[name]
    plan = ag.Plan.load(cases.GOLDEN / f"{name}.plan", verify=True)
    assert cases.digest_of_steps(plan) == golden["order"]
    assert_resumes(plan, golden)
    assert_resumes(pickle.loads(pickle.dumps(plan)), golden)


@pytest.mark.parametrize("name", SAVED)
def test_a_released_state_resumes_on_a_plan_that_is_saved_anew(name, tmp_path):
    cases.SAVED[name]().save(tmp_path / "built.plan")
    assert_resumes(ag.Plan.load(tmp_path / "built.plan"), SAVED[name])
    ag.Plan.load(cases.GOLDEN / f"{name}.plan").save(tmp_path / "copied.plan")
    assert cases.digest_of_steps(ag.Plan.load(tmp_path / "copied.plan")) == SAVED[name]["order"]


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_released_sampler_state_resumes_onto_the_same_batches(name):
    assert cases.sampler_digest(name, SAMPLERS[name]["state"]) == SAMPLERS[name]["order"]


def test_the_megatron_samplers_keep_their_orders():
    assert cases.megatron_digests() == cases.golden("megatron")


def test_only_the_release_can_write_goldens():
    script = Path(cases.__file__).with_name("write_goldens.py")
    here = {**os.environ, "PYTHONPATH": str(Path(ag.__file__).parent.parent)}
    done = subprocess.run([sys.executable, script], env=here, capture_output=True, text=True)
    assert done.returncode == 1 and "is not commit 3a911eb" in done.stderr
