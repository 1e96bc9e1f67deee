"""The guarantees of `balance`, on seeded random batches."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import agnoload as ag


def rollouts(seed, count, mean, most):
    """Eight answers to each prompt, with log-normal lengths."""
    rng = np.random.default_rng(seed)
    logs = rng.normal(np.log(mean), 0.6, count // 8).repeat(8) + rng.normal(0, 0.45, count)
    prompts = rng.integers(60, 500, count // 8).repeat(8)
    return np.minimum(prompts + np.exp(logs).astype(int), most)


def random_case(seed):
    rng = np.random.default_rng(seed)
    count, cap = int(rng.choice([1, 3, 9, 40, 300])), int(rng.choice([1, 7, 64, 5000, 2**30]))
    low, high = [(0, 1), (0, 0.1), (0.3, 0.6), (0.5, 1), (1, 1), (0, 0)][rng.integers(6)]
    lengths = rng.integers(int(low * cap), int(high * cap) + 1, count)
    shards, groups = int(rng.choice([1, 2, 3, 8])), None
    if rng.random() < 0.5:
        groups = rng.integers(-5, count // 2, count)
        shards = min(shards, len(set(groups)))
    return lengths, {
        "row_length": cap,
        "row_multiple": shards,
        "quadratic_length": [None, 1, cap][rng.integers(3)],
        "groups": groups,
        "max_segments": [None, None, 1, 2, 5][rng.integers(5)],
    }


def best_fit_rows(lengths, cap, most):
    rows = []
    for length in sorted(lengths.tolist(), reverse=True):
        fitting = [row for row in rows if sum(row) + length <= cap and len(row) < most]
        if fitting:
            max(fitting, key=sum).append(length)
        else:
            rows.append([length])
    return len(rows)


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_the_guarantees_hold_for_any_batch(first):
    for seed in range(first, first + 50):
        lengths, options = random_case(seed)
        cap, shards, groups = (options[k] for k in ("row_length", "row_multiple", "groups"))
        most = options["max_segments"] or len(lengths)
        (step,) = plan = ag.balance(lengths, **options)
        each = step.num_rows // shards
        assert step.shape == {"tokens": (each * shards, cap)}, seed
        assert sorted(step.indices) == list(range(len(lengths))), seed
        assert np.array_equal(step.lengths["tokens"], lengths[step.indices]), seed
        assert (np.diff(step.rows) >= 0).all(), seed
        assert np.bincount(step.rows, step.lengths["tokens"]).max() <= cap, seed
        held = np.bincount(step.rows, minlength=step.num_rows)
        assert held.max() <= most, seed
        parts = [step.shard(rank, shards).indices for rank in range(shards)]
        if groups is None:
            assert np.count_nonzero(held) == min(len(lengths), step.num_rows), seed
            assert each <= -(-best_fit_rows(lengths, cap, most) // shards), seed
        else:
            assert sum(len(set(groups[part])) for part in parts) == len(set(groups)), seed
            used = np.count_nonzero(held.reshape(shards, each), axis=1)
            assert used.tolist() == [min(len(part), each) for part in parts], seed
            assert each <= max(best_fit_rows(lengths[part], cap, most) for part in parts), seed
        assert len(lengths) < shards or all(map(len, parts)), seed
        assert pickle.loads(pickle.dumps(plan))[0] == step, seed
        assert "balance plan" in str(plan.report()), seed


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("quadratic_length", [None, 24_576])
@pytest.mark.parametrize(
    ("shards", "cap", "mean", "grouped"),
    [(8, 32_768, 3640, False), (16, 16_384, 665, False), (8, 16_384, 665, True)],
)
def test_cost_is_even(seed, quadratic_length, shards, cap, mean, grouped):
    lengths = rollouts(seed, 512, mean, cap // 2)
    (step,) = ag.balance(
        lengths,
        row_length=cap,
        row_multiple=shards,
        quadratic_length=quadratic_length,
        groups=np.arange(512) // 8 if grouped else None,
    )
    sizes = step.lengths["tokens"]
    costs = np.bincount(step.rows, sizes + sizes**2 / (quadratic_length or np.inf))
    costs, ideal = costs.reshape(shards, -1), costs.sum() / shards
    assert costs.sum(1).max() <= 1.005 * ideal
    assert costs.max(0).sum() <= 1.02 * ideal
    assert costs.shape[1] <= -(-lengths.sum() // (cap * shards)) + 1


def test_a_shard_makes_up_for_an_example_that_costs_more_than_a_row_should():
    lengths = np.array([900] + [20] * 205)
    (step,) = ag.balance(lengths, row_length=1000, row_multiple=4)
    assert step.num_rows == 8
    assert np.bincount(step.rows // 2, step.lengths["tokens"]).max() <= 1.02 * lengths.sum() / 4


def test_another_process_gets_the_same_plan_whatever_the_labels_and_types():
    lengths, groups = rollouts(0, 256, 665, 8192), np.arange(256) % 32
    code = (
        "import agnoload as ag;"
        f"plan = ag.balance({lengths.tolist()}, row_length=8192, row_multiple=4,"
        f" groups={[f'prompt {99 - group}' for group in groups]});"
        "print([plan[0].indices.tolist(), plan[0].rows.tolist()], plan.fingerprint)"
    )
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    plan = ag.balance(lengths.astype(np.uint16), row_length=8192, row_multiple=4, groups=groups)
    assert printed == f"{[plan[0].indices.tolist(), plan[0].rows.tolist()]} {plan.fingerprint}\n"


@pytest.mark.parametrize("seed", range(6))
def test_batches_have_fixed_widths_and_outputs_come_back_in_order(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 33, [2, 5, 40][seed % 3])
    source = [{"ids": rng.integers(1, 99, n), "reward": float(k)} for k, n in enumerate(lengths)]
    plan = ag.balance({"ids": lengths}, row_length=32, row_multiple=3, max_segments=4)
    pieces = []
    for rank in range(3):
        (batch,) = pickle.loads(pickle.dumps(ag.Batches(source, plan, shard=(rank, 3))))
        assert (batch["ids"].shape[1], batch["reward"].shape[1]) == (32, 4)
        assert batch["ids_num_tokens"] == lengths.sum()
        for row in ag.views.microbatches(batch, len(batch["ids"])):
            pieces += ag.views.unpack(row, row["ids"])
    found = ag.views.in_dataset_order(pieces, len(source))
    assert [each.tolist() for each in found] == [each["ids"].tolist() for each in source]


def test_it_is_a_plan_like_any_other(tmp_path):
    lengths, options = [8, 8, 3, 8, 2], {"row_length": 8, "row_multiple": 2}
    plan = ag.balance(lengths, groups=[0, 0, 1, 0, 1], **options)
    assert plan[0].rows.tolist() == [0, 1, 2, 3, 4] and plan.shapes == [{"tokens": (6, 8)}]
    assert plan.kept_examples().tolist() == [0, 1, 2, 3, 4]
    assert [plan.find(example) for example in range(5)] == [[0]] * 5
    plan.save(tmp_path / "plan")
    loaded = ag.Plan.load(tmp_path / "plan")
    assert loaded == plan and list(loaded) == list(plan)
    assert str(loaded.report()) == str(plan.report())
    for step in (0, 1):
        state = json.loads(json.dumps(plan.state(step)))
        assert loaded.resume(state) == (plan, step)
    with pytest.raises(ValueError, match="groups was"):
        ag.balance(lengths, groups=[0, 1, 1, 0, 1], **options).resume(state)


@pytest.mark.parametrize("at_step", [0, 1])
@pytest.mark.parametrize("change", [{"max_tokens": 64}, {"row_multiple": 1}, {"row_length": 16}])
def test_a_new_budget_is_refused(change, at_step):
    with pytest.raises(ValueError, match="Call balance again"):
        ag.balance([3, 4, 5], row_length=8, row_multiple=2).rebudget(at_step=at_step, **change)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 9], {}, "row_length=8 .longest: example 1, 9 tokens"),
        ([3, 4], {"groups": [5, 5], "row_multiple": 2}, "fewer groups .1. than shards"),
        ([3, 4], {"groups": [1]}, "each of the 2 examples"),
        ([3, 4], {"groups": [0.5, 1.5]}, "an integer or a string"),
        ([3, 4], {"groups": [None, 1]}, "an integer or a string"),
        ([3, 4], {"row_multiple": 0}, "row_multiple"),
        ([3, 4], {"quadratic_length": 0}, "quadratic_length"),
        ([3, 4], {"max_segments": 0}, "max_segments"),
        ([], {}, "no examples"),
        ({"prompt": [3], "response": [4]}, {}, "pass their sums"),
        (ag.mix({"a": [3]}), {}, "not a mixture"),
    ],
)
def test_bad_input_is_refused(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        ag.balance(lengths, row_length=8, **options)


@pytest.mark.parametrize("form", [np.asarray, list])
@pytest.mark.parametrize(
    "masks",
    [
        {"loss_mask": bool},
        {"loss_mask": np.int64},
        {"loss_mask": np.float32},
        {"loss_mask": np.float64, "completion_mask": bool},
        {"labels": np.int32},
    ],
)
def test_every_rank_counts_the_loss_tokens_of_long_rollouts(masks, form):
    rng, lengths = np.random.default_rng(0), [1500, 900, 0, 2000, 1, 1100, 700]
    source, total, firsts = [], 0, 0
    for length in lengths:
        rollout, weights = {"tokens": rng.integers(1, 99, length)}, np.ones(length)
        for name, dtype in masks.items():
            on = rng.choice([0, 0.5, 1] if np.dtype(dtype).kind == "f" else [0, 1], length)
            on[-1:] = 1
            values = np.where(on, rollout["tokens"], -100) if name == "labels" else on
            rollout[name], weights = values.astype(dtype), weights * on
        source.append({name: form(values) for name, values in rollout.items()})
        total, firsts = total + weights.sum(), firsts + weights[:1].sum()
    before, found = pickle.dumps(source), 0
    plan = ag.balance(lengths, row_length=2048, row_multiple=2)
    for rank in range(2):
        (batch,) = ag.Batches(source, plan, shard=(rank, 2))
        assert batch["loss_mask_num_tokens"] == total
        assert batch["loss_mask_num_next_tokens"] == total - firsts
        found += batch["loss_mask"].sum()
        for values in batch.values():
            values[...] = 0
    assert found == total and pickle.dumps(source) == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kept", [0, 1])
def test_rollouts_that_are_masked_out_count_for_nothing(kept):
    source = [{"tokens": np.ones(9, int), "loss_mask": np.full(9, k < kept)} for k in range(4)]
    (batch,) = ag.Batches(source, ag.balance([9] * 4, row_length=18))
    assert batch["loss_mask_num_tokens"] == 9 * kept
    assert ag.views.next_tokens(batch).loss(np.ones(batch["tokens"].shape)) == kept


@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_a_bad_weight_in_a_long_rollout_is_refused(value):
    source = [{"tokens": np.ones(900, int), "loss_mask": np.ones(900, np.float32)} for _ in "ab"]
    source[1]["loss_mask"][450] = value
    with pytest.raises(ValueError, match="which is no weight"):
        ag.Batches(source, ag.balance([900, 900], row_length=900, row_multiple=2), shard=(0, 2))[0]


@pytest.mark.parametrize("quadratic_length", [None, 4000])
def test_rows_that_run_beside_a_long_example_take_as_long(quadratic_length):
    lengths = np.array([700] + [20] * 215)
    (step,) = ag.balance(
        lengths, row_length=1000, row_multiple=4, quadratic_length=quadratic_length
    )
    sizes = step.lengths["tokens"]
    costs = np.bincount(step.rows, sizes + sizes**2 / (quadratic_length or np.inf))
    assert costs.reshape(4, 2).max(0).sum() <= 1.02 * costs.sum() / 4


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_run_together_are_even_when_all_are_nearly_full(seed):
    lengths = rollouts(seed, 2400, 3640, 16_384)
    lengths = lengths[lengths.cumsum() <= 0.98 * 5 * 64 * 32_768]
    (step,) = ag.balance(lengths, row_length=32_768, row_multiple=64, quadratic_length=24_576)
    sizes = step.lengths["tokens"]
    costs = np.bincount(step.rows, sizes + sizes**2 / 24_576).reshape(64, 5)
    assert costs.max(0).sum() <= 1.008 * costs.sum() / 64


def test_either_view_lines_up_with_the_advantages():
    rng, lengths = np.random.default_rng(0), [9, 4, 7, 12, 5]
    source = [
        {"tokens": rng.integers(1, 99, n), "loss_mask": np.arange(n) >= 2, "advantage": n / 4}
        for n in lengths
    ]
    wanted = sum(each["advantage"] * each["tokens"][2:].sum() for each in source) / 27
    shifted = rolled = 0
    plan = ag.balance(lengths, row_length=16, row_multiple=2)
    for rank in range(2):
        (batch,) = ag.Batches(source, plan, shard=(rank, 2))
        for row in ag.views.microbatches(batch, len(batch["tokens"])):
            advantages = ag.views.per_token(row, "advantage")
            view = ag.views.shift_right(row, bos=0)
            shifted += view.loss(advantages * view.targets)
            view = ag.views.next_tokens(row)
            rolled += view.loss(np.roll(advantages, -1, 1) * view.targets)
    assert shifted == pytest.approx(wanted) and rolled == pytest.approx(wanted)


def by_rollout(data, plan, name, shards=2, **options):
    pieces = []
    for rank in range(shards):
        (batch,) = ag.Batches(data, plan, shard=(rank, shards), **options)
        pieces += ag.views.unpack(batch, batch[name])
    return [each.tolist() for each in ag.views.in_dataset_order(pieces, len(data))]


@pytest.mark.parametrize("aligned", [{}, {"gains": "response", "top": "response"}])
@pytest.mark.parametrize("answers", [[0, 5, 2, 7], [4, 4, 4, 4], [3]])
def test_values_of_the_response_are_joined_with_it(answers, aligned):
    data = [
        {
            "prompt": [9] * (k + 1),
            "response": [8] * n,
            "gains": [k + 0.5] * n,
            "top": np.full((n, 2), k + 1),
            "scores": np.arange(6.0),
        }
        for k, n in enumerate(answers)
    ]
    plan = ag.balance([k + 1 + n for k, n in enumerate(answers)], row_length=16, row_multiple=2)
    options = {"join": ["prompt", "response"], "aligned": aligned}
    wanted = [[0] * (k + 1) + [k + 0.5] * n for k, n in enumerate(answers)]
    assert by_rollout(data, plan, "gains", **options) == wanted
    wanted = [[[0, 0]] * (k + 1) + [[k + 1] * 2] * n for k, n in enumerate(answers)]
    assert by_rollout(data, plan, "top", **options) == wanted
    assert ag.Batches(data, plan, **options)[0]["scores"].shape[2:] == (6,)


def test_rollouts_of_one_length_with_values_as_trainers_hold_them():
    import torch

    rewards = [0, 1, 0, 0.25]
    data = [
        {"tokens": [5] * 4, "reward": r, "gains": [r] * 4, "old": torch.full([4], r).bfloat16()}
        for r in rewards
    ]
    plan = ag.balance([4] * 4, row_length=8, row_multiple=2)
    for name in ("gains", "old"):
        assert by_rollout(data, plan, name) == [[r] * 4 for r in rewards]
    (batch,) = ag.Batches(data, plan, aligned={"old": None})
    assert np.array_equal(batch["reward"], np.take(rewards, batch["example_ids"]))
    assert batch["old"].shape == (2, 2, 4)
    with pytest.raises(ValueError, match=r"Plan another feature by \{name: lengths\}"):
        ag.Batches([{"input_ids": [5] * 4}] * 4, plan)
