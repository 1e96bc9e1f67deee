from itertools import chain, islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agnoload.ports import MegatronPretrainingRandomSampler as Random
from agnoload.ports import MegatronPretrainingSampler as Sequential


def joined(samplers):
    """One iteration of all ranks, as global batches."""
    sizes = {len(sampler) for sampler in samplers}
    steps = list(zip(*samplers, strict=True))
    assert sizes == {len(steps)} and all(all(parts) for parts in steps)
    return [list(chain(*parts)) for parts in steps]


@given(
    st.sampled_from([Sequential, Random]), st.integers(5, 90), st.integers(2, 6), st.integers(1, 5)
)
def test_ranks_get_disjoint_parts_and_none_is_empty(kind, total, local, ranks):
    batches = joined([kind(total, 0, local, rank, ranks, False) for rank in range(ranks)])
    assert sorted(chain(*batches)) == list(range(total))
    assert all(len(batch) == local * ranks for batch in batches[:-2])


@pytest.mark.parametrize("kind", [Sequential, Random])
def test_consumed_samples_resume_on_another_world_size(kind):
    before = list(chain(*joined([kind(100, 0, 2, rank, 8) for rank in range(8)])))
    after = list(chain(*joined([kind(100, 48, 4, rank, 6) for rank in range(6)])))
    assert len(set(before)) == 96 and after == before[48:]


def test_the_random_sampler_moves_on_and_carries_the_remainder():
    sampler = Random(50, 0, 8, 0, 1)
    samples = [sample for _ in range(3) for batch in sampler for sample in batch]
    assert sampler.consumed_samples == len(samples) == 144
    assert sorted(samples[:50]) == sorted(samples[50:100]) == list(range(50))
    assert samples[:50] != samples[50:100]
    assert next(iter(Random(50, 96, 8, 0, 1))) == samples[96:104]


def test_the_batch_size_may_change_during_an_iteration():
    sampler = Sequential(20, 0, 2, 1, 2)
    batches = iter(sampler)
    assert next(batches) == [2, 3]
    sampler.local_minibatch_size = 4
    assert list(islice(batches, 9)) == [[8, 9, 10, 11], [16, 17, 18, 19]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((10, 11, 1, 0, 2), "past total_samples"),
        ((10, 0, 1, 2, 2), "data_parallel_rank=2"),
        ((10, 0, 8, 0, 2), "more than total_samples"),
        ((9, 0, 1, 0, 2, False), "ranks with none"),
    ],
)
def test_what_cannot_work_is_refused_when_built(arguments, message):
    with pytest.raises(ValueError, match=message):
        Sequential(*arguments)
