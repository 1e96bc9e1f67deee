"""Ordering 2, `chunk`, changes of course and the second format of saved plans, pinned.

As in test_golden.py, the files under golden/ never change.
"""

import json

import pytest

import agnoload as ag
from tests.planning.test_golden import DOCUMENTS, GOLDEN, ONE, PAIRS, RAMP, made_up, order_of

SOURCES = {"a": ONE, "b": made_up(400, b"b", 30), "c": made_up(9, b"c", 90), "d": ONE[:700]}
WEIGHTED = ag.mix(SOURCES, weights=[90, 9, 0.01, 0])
MANY = ag.mix({f"s{k}": made_up(30 + k, bytes([k]), 20 + k) for k in range(90)}, temperature=2)
GROUPS = ag.mix({"g": ag.mix(SOURCES, temperature=3), "e": ONE[::-1]}, weights=[1, 2])
RUN = {"row_multiple": 6, "seed": 7, "num_steps": 90}
ROWS = {"max_tokens": 3072, "row_length": 128}
ADDED = {"new": made_up(200, b"new", 250)}


def changed(plan, *, rows=True):
    plan = plan.remix(at_step=5, weights=[1, 1, 0.5, 2]).skip(at_step=11, steps=3)
    plan = plan.remix(at_step=20, weights=[1, 0, 1, 1, 4], add=ADDED)
    if rows:
        plan = plan.rebudget(at_step=30, row_length=48).rebudget(at_step=33, row_length=256)
    return plan.rebudget(at_step=60, row_multiple=2)


def lengthened(plan):
    return plan.rebudget(at_step=4, row_length=200).rebudget(at_step=9, row_length=500)


PLANS = {
    "bucket": lambda: ag.bucket(WEIGHTED, max_tokens=2048, **RUN),
    "bucket many": lambda: ag.bucket(MANY, max_tokens=RAMP, remainder="drop", seed=1),
    "bucket pairs": lambda: ag.bucket(ag.mix({"a": PAIRS, "b": PAIRS}), max_tokens=8192),
    "pack": lambda: ag.pack(WEIGHTED, too_long="split", **ROWS, **RUN),
    "pack many": lambda: ag.pack(MANY, **ROWS, **RUN),
    "fixed": lambda: ag.fixed(MANY, batch_size=48, **RUN),
    "fixed in order": lambda: ag.fixed(WEIGHTED, batch_size=48, shuffle=False),
    "chunk": lambda: ag.chunk(ONE, overlap=1, num_epochs=2, **ROWS),
    "chunk in order": lambda: ag.chunk(ONE, overlap=2, shuffle=False, **ROWS),
    "chunk dropping": lambda: ag.chunk(ONE, remainder="drop", **ROWS, **RUN),
    "chunk blocks": lambda: ag.chunk([128] * 99, remainder="drop", **ROWS, **RUN),
    "chunk documents": lambda: ag.chunk(DOCUMENTS, max_tokens=2**18, row_length=4096, **RUN),
    "chunk groups": lambda: ag.chunk(GROUPS, overlap=1, **ROWS, **RUN),
    "chunk lengthened": lambda: lengthened(ag.chunk(ag.mix(SOURCES), num_epochs=2, **ROWS)),
    "pack lengthened": lambda: lengthened(ag.pack(ONE, too_long="drop", num_epochs=2, **ROWS)),
    "chunk changed": lambda: changed(ag.chunk(WEIGHTED, overlap=1, **ROWS, **RUN)),
    "pack changed": lambda: changed(PLANS["pack"]()),
    "bucket changed": lambda: changed(PLANS["bucket"](), rows=False),
    "bucket dropping changed": lambda: changed(
        ag.bucket(WEIGHTED, max_tokens=2048, remainder="drop", **RUN), rows=False
    ),
    "fixed changed": lambda: changed(ag.fixed(WEIGHTED, batch_size=48, **RUN), rows=False),
}


def golden(name):
    return json.loads((GOLDEN / "course_states.json").read_text())[name]


@pytest.mark.parametrize("name", PLANS)
def test_a_stored_state_resumes_onto_the_same_steps(name):
    plan, step = PLANS[name]().resume(golden(name)["state"])
    assert order_of(plan) == golden(name)["order"]
    # Since format 3 each change is one value, as text if it has keys.
    state, stored = plan.state(step), golden(name)["state"]
    changes = [json.loads(each) if isinstance(each, str) else each for each in state["changes"]]
    assert (state | {"format": stored["format"], "changes": changes}).items() >= stored.items()


@pytest.mark.parametrize("planner", ["chunk", "pack"])
def test_a_stored_plan_with_changes_opens_as_the_same_steps(planner):
    stored = golden(f"{planner} changed")
    plan, _ = ag.Plan.load(GOLDEN / f"{planner}_course.plan", verify=True).resume(stored["state"])
    assert order_of(plan) == stored["order"]
