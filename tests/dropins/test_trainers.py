"""The real MaxText and torchtitan, on CPU. `make test-trainers` installs them and runs this."""

import numpy as np
import pytest

import agnoload as ag
from agnoload import views
from tests.dropins import runs
from tests.dropins.runs import EXAMPLE, KILLED_AT, OTHER_LAYOUTS, REFUSED, RESUMED_AT, examples_of

TRAINERS = ["maxtext", "torchtitan"]
each_trainer = pytest.mark.parametrize("trainer", TRAINERS)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """`seen(trainer)[job]`. Each trainer runs its jobs once, when they are first needed."""
    results = {}

    def of(trainer):
        if trainer not in results:
            results[trainer] = None
            results[trainer] = runs.run_jobs(trainer, tmp_path_factory.mktemp(trainer))
        assert results[trainer], f"The jobs of {trainer} have failed."
        return results[trainer]

    return of


@pytest.fixture(autouse=True)
def beside_the_data(tmp_path, monkeypatch):
    runs.write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)


def planned(batches, steps):
    """The inputs and labels of each document of each step, by way of `views.shift_rows`."""
    found = {}
    for step in steps:
        rows = views.shift_rows(batches[step])
        labels = np.where(rows.weights > 0, rows.targets, -100)
        found[step] = sorted(
            [inputs[segments == n].tolist(), targets[segments == n].tolist()]
            for inputs, targets, segments in zip(rows.inputs, labels, rows.segment_ids, strict=True)
            for n in np.unique(segments[segments > 0])
        )
    return found


def masked(name):
    return sorted(
        [x["tokens"].tolist(), [*np.where(x["loss_mask"], x["tokens"], -100)[1:].tolist(), -100]]
        for x in examples_of(name)
    )


def count_targets(documents):
    return sum(label != -100 for _, labels in documents for label in labels)


def assert_trained_on(job, expected):
    assert job.error == ""
    assert job.documents == expected
    assert sorted(job.loss) == sorted(expected) and np.isfinite(list(job.loss.values())).all()
    # MaxText says how many targets its loss had, after cutting the rows that it loaded.
    assert job.targets in ({}, {step: count_targets(each) for step, each in expected.items()})


def test_one_config_gives_both_the_same_tokens_step_for_step(seen):
    expected = planned(ag.from_config(EXAMPLE), range(12))
    for trainer in TRAINERS:
        assert_trained_on(seen(trainer)["unbroken"], expected)


@each_trainer
def test_a_killed_run_resumes_on_fewer_processes_with_the_losses_of_an_unbroken_one(seen, trainer):
    unbroken, killed, resumed = map(seen(trainer).get, ("unbroken", "killed", "resumed"))
    assert sorted(killed.loss) == list(range(KILLED_AT))
    assert_trained_on(resumed, {n: unbroken.documents[n] for n in range(RESUMED_AT, 12)})
    assert killed.loss | resumed.loss == pytest.approx(unbroken.loss, rel=1e-5)
    assert unbroken.loss[11] < 0.95 * unbroken.loss[0]


@each_trainer
def test_it_resumes_on_more_processes_too(seen, trainer):
    unbroken, grown = seen(trainer)["unbroken"], seen(trainer)["grown"]
    assert_trained_on(grown, {n: unbroken.documents[n] for n in range(7, 12)})
    assert grown.loss == pytest.approx({n: unbroken.loss[n] for n in range(7, 12)}, rel=1e-5)


@each_trainer
def test_every_evaluation_has_every_target_once_at_any_batch_size(seen, trainer):
    unbroken, resumed = seen(trainer)["unbroken"], seen(trainer)["resumed"]
    assert set(unbroken.eval_targets) >= {3, 7, 11} and set(resumed.eval_targets) == {7, 11}
    counts = {*unbroken.eval_targets.values(), *resumed.eval_targets.values()}
    assert counts == {count_targets(masked("valid"))}
    expected = {step: unbroken.eval_loss[step] for step in (7, 11)}
    assert resumed.eval_loss == pytest.approx(expected, rel=1e-5)


@each_trainer
def test_fine_tuning_has_each_example_once_under_its_mask(seen, trainer):
    job = seen(trainer)["chat"]
    assert sorted(each for step in job.documents.values() for each in step) == masked("chat")
    assert_trained_on(job, job.documents)
    assert_trained_on(seen(trainer)["summed"], job.documents)
    assert seen(trainer)["summed"].loss == pytest.approx(job.loss, rel=1e-5)


@each_trainer
def test_a_step_without_targets_has_no_loss_and_the_run_goes_on(seen, trainer):
    job = seen(trainer)["prompts"]
    assert job.error == "" and job.loss[1] == 0 and job.loss[2] > 0


@each_trainer
def test_smaller_steps_are_filled_up_though_their_rows_do_not_divide(seen, trainer):
    batches = ag.from_config("ramp.yaml")
    assert [len(batches[step]["tokens"]) for step in (0, 11)] == [3, 8]
    assert_trained_on(seen(trainer)["ramp"], planned(batches, range(12)))


@pytest.mark.parametrize(("trainer", "name"), [(t, n) for t in TRAINERS for n in OTHER_LAYOUTS[t]])
def test_other_layouts_have_the_same_losses(seen, trainer, name):
    unbroken, job = seen(trainer)["unbroken"], seen(trainer)[name]
    assert job.error == ""
    assert job.loss == pytest.approx({n: unbroken.loss[n] for n in range(3)}, rel=1e-5)


def test_each_of_torchtitans_tensor_parallel_ranks_gets_the_whole_step(seen):
    expected = planned(ag.from_config(EXAMPLE), range(3))
    twice = {step: sorted(2 * documents) for step, documents in expected.items()}
    assert_trained_on(seen("torchtitan")["tensor"], twice)


@each_trainer
def test_it_resumes_after_a_remix_but_not_after_an_edit_of_the_past(seen, trainer):
    expected = planned(ag.from_config("remixed.yaml"), range(RESUMED_AT, 12))
    assert expected[6] != seen(trainer)["unbroken"].documents[6]
    assert_trained_on(seen(trainer)["remixed"], expected)
    assert "remix" in seen(trainer)["edited"].error and not seen(trainer)["edited"].loss


@each_trainer
def test_it_resumes_with_another_batch_size_and_then_again(seen, trainer):
    config = runs.CONFIGS["remixed_later"]
    rebudget = {"rebudget": {"at_step": RESUMED_AT, "max_tokens": 65}}
    batches = ag.from_config(config | {"changes": [rebudget, *config["changes"]]})
    assert_trained_on(seen(trainer)["resized"], planned(batches, range(RESUMED_AT, 7)))
    assert_trained_on(seen(trainer)["resized_again"], planned(batches, range(7, 12)))


@each_trainer
def test_it_branches_from_a_checkpoint_or_begins_new_data_there(seen, trainer):
    unbroken, branched, new = map(seen(trainer).get, ("unbroken", "branched", "new_data"))
    assert_trained_on(branched, {n: unbroken.documents[n] for n in range(RESUMED_AT, 12)})
    assert_trained_on(new, {5 + n: seen(trainer)["chat"].documents[n] for n in range(2)})


@each_trainer
@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("other_size", "gives 4. Change that, or plan with max_tokens: 260"),
        ("too_long", "steps=13, but the plan runs out after 12 steps"),
        ("cut_short", "steps=1 would cut the evaluation short"),
        ("wrong_ids", "holds the token 5000"),
        ("without_hook", "was tested with"),
    ],
)
def test_it_refuses_what_does_not_fit_the_plan(seen, trainer, name, says):
    assert says in seen(trainer)[name].error


@pytest.mark.parametrize(("trainer", "name"), [(t, n) for t in TRAINERS for n in REFUSED[t]])
def test_it_refuses_settings_that_would_lose_or_misread_rows(seen, trainer, name):
    assert REFUSED[trainer][name][1] in seen(trainer)[name].error
    assert not seen(trainer)[name].loss
