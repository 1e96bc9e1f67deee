"""Two replicas: in one process under MirroredStrategy, in two under MultiWorkerMirroredStrategy."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.adapters.ranks import ROOT, run_ranks
from tests.adapters.runs import KINDS, batches_of

# TensorFlow's server always listens on every interface, so it gets a network with only loopback.
PRIVATE_NETWORK = ["unshare", "--map-root-user", "--net"]


@pytest.fixture(scope="module")
def mirrored():
    return run_ranks("tests.adapters.tf_worker", count=1)


@pytest.fixture(scope="module")
def multi_worker(tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run([*PRIVATE_NETWORK, "true"]).returncode:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("without network namespaces, TensorFlow's server cannot be kept to loopback")
    result = tmp_path_factory.mktemp("workers") / "result.json"
    command = [*PRIVATE_NETWORK, sys.executable, "-m", "tests.adapters.tf_cluster", result]
    subprocess.run(command, cwd=ROOT, check=True)
    return json.loads(result.read_text())


@pytest.fixture(params=["mirrored", "multi_worker"])
def workers(request):
    return request.getfixturevalue(request.param)


def check_run(runs, kind, start):
    batches = batches_of(kind)
    shards = [batches.with_shard(index, 2)[start:] for index in range(2)]
    expected = [
        [{name: array.tolist() for name, array in batch.items()} for batch in step]
        for step in zip(*shards, strict=True)
    ]
    steps = zip(*(run["seen"] for run in runs), strict=True)
    assert [[replica for worker in step for replica in worker] for step in steps] == expected
    for index, run in enumerate(runs):
        assert run["totals"] == [step.num_examples for step in batches.plan[start:]]
        assert run["cardinality"] == len(batches) - start
        own = [step.shard(index, len(runs)).indices.tolist() for step in batches.plan[start:]]
        # Of a mixture, only the first source is watched.
        assert set(run["read"]) == set().union(*own) & set(range(60))


@pytest.mark.parametrize("kind", KINDS)
def test_replicas_share_each_step_and_see_every_example_once(workers, kind):
    check_run([worker[kind] for worker in workers], kind, 0)


def check_routes(routes, working):
    """The routes in `working` give these shards, and all others an error with the fix."""
    for name, found in routes.items():
        if name in working:
            batches = batches_of("bucket", shard=working[name])
            assert found == [batch["example_ids"].tolist() for batch in batches], name
        else:
            assert "distributed_loader" in found, name


def test_on_one_worker_the_plain_loader_is_split_by_rows_or_refused(mirrored):
    check_routes(mirrored[0]["by hand"], {"split rows": (0, 1), "split own rows": (0, 2)})


def test_on_two_workers_the_plain_loader_gives_each_its_own_shard_or_is_refused(multi_worker):
    for rank, worker in enumerate(multi_worker):
        check_routes(worker["by hand"], {"deal own": (rank, 2)})


def test_workers_that_disagree_all_get_an_error(multi_worker):
    for worker in multi_worker:
        for cause, error in worker["refusals"].items():
            assert cause in error


def test_a_pass_after_a_finished_one_is_whole(workers):
    assert all(worker["passes"] == [3, 10, 13] for worker in workers)


def test_the_end_is_a_start(workers):
    check_run([worker["ended"] for worker in workers], "bucket", len(batches_of("bucket")))


def test_a_resume_from_a_checkpoint_is_exact(workers):
    check_run([worker["resumed"] for worker in workers], "bucket", 3)


@pytest.mark.parametrize("route", ["fit", "plain fit"])
def test_keras_makes_one_update_a_step_from_where_it_resumes(mirrored, route):
    steps = batches_of("bucket").plan[2:]
    left = {index for step in steps for index in step.indices.tolist()}
    updates, visits = mirrored[0][route]
    assert updates == len(steps)
    assert visits == [index in left for index in range(60)]
