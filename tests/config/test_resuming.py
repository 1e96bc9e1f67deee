import json
import pickle

import pytest
import yaml

import agnoload as ag

RUN = """
sources:
  web: {path: web, weight: 9}
  code: {path: code, weight: 1}
plan: {planner: pack, max_tokens: 256, row_length: 32, num_steps: 60}
changes:
  - remix: {at_step: 10, weights: {web: 1, code: 1}}
  - rebudget: {at_step: 40, max_tokens: 512}
  - skip: {at_step: 50, steps: 1}
"""
UNCHANGED = RUN.partition("  - ")[0]
LONG_NAMES = UNCHANGED.replace("web:", "w" * 200 + ":")


def built(text):
    return ag.from_config(yaml.safe_load(text))


def saved_at(batches, step):
    return json.loads(json.dumps(batches.state(step)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("steps: 1}", "steps: 1}\n  - remix: {at_step: 30, weights: [1, 1, 5], add: {math: math}}"),
        ("steps: 1}", "steps: 1}\n  - rebudget: {at_step: 45, max_tokens: 128}"),
        ("steps: 1}", "steps: 1}\n  - rebudget: {at_step: 35, max_tokens: 128}"),
        ("steps: 1}", "steps: 1}\n  - rebudget: {at_step: 30, row_length: 64, restart: true}"),
        ("max_tokens: 512", "max_tokens: 1024"),
        ("at_step: 40", "at_step: 44"),
        ("  - rebudget: {at_step: 40, max_tokens: 512}\n", ""),
        ("  - skip: {at_step: 50, steps: 1}\n", ""),
        ("num_steps: 60}", "num_steps: 90}\nmix: {max_passes: 99}"),
    ],
)
def test_edits_to_the_future_apply(stores, old, new):
    edited = built(RUN.replace(old, new))
    batches, start = pickle.loads(pickle.dumps(edited)).resume(saved_at(built(RUN), 30))
    assert start == 30 and batches.plan == edited.plan
    assert edited.resume(saved_at(batches, 55))[0].plan == edited.plan


def test_changes_from_python_stay(stores):
    batches = built(RUN)
    plan = batches.plan.resume(batches.state(20))[0].remix(at_step=20, weights=[1, 3])
    running = batches.with_plan(plan.rebudget(at_step=25, max_tokens=128))
    for step in (22, 45):
        assert batches.resume(saved_at(running, step))[0].plan == running.plan
    later = built(RUN + "  - skip: {at_step: 55, steps: 2}").resume(saved_at(running, 22))[0]
    assert later.plan == running.plan.skip(at_step=55, steps=2)
    plain = ag.Batches(batches.source, built(UNCHANGED).plan)
    assert plain.resume(saved_at(batches, 30))[0].plan == batches.plan
    assert built(UNCHANGED).state(5) == plain.state(5)


MATH = "weight: 1}\n  math: {path: math, eos: 0, weight: 10}"
ADDED = "weights: {web: 0.45, code: 0.05, math: 0.5}, add: {math: {path: math, eos: 0}}"


@pytest.mark.parametrize(
    ("text", "old", "new", "entries"),
    [
        (UNCHANGED, "weight: 9", "weight: 3", ["remix: {@, weights: {web: 0.75, code: 0.25}}"]),
        (UNCHANGED, "weight: 1}", MATH, ["remix: {@, " + ADDED + "}"]),
        (LONG_NAMES, "weight: 1}", MATH, ["remix: {@, " + ADDED.replace("web", "w" * 200) + "}"]),
        (RUN, "max_tokens: 256", "max_tokens: 128", ["rebudget: {@, max_tokens: 128}"]),
        (
            RUN,
            "row_length: 32",
            "row_length: 64, row_multiple: 2",
            ["rebudget: {@, row_multiple: 2, row_length: 64}"],
        ),
        (
            UNCHANGED,
            "max_tokens: 256",
            "max_tokens: '0:256 35:512'",
            ["rebudget: {@, max_tokens: 256}", "rebudget: {at_step: 35, max_tokens: 512}"],
        ),
        (
            RUN,
            "web: 1, code: 1",
            "web: 1, code: 3",
            ["remix: {@, weights: {web: 0.25, code: 0.75}}"],
        ),
        (
            UNCHANGED,
            "  code: {path: code, weight: 1}\n",
            "",
            ["remix: {@, weights: {web: 1, code: 0}}"],
        ),
        (RUN, "at_step: 10", "at_step: 35", ["remix: {@, weights: {web: 0.9, code: 0.1}}"]),
        (RUN, "at_step: 40", "at_step: 20", ["rebudget: {@, max_tokens: 512}"]),
        (RUN, "at_step: 50", "at_step: 20", ["skip: {@, steps: 1}"]),
    ],
)
def test_an_edit_to_the_past_is_refused_with_entries_that_work(stores, text, old, new, entries):
    state = saved_at(built(text), 30)
    with pytest.raises(ValueError, match="reached step 30, and its past was edited") as caught:
        built(text.replace(old, new)).resume(state)
    lines = str(caught.value).partition("`changes`:\n")[2]
    wanted = "\n".join(f"  - {entry}".replace("@", "at_step: 30") for entry in entries)
    assert yaml.safe_load(lines) == yaml.safe_load(wanted)
    repaired = built(text + lines)
    assert repaired.resume(state)[0].plan == repaired.plan != built(text).plan


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_steps", "seed: 1, num_steps", "In the config: .* seed was 0, and is now 1"),
        ("path: code", "path: math", "it had 180 examples"),
        ("code: {", "python: {", r"its sources had other names. Undo that edit\.$"),
    ],
)
def test_other_edits_are_refused(stores, old, new, message):
    with pytest.raises(ValueError, match=message):
        built(UNCHANGED.replace(old, new)).resume(saved_at(built(UNCHANGED), 30))


def test_max_passes_is_of_the_run_with_its_changes(stores):
    capped = UNCHANGED.replace("plan:", "mix: {max_passes: 8}\nplan:")
    with pytest.raises(ValueError, match="through the source 'web'"):
        built(capped)
    plan = built(capped + "  - remix: {at_step: 5, weights: [1, 2]}").plan
    with pytest.raises(ValueError, match="through the source 'web'"):
        plan.remix(at_step=6, weights=[1, 0])


@pytest.mark.parametrize("edit", [{"changes": []}, {"step": "9"}, {"lengths": 3}, {"format": 99}])
def test_a_damaged_state_is_refused(stores, edit):
    with pytest.raises(ValueError, match=r"damaged|not an integer|format version"):
        built(RUN).resume(saved_at(built(RUN), 30) | edit)


def test_a_removed_source_that_the_state_does_not_name_is_left_to_the_user(stores):
    edited = built(LONG_NAMES.replace("  code: {path: code, weight: 1}\n", ""))
    with pytest.raises(ValueError, match="a weight of 0 for each source that you removed"):
        edited.resume(saved_at(built(LONG_NAMES), 30))
