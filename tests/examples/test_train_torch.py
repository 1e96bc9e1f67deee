import pytest

from tests.examples.scripts import (
    RECORDER,
    SMALL,
    STEPS,
    assert_same_training,
    printed_losses,
    recorded,
    run,
)


@pytest.mark.parametrize("plan", [[], ["--pack"]], ids=["bucketed", "packed"])
def test_loss_and_gradients_on_two_processes_equal_those_on_one(plan, files, tmp_path_factory):
    folders = {count: tmp_path_factory.mktemp("run") for count in (1, 2)}
    for count, folder in folders.items():
        options = [*files, *SMALL, *plan, f"--processes={count}"]
        losses = printed_losses(
            run(RECORDER, *options, RECORD_EXAMPLE="torch", RECORD_FOLDER=folder)
        )
        assert losses[STEPS - 1] < 0.9 * losses[0]
    ranks = [recorded(folders[2], rank) for rank in range(2)]
    assert list(ranks[0]) == list(range(STEPS))
    assert_same_training(ranks, recorded(folders[1]))
    # With equal numbers of tokens, a mean over each rank's own would pass too.
    tokens = [[(r["batch.targets_segment_ids"] > 0).sum() for r in rank.values()] for rank in ranks]
    assert tokens[0] != tokens[1]
