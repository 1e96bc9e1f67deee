"""A remote source is asked early for what this process reads, once, and for nothing else."""

import multiprocessing
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import agnoload as ag
from agnoload.core.source import Cost, Wrapper
from tests.buckets.conftest import bucket, server  # noqa: F401

LENGTHS = np.random.default_rng(0).integers(1, 60, 400)
EXAMPLES = [{"tokens": np.arange(n), "mask": np.ones(n, bool)} for n in LENGTHS]


class Recorder(Wrapper):
    """A store that calls itself remote, and lists the spans that are hinted and read."""

    def __init__(self, store):
        super().__init__(store)
        self.cost, self.hinted, self.fetched = Cost.NETWORK, [], []

    def find_fields(self):
        return self.inner.fields

    def prefetch(self, ids, spans):
        self.hinted += self.spans_in(ids, spans)

    def read(self, ids, spans):
        self.fetched += self.spans_in(ids, spans)
        return self.inner.read(ids, spans)

    def spans_in(self, ids, spans):
        whole = np.zeros_like(ids), LENGTHS[ids]
        return [(f, *e) for f, span in spans.items() for e in zip(ids, *span or whole, strict=True)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return ag.write_store(tmp_path_factory.mktemp("s") / "s", EXAMPLES, aligned={"mask": "tokens"})


PLAN = ag.chunk(LENGTHS, max_tokens=64, row_length=16, row_multiple=2)


def own_ranges(numbers):
    steps = (PLAN[number].shard(1, 2) for number in numbers)
    spans = (zip(s.indices, s.starts["tokens"], s.lengths["tokens"], strict=True) for s in steps)
    return [("tokens", *span) for each in spans for span in each]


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


def test_other_hosts_masks_are_not_fetched(store):
    source = Recorder(store)
    batches = ag.Batches(source, PLAN, shard=(1, 2), loss_mask="mask")
    source.hinted.clear(), source.fetched.clear()
    list(batches)
    assert Counter(source.hinted) == Counter(source.fetched)
    tokens = Counter()
    for feature, _, _, length in source.fetched:
        tokens[feature] += length
    assert tokens["mask"] == tokens["tokens"] < LENGTHS.sum()
    assert "loss_mask_num_tokens" in batches.schema.missing_counts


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
