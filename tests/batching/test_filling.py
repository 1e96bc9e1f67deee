"""The short ways of filling a batch, against a plain loop."""

import numpy as np
import pytest

import agnoload as ag


def filled_by_loop(examples, step, pad):
    tokens = np.full(step.shape["tokens"], pad)
    segments, positions = np.zeros((2, *tokens.shape), int)
    for index, row in zip(step.indices, step.rows, strict=True):
        values, first = examples[index]["tokens"], np.count_nonzero(segments[row])
        slots = row, slice(first, first + len(values))
        tokens[slots], positions[slots] = values, np.arange(len(values))
        segments[slots] = segments[row].max() + 1
    return {"tokens": tokens, "tokens_segment_ids": segments, "tokens_positions": positions}


@pytest.mark.parametrize("width", [1, 128, 129, 5000])
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("pad", [0, -1])
@pytest.mark.parametrize("packed", [False, True])
def test_every_slot_is_as_a_loop_would_fill_it(width, count, pad, packed, tmp_path):
    rng = np.random.default_rng(0)
    lengths = [1, *rng.integers(1, width + 1, count - 1)]
    # Zero bytes and spaces, which a copy that took rows for text would strip.
    examples = [{"tokens": rng.choice([0, 1, 32, 256, 8224], n)} for n in lengths]
    options = {"max_tokens": 4 * width, "row_multiple": 4}
    if packed:
        plan = ag.pack(lengths, row_length=width, **options)
    else:
        plan = ag.bucket(lengths, length_multiple=width, **options)
    for source in (examples, ag.write_store(tmp_path / "store", examples)):
        for step, batch in zip(plan, ag.Batches(source, plan, pad_value=pad), strict=True):
            for name, expected in filled_by_loop(examples, step, pad).items():
                assert batch[name].dtype == np.int32
                assert np.array_equal(batch[name], expected), name


@pytest.mark.parametrize("planner", [ag.bucket, ag.pack])
def test_changing_a_batch_changes_no_other(planner):
    examples = [{"tokens": np.arange(1, 9, dtype=np.int32)} for _ in range(8)]
    options = {"row_length": 16} if planner is ag.pack else {}
    batches = ag.Batches(examples, planner([8] * 8, max_tokens=32, **options))
    before = [{name: array.copy() for name, array in batch.items()} for batch in batches]
    for batch in batches:
        for array in batch.values():
            array[...] = 99
    np.testing.assert_equal(list(batches), before)


@pytest.mark.parametrize("pad", [0, -1])
def test_hundreds_of_entries_are_as_a_loop_would_fill_them(pad, tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 200, 600)
    examples = [{"tokens": rng.choice([0, 1, 32, 256, 8224], n)} for n in lengths]
    plan = ag.pack(lengths, row_length=1024, max_tokens=24 * 1024)
    batches = ag.Batches(ag.write_store(tmp_path / "store", examples), plan, pad_value=pad)
    for step, batch in zip(plan, batches, strict=True):
        for name, expected in filled_by_loop(examples, step, pad).items():
            assert np.array_equal(batch[name], expected), name


def test_a_source_may_give_a_step_only_empty_examples_of_a_feature_with_frames():
    sources = {
        "empty": [{"tokens": [], "frames": []}, {"tokens": [4], "frames": [[5.0, 6.0]]}],
        "full": [{"tokens": [1], "frames": [[2.0, 3.0]]}] * 300,
    }
    lengths = {name: [len(e["tokens"]) for e in source] for name, source in sources.items()}
    plan = ag.bucket(ag.mix(lengths, by="examples"), max_tokens=150, shuffle=False)
    batches = ag.Batches(sources, plan, aligned={"frames": "tokens"})
    seen = {}
    for batch in batches:
        seen |= zip(batch["example_ids"].tolist(), batch["frames"].tolist(), strict=True)
    assert (seen[0], seen[1], seen[2]) == ([[0, 0]], [[5, 6]], [[2, 3]])
