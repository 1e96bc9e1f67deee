"""A source in a bucket, under each adapter's threads and under Grain's worker processes."""

import grain
import numpy as np
import pytest

import agnoload as ag
from tests.adapters.runs import assert_same
from tests.adapters.test_suite import PARALLEL, load, over
from tests.buckets.conftest import bucket, server  # noqa: F401

# ruff: noqa: F811 (the fixtures are imported)


@pytest.fixture
def run(bucket):
    """The batches from the bucket, with nothing cached, and those from a disk."""
    sizes = np.random.default_rng(0).integers(1, 4000, 200)
    local = ag.write_store(bucket / "web", ({"tokens": np.arange(n) + 70_000} for n in sizes))
    plan = ag.chunk(local.lengths, max_tokens=8192, row_length=2048, num_steps=40)
    remote = ag.open_source("s3://corpus/web", cache_limit=0)
    return ag.Batches(remote, plan), list(ag.Batches(local, plan))


def check(steps, expected, server):
    """The batches are the same bytes, and few bytes were fetched that they do not hold."""
    assert_same(steps, expected)
    assert server.bytes_of("values") < 1.25 * sum(batch["tokens"].nbytes for batch in expected)


@over({name: loader for name, loader in PARALLEL.items() if "torch" not in name})
def test_threads_give_the_local_batches_and_fetch_them_once(run, server, loader):
    batches, expected = run
    server.served.clear()
    check(loader(batches, 5), expected[5:], server)


def test_grains_workers_give_the_local_batches_and_each_fetches_only_its_steps(run, server):
    def in_workers(local, start):
        return load("grain", local, start).mp_prefetch(grain.MultiprocessingOptions(num_workers=2))

    batches, expected = run
    server.served.clear()
    check(load("jax", batches, pipeline=in_workers), expected, server)


@over({name: PARALLEL[name] for name in ("grain-threads", "tf-threads", "jax-threads")})
def test_stats_count_the_bytes_that_were_fetched(run, server, loader):
    steps = loader(run[0], 30)
    server.served.clear()
    assert len(list(steps)) == 10
    assert steps.stats()["bytes_fetched"] >= server.bytes_of("values") > 0


def test_stats_count_the_bytes_of_pytorchs_workers(run, server):
    steps = load("torch", run[0], 30, num_workers=1)
    server.served.clear()
    assert len(list(steps)) == 10
    assert steps.stats()["bytes_fetched"] >= server.bytes_of("values") > 0
