"""A remote source is asked early for what this process reads, once, and for nothing else."""

import multiprocessing
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import agnoload as ag
from tests.buckets.conftest import bucket, server  # noqa: F401

LENGTHS = np.random.default_rng(0).integers(1, 60, 400)
EXAMPLES = [{"tokens": np.arange(n), "mask": np.ones(n, bool)} for n in LENGTHS]


class Recorder:
    """A store that calls itself remote, and lists the ranges that are hinted and read."""

    is_remote = True

    def __init__(self, store):
        self.store, self.hinted, self.fetched = store, [], []
        self.lengths, self.aligned, self.sample = store.lengths, store.aligned, store.sample

    def __len__(self):
        return len(self.store)

    def __getitem__(self, index):
        raise AssertionError("A whole example was read.")

    def will_read_ranges(self, *arguments):
        self.hinted += self.listed(*arguments)

    def read_ranges(self, *arguments):
        self.fetched += self.listed(*arguments)
        return self.store.read_ranges(*arguments)

    @staticmethod
    def listed(indices, starts, lengths, features):
        return [(f, *e) for f in features for e in zip(indices, starts[f], lengths[f], strict=True)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return ag.write_store(tmp_path_factory.mktemp("s") / "s", EXAMPLES, aligned={"mask": "tokens"})


PLAN = ag.chunk(LENGTHS, max_tokens=64, row_length=16, row_multiple=2)


def own_ranges(numbers):
    steps = (PLAN[number].shard(1, 2) for number in numbers)
    return [r for s in steps for r in Recorder.listed(s.indices, s.starts, s.lengths, ["tokens"])]


@pytest.mark.parametrize(("first", "workers"), [(0, 1), (5, 4), (1, 16)])
def test_a_worker_hints_exactly_the_steps_that_it_goes_on_to_read(store, first, workers):
    source = Recorder(store)
    batches = ag.Batches(source, PLAN, shard=(1, 2), features=["tokens"])
    plain = ag.Batches(store, PLAN, shard=(1, 2), features=["tokens"])
    numbers = range(first, len(PLAN), workers)
    for count, number in enumerate(numbers):
        np.testing.assert_equal(batches[number], plain[number])
        if count == 7:
            assert source.hinted == own_ranges(numbers[: 8 + 32])
    assert source.hinted == source.fetched == own_ranges(numbers)
    batches[first]
    assert source.hinted == own_ranges([*numbers, first])


def test_threads_hint_each_step_once(store):
    source = Recorder(store)
    batches = ag.Batches(source, PLAN, shard=(1, 2), features=["tokens"])
    with ThreadPoolExecutor(4) as pool:
        for first in range(0, len(PLAN), 8):
            list(pool.map(batches.__getitem__, range(first, min(first + 8, len(PLAN)))[::-1]))
    assert (
        Counter(source.hinted) == Counter(source.fetched) == Counter(own_ranges(range(len(PLAN))))
    )


def test_looking_at_steps_here_and_there_hints_little(store):
    source = Recorder(store)
    batches = ag.Batches(source, PLAN, shard=(1, 2), features=["tokens"])
    for number in np.random.default_rng(0).choice(len(PLAN), 12, replace=False):
        batches[number]
    assert len(source.hinted) <= 2 * len(source.fetched)


@pytest.mark.parametrize("counts", [None, False])
def test_other_hosts_masks_are_fetched_only_for_counts_and_with_a_warning(store, counts, recwarn):
    source = Recorder(store)
    batches = ag.Batches(source, PLAN, shard=(1, 2), loss_mask="mask", loss_counts=counts)
    source.hinted.clear(), source.fetched.clear()
    list(batches)
    assert Counter(source.hinted) == Counter(source.fetched)
    tokens = Counter()
    for feature, _, _, length in source.fetched:
        tokens[feature] += length
    assert tokens["mask"] == (LENGTHS.sum() if counts is None else tokens["tokens"])
    assert any("loss_counts=False" in str(each.message) for each in recwarn) == (counts is None)


def read_every_third(batches, first):
    for number in range(first, len(batches), 3):
        batches[number]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_worker_processes_fetch_each_token_of_their_host_once(server, bucket):  # noqa: F811
    ag.write_store(bucket / "web", EXAMPLES, aligned={"mask": "tokens"})
    source = ag.open_source("s3://corpus/web", cache_limit=0)
    plan = ag.chunk(source.lengths, max_tokens=256, row_length=64, row_multiple=2)
    batches = ag.Batches(source, plan, shard=(1, 2), features=["tokens"])
    batches[0]  # The workers inherit this history, and must not go by it.
    server.served.clear()
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=read_every_third, args=(batches, k)) for k in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 3
    own = sum(step.shard(1, 2).lengths["tokens"].sum() for step in plan)
    assert server.bytes_of("values") == own  # The tokens fit one byte each.
