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


@pytest.mark.parametrize("kind", [Sequential, Random])
def test_the_attributes_of_apex_and_megatron_lm_follow_the_batch_size(kind):
    sampler = kind(100, 0, micro_batch_size=4, data_parallel_rank=2, data_parallel_size=3)
    assert sampler.get_start_end_idx() == (8, 12) and sampler.local_minibatch_size == 4
    sampler.micro_batch_size = 5
    assert sampler.get_start_end_idx() == (10, 15) and len(next(iter(sampler))) == 5
    assert sampler.local_minibatch_times_data_parallel_size == 15
    assert sampler.micro_batch_times_data_parallel_size == 15


def test_without_carry_a_run_switches_from_apex_at_the_start_of_its_epoch():
    ranks = [Random(1000, 3 * 960, 16, rank, 4, carry=False) for rank in range(4)]
    assert (ranks[0].epoch, ranks[0].last_batch_size) == (3, 40)
    third, fourth = ({*chain(*joined(ranks))} for _ in range(2))
    assert len(third) == len(fourth) == 960 and third != fourth and max(third | fourth) > 990
    assert (ranks[0].epoch, ranks[0].consumed_samples) == (4, 5 * 960)


def test_the_epoch_is_the_one_that_an_iteration_finishes():
    sampler = Random(50, 0, 8, 0, 1)
    assert [{sampler.epoch for _ in sampler} for _ in range(3)] == [{0}, {1}, {2}]


def test_the_random_sampler_takes_megatron_lms_arguments_and_counts_as_it_does():
    class Seeded(list):
        def set_epoch(self, epoch):
            self.epoch = epoch

    dataset, place = Seeded(range(1000)), {"data_parallel_rank": 0, "data_parallel_size": 1}
    counts = {"total_samples": 1000, "consumed_samples": 2880, "micro_batch_size": 64}
    batches = list(Random(dataset, **counts, **place, data_sharding=False))
    assert len(batches) == 15 and dataset.epoch == 3
    assert list(Random(dataset=dataset, **counts, **place, data_sharding=False)) == batches
    assert list(Random(dataset, 1000, 2880, 64, 0, 1, False)) == batches
    with pytest.warns(UserWarning, match="data_sharding=True has no effect"):
        assert list(Random(dataset, 1000, 2880, 64, 0, 1, True)) == batches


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
