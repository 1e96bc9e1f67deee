import os
import signal
import time
from types import SimpleNamespace

import pytest
import sacrebleu

from tests.examples.scripts import (
    RECORDER,
    SMALL,
    STEPS,
    assert_same_training,
    printed_losses,
    recorded,
    run,
    started,
)

SAVED_AT, KILLED_AFTER = 5, 7


@pytest.fixture(scope="module")
def uninterrupted(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    options = [*files, *SMALL, "--processes=1", "--cpu-devices=1"]
    run(RECORDER, *options, RECORD_EXAMPLE="flax", RECORD_FOLDER=folder)
    return recorded(folder)


@pytest.fixture(scope="module")
def killed(files, tmp_path_factory):
    """A run on 2 processes x 2 devices, killed some steps after a checkpoint."""
    folder = tmp_path_factory.mktemp("killed")
    options = [*files, *SMALL, f"--checkpoints={folder / 'saved'}", f"--save-every={SAVED_AT}"]
    awaited = [folder / "0.halted", folder / "1.halted", folder / "saved" / str(SAVED_AT)]
    variables = {"RECORD_EXAMPLE": "flax", "RECORD_FOLDER": folder, "RECORD_HALT": KILLED_AFTER}
    with started(RECORDER, *options, **variables) as process:
        deadline = time.monotonic() + 600
        while not all(path.exists() for path in awaited):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGKILL)
        output, _ = process.communicate()
    assert process.returncode == -signal.SIGKILL
    processes = [recorded(folder, index) for index in range(2)]
    return SimpleNamespace(options=options, output=output, processes=processes)


def test_loss_and_gradients_on_two_processes_equal_those_on_one(killed, uninterrupted):
    assert "2 processes x 2 devices" in killed.output
    assert list(killed.processes[0]) == list(range(KILLED_AFTER + 1))
    assert_same_training(killed.processes, uninterrupted)


def test_there_are_as_many_compilations_as_shapes(killed, uninterrupted):
    assert "in 2 shapes" in killed.output
    for records in [*killed.processes, uninterrupted]:
        shapes = set()
        for record in records.values():
            shapes.add((record["batch.inputs"].shape, record["batch.targets"].shape))
            assert record["compiled"] == len(shapes)
        assert len(shapes) == 2


def test_a_killed_run_resumes_on_one_process_as_if_never_stopped(killed, uninterrupted, tmp_path):
    options = [*killed.options, "--processes=1"]
    output = run(RECORDER, *options, RECORD_EXAMPLE="flax", RECORD_FOLDER=tmp_path)
    resumed = recorded(tmp_path)
    assert f"resuming at step {SAVED_AT}" in output
    assert list(resumed) == list(range(SAVED_AT, STEPS))
    assert_same_training([resumed], uninterrupted)
    assert resumed[STEPS - 1]["compiled"] == 2


def test_one_checkpoint_gives_the_same_translations_on_1_and_2_processes(files, tmp_path):
    options = [*files, *SMALL, "--steps=150", "--max-shapes=1", f"--checkpoints={tmp_path / 'run'}"]
    options += ["--test", *files, "--width=32"]
    one = run("train_flax.py", *options, "--processes=1", f"--output={tmp_path / 'one'}")
    two = run("train_flax.py", *options, f"--output={tmp_path / 'two'}")
    assert "resuming at step 150" in two and not printed_losses(two)
    translations = (tmp_path / "one").read_text().splitlines()
    assert (tmp_path / "two").read_text().splitlines() == translations
    references = files[1].read_text().splitlines()
    score, shifted = (
        sacrebleu.corpus_bleu(lines, [references]).score
        for lines in (translations, translations[1:] + translations[:1])
    )
    assert len(translations) == 70 and score > 2 * shifted
    assert f"BLEU = {score:.2f}" in one and f"BLEU = {score:.2f}" in two


def test_it_learns_from_the_standard_library_packed():
    output = run("train_flax.py", *SMALL, "--pack", "--processes=1")
    losses = printed_losses(output)
    assert "pack plan" in output
    assert losses[STEPS - 1] < 0.9 * losses[0]
