"""Splitting one batch of rollouts over ranks and into microbatches, beside verl. By CPU time."""

import importlib.util
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import agnoload as ag
from benchmarks.setting import show

QUADRATIC_LENGTH = 24_576  # verl has this built in.
BATCHES = 10
# Rollouts, ranks, the cap on tokens, the median answer, and whether groups stay together.
CASES = [
    (512, 32, 16_384, 665, False),
    (512, 8, 32_768, 3640, False),
    (8192, 256, 32_768, 3640, False),
    (512, 8, 16_384, 665, True),
    (8192, 64, 16_384, 665, True),
]


def load_verl():
    """verl's `seqlen_balancing` alone, without the rest of verl, which only moves tensors."""
    package = importlib.util.find_spec("verl")
    if package is None:
        raise SystemExit("verl is not installed. Run this through `make benchmark`.")
    path = Path(package.origin).parent / "utils" / "seqlen_balancing.py"
    spec = importlib.util.spec_from_file_location("seqlen_balancing", path)
    module = importlib.util.module_from_spec(spec)
    unused = SimpleNamespace(
        DataProto=object,
        get_device_name=None,
        tensordict_utils=SimpleNamespace(index_select_tensor_dict=lambda batch, rows: None),
    )
    names = ["verl", "verl.protocol", "verl.utils", "verl.utils.device"]
    with mock.patch.dict(sys.modules, dict.fromkeys(names, unused)):
        spec.loader.exec_module(module)
    return module


def rollout_lengths(rng, count, cap, median):
    """Eight answers to each prompt, with log-normal lengths."""
    logs = rng.normal(np.log(median), 0.6, count // 8).repeat(8) + rng.normal(0, 0.45, count)
    prompts = rng.integers(60, 500, count // 8).repeat(8)
    return np.minimum(prompts + np.exp(logs).astype(int), cap // 2)


def plan_of(lengths, ranks, cap, groups):
    return ag.balance(
        lengths,
        row_length=cap,
        row_multiple=ranks,
        quadratic_length=QUADRATIC_LENGTH,
        groups=groups,
    )


def our_step(*batch):
    return plan_of(*batch)[0]


def our_rows(lengths, ranks, cap, groups):
    step = our_step(lengths, ranks, cap, groups)
    return np.split(step.lengths["tokens"], step.rows.searchsorted(np.arange(1, step.num_rows)))


def verl_as_trained(verl, lengths, ranks, groups):
    """The split that verl's trainer makes: equally many rollouts, or groups, on every rank."""
    if groups is not None:
        return verl.get_group_balanced_partitions(lengths.tolist(), groups.tolist(), ranks)
    workloads = verl.calculate_workload(torch.as_tensor(lengths)).tolist()
    return verl.get_seqlen_balanced_partitions(workloads, ranks, equal_size=True)


def verl_any_number(verl, lengths, ranks, groups):
    """The same search, free to give a rank any number, as `balance` is."""
    workloads = verl.calculate_workload(torch.as_tensor(lengths)).numpy()
    if groups is None:
        return verl.get_seqlen_balanced_partitions(workloads.tolist(), ranks, equal_size=False)
    totals = np.bincount(groups, workloads).astype(int).tolist()
    parts = verl.get_seqlen_balanced_partitions(totals, ranks, equal_size=False)
    rank_of = np.empty(len(totals), int)
    for rank, part in enumerate(parts):
        rank_of[part] = rank
    rank_of = rank_of[groups]
    return np.split(rank_of.argsort(kind="stable"), np.bincount(rank_of).cumsum()[:-1])


def verl_microbatches(verl, lengths, cap, fewest=None):
    offsets = torch.as_tensor(np.append(0, lengths.cumsum()))
    batch = {"input_ids": SimpleNamespace(is_nested=True, offsets=lambda: offsets)}
    rows = verl.rearrange_micro_batches(batch, cap, min_num_micro_batch=fewest)[1]
    return [lengths[row] for row in rows]


def verl_one_rank(verl, lengths, ranks, cap, groups):
    return verl_microbatches(verl, lengths[verl_as_trained(verl, lengths, ranks, groups)[0]], cap)


def verl_rows(verl, split, lengths, ranks, cap, groups):
    """All ranks' microbatches. The loop stands for the all-reduce that makes them equally many."""
    parts, fewest = split(verl, lengths, ranks, groups), None
    while True:
        by_rank = [verl_microbatches(verl, lengths[part], cap, fewest) for part in parts]
        fewest = max(map(len, by_rank))
        if fewest == min(map(len, by_rank)):
            return [row for rows in by_rank for row in rows]


def quality(rows, ranks, cap):
    costs = np.array([(row + row**2 / QUADRATIC_LENGTH).sum() for row in rows]).reshape(ranks, -1)
    ideal, over = costs.sum() / ranks, sum(row.sum() > cap for row in rows)
    return costs.sum(1).max() / ideal - 1, costs.max(0).sum() / ideal - 1, costs.shape[1], over


def milliseconds(setting, works, *arguments):
    """The median CPU time of each of `works`, which take turns."""
    times = [[] for _ in works]
    for _ in range(setting.runs):
        for work, own in zip(works, times, strict=True):
            start = time.process_time()
            work(*arguments)
            own.append(time.process_time() - start)
    return [1000 * statistics.median(own) for own in times]


def one_ranks_arrays(rollouts, ranks, cap, groups):
    lengths = [len(rollout["tokens"]) for rollout in rollouts]
    return ag.Batches(rollouts, plan_of(lengths, ranks, cap, groups), shard=(0, ranks))[0]


def rollouts_of(rng, lengths, mask_type):
    """A rank reads every mask but few tokens, so those share memory, to keep this small."""
    tokens, advantages = rng.integers(1, 32_000, 2**22), rng.random(2**22, np.float32)
    mask, starts = rng.random(2**22) < 0.9, rng.integers(0, 2**22 - lengths.max(), len(lengths))
    return [
        {
            "tokens": tokens[own],
            "loss_mask": mask[own].astype(mask_type),
            "advantages": advantages[own],
        }
        for own in map(slice, starts, starts + lengths)
    ]


def run(setting):
    verl = load_verl()
    planners = [our_step, partial(verl_one_rank, verl)]
    for count, ranks, cap, median, grouped in CASES:
        rng, groups = np.random.default_rng(0), np.arange(count) // 8 if grouped else None
        batches = [
            (rollout_lengths(rng, count, cap, median), ranks, cap, groups)
            for _ in range(setting.scaled(BATCHES))
        ]
        label = f"{count} rollouts{' in groups' * grouped}, {ranks} ranks"
        times = np.mean([milliseconds(setting, planners, *batch) for batch in batches], axis=0)
        show(f"{label}, planning", "agnoload {:.1f} ms, verl {:.1f} ms".format(*times))
        splitters = {"agnoload": our_rows, "verl": partial(verl_rows, verl, verl_as_trained)}
        if count <= 512:  # It is too slow for the larger batches.
            splitters["verl, any number"] = partial(verl_rows, verl, verl_any_number)
        for name, all_rows in splitters.items():
            figures = [quality(all_rows(*batch), ranks, cap) for batch in batches]
            slowest, lockstep, each, over = np.mean(figures, axis=0)
            show(
                f"{label}, {name}",
                f"slowest rank +{slowest:.2%}, in lockstep +{lockstep:.2%}, {each:.1f} "
                f"microbatches a rank, {over:.1f} over the cap",
            )
        for mask_type in (bool, np.int64, np.float32):
            rollouts = rollouts_of(rng, batches[0][0], mask_type)
            (took,) = milliseconds(setting, [one_ranks_arrays], rollouts, ranks, cap, groups)
            masks = f"masks of {np.dtype(mask_type)}"
            show(f"{label}, from a list to one rank's arrays, {masks}", f"{took:.0f} ms")
