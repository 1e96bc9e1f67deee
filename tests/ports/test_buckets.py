from collections import defaultdict

import numpy as np
import pytest

from agnoload.ports import bucket_by_sequence_length, tensor2tensor, tensor2tensor_scheme
from tests.plans import assert_once_an_epoch, assert_sound, ids, sentence_pairs

BOUNDARIES = [*range(8, 21), 22, 24, 26, 28, 30, 33, 36, 39, 42, 46, 50, 55, 60, 66, 72, 79, 86]
BOUNDARIES += [94, 103, 113, 124, 136, 149, 163, 179, 196, 215, 236]
ROWS = [420, 420, 315, 315, 315, 315, 252, 252, 252, 210, 210, 210, 180, 180, 140, 140, 140, 126]
ROWS += [105, 105, 105, 90, 84, 70, 70, 63, 60, 45, 45, 45, 42, 36, 36, 30, 30, 21, 21, 21, 20]
ROWS += [18, 15, 15]


def test_the_scheme_is_tensor2tensors():
    assert tensor2tensor_scheme(batch_size=4096, max_length=256) == (BOUNDARIES, ROWS)
    boundaries, rows = tensor2tensor_scheme(batch_size=8192, max_length=256, length_multiplier=2)
    assert (boundaries, rows) == ([2 * n for n in BOUNDARIES], ROWS)
    assert tensor2tensor_scheme(batch_size=100) == tensor2tensor_scheme(
        batch_size=100, max_length=100
    )


def test_a_tensor2tensor_plan_has_its_batch_sizes_and_keeps_its_examples():
    lengths = sentence_pairs(5000, longest=400)
    lengths["inputs"][:3] = 255, 256, 257
    longest = np.maximum(*lengths.values())
    plan = tensor2tensor(lengths, max_length=256, min_length=5, shard_multiplier=2)
    assert_sound(plan, lengths)
    assert np.array_equal(np.sort(ids(plan)), np.flatnonzero((longest >= 5) & (longest <= 256)))
    assert plan.report().too_long == (longest > 256).sum()
    for step in plan:
        (bucket,) = set(np.searchsorted(BOUNDARIES, longest[step.indices], "right"))
        assert step.shape["targets"] == (2 * ROWS[bucket], [*BOUNDARIES, 257][bucket] - 1)


def test_buckets_and_shapes_are_those_of_tf_data():
    import tensorflow as tf

    lengths, boundaries, sizes = sentence_pairs(600)["inputs"], [10, 25, 121], [16, 8, 4, 2]
    theirs, steps = defaultdict(list), 0
    examples = tf.data.Dataset.from_tensor_slices((np.arange(600), lengths))
    for batch in examples.map(lambda k, n: tf.fill([n], k)).bucket_by_sequence_length(
        lambda tokens: tf.shape(tokens)[0], boundaries, sizes, pad_to_bucket_boundary=True
    ):
        theirs[batch.shape[1]].append(batch[:, 0].numpy().tolist())
        steps += 1
    plan = bucket_by_sequence_length(
        lengths, bucket_boundaries=boundaries, bucket_batch_sizes=sizes, shuffle=False
    )
    assert len(plan) == steps
    assert_once_an_epoch(plan, 600, 1)
    for width, batches in theirs.items():
        ours = [step for step in plan if step.shape["tokens"] == (len(batches[0]), width)]
        # Only the last two differ: they share their examples rather than leave a runt.
        assert [step.indices.tolist() for step in ours[:-2]] == batches[:-2]
        assert sorted(ids(ours[-2:])) == batches[-2] + batches[-1]


@pytest.mark.parametrize(
    ("boundaries", "sizes", "message"),
    [([9, 4], [2, 2, 2], "do not rise"), ([4], [2], "2 buckets"), ([4], [2, 3], "batch size 3")],
)
def test_bad_buckets_are_refused(boundaries, sizes, message):
    with pytest.raises(ValueError, match=message):
        bucket_by_sequence_length(
            [1], bucket_boundaries=boundaries, bucket_batch_sizes=sizes, row_multiple=2
        )
