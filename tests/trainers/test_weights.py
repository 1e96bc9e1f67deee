"""Loss weights, and counts that no rank knows ahead, give the loss of one example at a time."""

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from torch.nn.functional import cross_entropy

import agnoload as ag
from agnoload import views
from agnoload.adapters import torchdata
from agnoload.adapters.model_check import check_model
from agnoload.adapters.torch import loader
from agnoload.adapters.transformers import TokenBudgetMixin, Trainer
from tests.trainers.bigram import loss_share, make_model
from tests.trainers.ranks import LENGTHS, SOURCE, run_scenarios, weights
from tests.trainers.test_mixin import tokenizer
from tests.trainers.tiny import (
    PAIR_LENGTHS,
    PAIRS,
    RATE,
    arguments,
    descend,
    model_of,
    next_token_losses,
    target_losses,
    trainer_of,
)


def mask_of(n, length):
    """A few examples have no fractions, and the weights of a step add up to less than 1."""
    return (
        np.float32(np.arange(length) > 0)
        if n == 7
        else np.float32((np.arange(length) + n) % 3 + (np.arange(length) == length - 1)) / 1024
    )


WEIGHTED = [{**each, "loss_mask": mask_of(n, LENGTHS[n])} for n, each in enumerate(SOURCE)]
PADDED = ag.bucket(LENGTHS, max_tokens=256, max_shapes=1, row_multiple=8)
PACKED = ag.pack(LENGTHS, max_tokens=256, row_length=32, row_multiple=8)
LLAMA = "LlamaForCausalLM"


def weighted_mean(model, examples, losses=next_token_losses):
    found = [losses(model, each) for each in examples]
    masks = [torch.tensor(e["loss_mask"][-len(f) :]) for e, f in zip(examples, found, strict=True)]
    return (torch.cat(found) * torch.cat(masks)).sum() / torch.cat(masks).sum()


def descended(name, steps, source=WEIGHTED, losses=next_token_losses):
    model = model_of(name)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for ids in steps:
        optimizer.zero_grad()
        weighted_mean(model, [source[n] for n in ids], losses).backward()
        optimizer.step()
    return model


class TakesTheCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        (PADDED, {}),
        (PACKED, {"kind": TakesTheCount}),
        (PACKED, {"options": {"transform": views.hf_padding_free}}),
    ],
)
def test_the_trainer_trains_on_the_weighted_mean(tmp_path, plan, options):
    batches = ag.Batches(WEIGHTED, plan)
    trainer = trainer_of(tmp_path, model_of(LLAMA), batches, parts=4, **options)
    trainer.train()
    model = descended(LLAMA, [step.indices for step in plan])
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=3e-6)
    expected = weighted_mean(model, WEIGHTED).item()
    assert trainer.evaluate(batches)["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_the_targets_of_an_encoder_decoder_model_have_weights_too(tmp_path):
    name = "T5ForConditionalGeneration"
    source = [{**e, "loss_mask": 1 / np.arange(1, len(e["targets"]) + 1)} for e in PAIRS]
    plan = ag.bucket(PAIR_LENGTHS, max_tokens=256, max_shapes=1, row_multiple=8)
    trainer = trainer_of(tmp_path, model_of(name), ag.Batches(source, plan), parts=2)
    trainer.train()
    model = descended(name, [step.indices for step in plan], source, target_losses)
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=3e-6, rtol=1e-4)


class Squared(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss**2, outputs) if return_outputs else outputs.loss**2


@pytest.mark.parametrize("options", [{"kind": Squared}, {"label_smoothing_factor": 0.1}])
def test_a_loss_to_which_weights_cannot_be_applied_is_refused(tmp_path, options):
    batches, unchecked = ag.Batches(WEIGHTED, PADDED), {"check_model": False}
    with pytest.raises(ValueError, match="weights other than 0 and 1, which cannot be applied"):
        trainer_of(tmp_path, model_of(LLAMA), batches, options=unchecked, **options).train()


def test_a_mask_of_unknown_role_is_refused_even_under_a_transform(tmp_path):
    batches = ag.Batches([{**e, "my_mask": e["tokens"] > 3} for e in SOURCE], PADDED)
    options = {"transform": lambda batch: {"input_ids": batch["tokens"], "labels": batch["tokens"]}}
    options["check_model"] = False
    with pytest.raises(ValueError, match="loss_mask='my_mask'"):
        trainer_of(tmp_path, model_of(LLAMA), batches, options=options).train()


@pytest.mark.parametrize("name", ["plain", "SFT"])
def test_the_mixin_applies_a_column_that_the_collator_never_sees(tmp_path, name):
    class Budgeted(TokenBudgetMixin, trl.SFTTrainer if name == "SFT" else transformers.Trainer):
        def get_batch_samples(self, iterator, count, device):
            parts = [part for _, part in zip(range(count), iterator, strict=False)]
            steps.append([entry.example for part in parts for entry in part.entries])
            return super().get_batch_samples(iter(parts), count, device)

    rows = [{"input_ids": e["tokens"], "loss_mask": e["loss_mask"]} for e in WEIGHTED]
    data, steps = datasets.Dataset.from_list(rows), []
    changes = {"gradient_accumulation_steps": 2, "bf16": False}
    if name == "SFT":
        options = {"args": arguments(tmp_path, trl.SFTConfig, **changes)}
    else:
        collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
        options = {"args": arguments(tmp_path, **changes), "data_collator": collator}
    options |= {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
    trainer = Budgeted(model=model_of(LLAMA), max_tokens=96, **options)
    trainer.train()
    model = descended(LLAMA, filter(None, steps))
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=3e-6)
    expected = weighted_mean(model, WEIGHTED).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("packs", [False, True])
def test_rows_that_another_tool_packed_train_as_their_examples(tmp_path, packs):
    pairs = [[SOURCE[n]["tokens"], SOURCE[n + 1]["tokens"]] for n in range(0, 40, 2)]
    source = [
        {"input_ids": np.concatenate(pair), "position_ids": np.r_[: len(pair[0]), : len(pair[1])]}
        for pair in pairs
    ]
    lengths = {"input_ids": [len(each["input_ids"]) for each in source]}
    options = {"max_tokens": 256, "row_multiple": 2}
    plan = ag.pack(lengths, row_length=64, **options) if packs else ag.bucket(lengths, **options)
    batches = ag.Batches(source, plan)
    trainer = trainer_of(tmp_path, model_of(LLAMA), batches, parts=2)
    trainer.train()
    steps = [[*(2 * step.indices), *(2 * step.indices + 1)] for step in plan]
    model = descend(model_of(LLAMA), steps, next_token_losses)
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=3e-6)
    labels = trainer.predict(batches).label_ids
    assert [row[row >= 0].tolist() for row in labels] == [[*a[1:], *b[1:]] for a, b in pairs]

    def loss(model, batch, **changes):
        return model(**{**views.hf_packed(batch), **changes}).loss

    check_model(model, loss, batches)
    with pytest.raises(ValueError, match="see each other"):
        check_model(model, lambda *both: loss(*both, position_ids=None), batches)


def decoded(plan, seen=None, **options):
    """Batches whose masks only the rank that decodes an example can know."""

    def decode(line, rng):
        if seen is not None:
            seen.append(line["n"])
        return WEIGHTED[line["n"]]

    return ag.Batches([{"n": n} for n in range(len(SOURCE))], plan, augment=decode, **options)


def loaders(folder):
    from accelerate import Accelerator

    model, rank, seen, found = make_model(), dist.get_rank(), [], {}
    watched = decoded(PACKED, seen)
    for name, steps in {
        "plain": loader(watched, group="world"),
        "workers": loader(decoded(PACKED), group="world", num_workers=1, persistent_workers=True),
        "torchdata": torchdata.loader(decoded(PACKED, shard=(rank, 2))),
        "accelerate": Accelerator(cpu=True).prepare(loader(decoded(PACKED), group="world")),
    }.items():
        if rank == 0:
            next(iter(steps))  # One rank looks at a batch before the loop.
        found[name] = []
        for batch in (batch for _ in range(2) for batch in steps):
            loss = loss_share(model, batch).detach()
            dist.all_reduce(loss)
            found[name].append(loss.item())
    seen.clear()
    shifted = loader(watched, group="world", transform=views.next_tokens)
    found["transform"] = [view.num_targets.item() for view in shifted]
    return found, seen


def replicas(folder):
    """Ranks 0 and 1 hold one shard, and ranks 2 and 3 the other, as under tensor parallelism."""
    steps = loader(decoded(PACKED, shard=(dist.get_rank() // 2, 2)))
    return [batch["loss_mask_num_next_tokens"].item() for batch in steps]


def training(folder):
    trainer = trainer_of(folder, model_of(LLAMA), decoded(PACKED), parts=2)
    trainer.train()
    return weights(trainer.model), trainer.evaluate(decoded(PADDED))["eval_loss"]


COUNTS = [sum(WEIGHTED[n]["loss_mask"][1:].sum() for n in step.indices) for step in PACKED]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_scenarios(2, tmp_path_factory.mktemp("two"), [loaders, training])


def test_loaders_sum_counts_and_no_rank_decodes_the_examples_of_another(two_ranks):
    def losses(model, example):
        tokens = torch.as_tensor(example["tokens"])
        return cross_entropy(model(tokens[:-1]), tokens[1:], reduction="none")

    steps = [[WEIGHTED[n] for n in step.indices] for step in PACKED]
    expected = [weighted_mean(make_model(), step, losses).item() for step in steps]
    for rank, (found, seen) in enumerate(two_ranks[loaders]):
        assert found.pop("transform") == pytest.approx(COUNTS)
        assert found == dict.fromkeys(found, pytest.approx(expected * 2, rel=1e-5))
        assert sorted(seen) == sorted(n for step in PACKED for n in step.shard(rank, 2).indices)


def test_the_trainer_is_exact_on_two_ranks(two_ranks):
    model = descended(LLAMA, [step.indices for step in PACKED])
    for found, loss in two_ranks[training]:
        np.testing.assert_allclose(found, weights(model), atol=3e-6)
        assert loss == pytest.approx(weighted_mean(model, WEIGHTED).item(), rel=1e-5)


def test_a_shard_that_several_ranks_hold_is_counted_once(tmp_path):
    assert run_scenarios(4, tmp_path, [replicas])[replicas] == [pytest.approx(COUNTS)] * 4


@pytest.mark.parametrize("plan", [PADDED, PACKED])
@pytest.mark.parametrize("lengths_only", [[], ["tokens"]])
def test_a_loader_of_whole_steps_gives_the_counts_that_batches_would(plan, lengths_only):
    exact = ag.Batches(WEIGHTED, plan, lengths_only=lengths_only)
    lean = ag.Batches(WEIGHTED, plan, lengths_only=lengths_only, exact_lengths=False)
    for found, expected in zip(loader(lean), exact, strict=True):
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_array_equal(found[key].numpy(), value, strict=True)
