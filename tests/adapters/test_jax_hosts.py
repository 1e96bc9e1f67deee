"""Two real processes with two CPU devices each."""

import numpy as np
import pytest

from tests.adapters import context_parallel
from tests.adapters.jax_host import LATER_KINDS, LAYOUTS, TWO_PARTS_AT_MOST, WEIGHTED_PLAN, weighted
from tests.adapters.ranks import free_ports, run_ranks
from tests.adapters.runs import KINDS, batches_of


@pytest.fixture(scope="module")
def hosts():
    return run_ranks("tests.adapters.jax_host", *free_ports(1))


def check_run(run, kind, quarters):
    plan = batches_of(kind).plan
    assert run["wrong"] == [] and run["last"] == len(plan) - 1
    own = {i for step in plan[1:] for k in quarters for i in step.shard(k, 4).indices.tolist()}
    # Of a mixture, only the first source is watched.
    assert set(run["read"]) == own & set(range(60))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_devices_hold_their_part_of_the_step_and_a_process_reads_no_other(hosts, layout):
    for host, quarters in zip(hosts, LAYOUTS[layout][2], strict=True):
        for kind in KINDS:
            check_run(host["runs"][f"{layout}/{kind}"], kind, quarters)


@pytest.mark.parametrize("kind", LATER_KINDS)
def test_chunks_changed_plans_and_further_keys_are_placed_too(hosts, kind):
    for host, quarters in zip(hosts, LAYOUTS["sequence axis"][2], strict=True):
        run = host["later kinds"][kind]
        assert run["wrong"] == [] and run["last"] == len(batches_of(kind)) - 1
        if kind != "joined":  # A loss mask without counts has every host read the whole step.
            check_run(run, kind, quarters)


def test_grain_can_sit_in_between(hosts):
    for host, quarters in zip(hosts, LAYOUTS["rows not contiguous"][2], strict=True):
        check_run(host["grain"], "bucket", quarters)


def test_a_sequence_axis_splits_tokens_but_not_per_example_values(hosts):
    pieces = hosts[0]["runs"]["sequence axis/pack"]["pieces"]
    assert pieces["targets"] == pieces["weights"] == pieces["inputs_positions"] == [2, 12]
    assert pieces["example_ids"] == pieces["label"] == [2, 5]
    assert pieces["step"] == []
    assert all("length_multiple" in host["uneven"] for host in hosts)


def test_a_jitted_step_sees_the_whole_batch(hosts):
    expected = [[b["targets"].sum(), b["targets_num_tokens"]] for b in batches_of("pack")]
    for host in hosts:
        assert host["sums"] == {"data": expected, "model spans processes": expected}


@pytest.mark.parametrize("layout", TWO_PARTS_AT_MOST)
def test_microbatches_are_the_same_on_any_mesh_and_a_process_reads_only_its_rows(hosts, layout):
    for host, quarters in zip(hosts, TWO_PARTS_AT_MOST[layout], strict=True):
        check_run(host["stacked"][layout], "schedule", quarters)


def test_counts_are_summed_and_no_process_decodes_the_examples_of_another(hosts):
    losses, counts = [], []
    for step in WEIGHTED_PLAN:
        examples = [weighted(n) for n in step.indices]
        tokens, weights = (np.concatenate([e[key][1:] for e in examples]) for key in examples[0])
        losses.append(np.average(tokens, weights=weights))
        counts.append(weights.sum())
    for rank, found in enumerate(host["summed"] for host in hosts):
        assert found["losses"] == dict.fromkeys(found["losses"], pytest.approx(losses))
        assert found["counts"] == counts
        assert found["decoded"] == sorted(
            n for s in WEIGHTED_PLAN for n in s.shard(rank, 2).indices
        )


def test_pmap_gets_an_axis_of_the_local_devices(hosts):
    batches = batches_of("pack")
    for rank, host in enumerate(hosts):
        plain, stacked = host["pmap"]
        assert plain["sums"] == stacked["sums"] == [[b["targets"].sum()] * 2 for b in batches]
        shards = [batches.with_shard(2 * rank + k, 4)[-1] for k in range(2)]
        last = {name: np.stack([shard[name] for shard in shards]) for name in shards[0]}
        assert plain["last"] == {name: array.tolist() for name, array in last.items()}
        assert stacked["last"] == {k: v[:, None].tolist() for k, v in last.items() if v.ndim > 1}


def test_the_loaders_shardings_and_specs_fit_jit_and_shard_map(hosts):
    for host in hosts:
        assert host["specs"] == pytest.approx([1] * len(batches_of("pack")))


def test_the_loss_and_its_derivative_are_the_same_with_and_without_context_parallelism(hosts):
    expected = context_parallel.on_one_device()
    assert np.abs(expected).min() > 0.1
    for host in hosts:
        assert len(host["context"]) == 4
        for layout, found in host["context"].items():
            np.testing.assert_allclose(found, expected, rtol=1e-5, err_msg=layout)


def test_the_arrays_that_a_pipeline_gives_decide_whether_a_sequence_axis_fits(hosts):
    for host in hosts:
        even, odd = host["cut"]
        assert even == [2, 8] and "splits axis 1 in 2, but 'batch[0]' has 15" in odd


@pytest.mark.parametrize(
    ("cause", "differs"),
    [
        ("order", "the fingerprint"),
        ("fixed order", "the lengths' hash"),
        ("start", "the start step"),
        ("length", "the number of steps"),
        ("features", "the features' hash"),
        ("padding", "the pad_value of 'inputs'"),
        ("many facts", "the pad_value of 'feature 9'"),
        ("data", "the data's hash by examples"),
        ("masks", "the list of masks"),
        ("microbatches", "microbatches"),
        ("state", "the start step"),
        ("change", "the fingerprint"),
    ],
)
def test_hosts_that_disagree_all_get_an_error(hosts, cause, differs):
    first, second = (host["refusals"][cause] for host in hosts)
    assert first == second
    assert f"{differs} is" in first and "on process 0 and" in first and "on process 1" in first


def test_orbax_writes_the_state_on_the_hosts_that_it_is_told_to(hosts):
    assert [host["saved"] for host in hosts] == [[3, 3]] * 2


def test_a_bad_argument_on_one_host_stops_the_other_too(hosts):
    first, second = (host["refusals"]["one failed"] for host in hosts)
    assert "1000" in second and f"Process 1 could not start its loader: {second}" in first


def test_a_mesh_within_one_process_waits_for_no_other(hosts):
    assert hosts[1]["alone"] == len(batches_of("bucket")) - 2
