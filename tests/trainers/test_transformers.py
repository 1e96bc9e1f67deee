import numpy as np
import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import agnoload as ag
from agnoload.adapters.model_check import check_model
from agnoload.adapters.torch import loader
from agnoload.adapters.transformers import Trainer
from agnoload.views import hf_packed, hf_padded
from tests.trainers.ranks import (
    EVERY_EXAMPLE,
    LENGTHS,
    SOURCE,
    VOCABULARY,
    error_of,
    flat,
    ids,
    make_batches,
    run_scenarios,
    weights,
)

RATE = 0.2
ANSWERS = [
    {**each, "answer": np.arange(len(each["tokens"])) >= n % 4} for n, each in enumerate(SOURCE)
]
LABELLED = [{**each, "labels": np.where(each["answer"], each["tokens"], -100)} for each in ANSWERS]
KINDS = ["bucket", "pack", "own labels", "own labels, packed", "classifier"]


def make_model(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": VOCABULARY}
    if kind != "classifier":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(num_labels=3, max_position_embeddings=16, **sizes, **steady)
    return transformers.BertForSequenceClassification(config)


def data(kind):
    packed = ag.pack(LENGTHS, max_tokens=96, row_length=24, row_multiple=4)
    if kind == "pack":
        return ag.Batches(ANSWERS, packed, loss_mask="answer")
    if kind.startswith("own labels"):
        return ag.Batches(LABELLED, packed if "packed" in kind else make_batches().plan)
    # With 8 rows and 8 microbatches in all, some hold only filler.
    return make_batches(max_tokens=128, row_multiple=8) if kind == "classifier" else make_batches()


def classified(batch):
    examples = batch["example_ids"].astype(np.int64)
    return {
        "input_ids": batch["tokens"].astype(np.int64),
        "attention_mask": batch["tokens_segment_ids"].astype(np.int64),
        "labels": np.where(examples >= 0, examples % 3, -100),
    }


def summed_loss(kind, model, examples):
    """Example by example, with no padding, views or trainer."""
    total = count = 0
    for n in examples:
        tokens = torch.from_numpy(SOURCE[n]["tokens"])
        logits = model(input_ids=tokens[None]).logits[0]
        if kind == "classifier":
            logits, labels = logits[None], torch.tensor([n % 3])
        else:
            first = 1 if kind == "bucket" else max(n % 4, 1)
            logits, labels = logits[first - 1 : -1], tokens[first:]
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += len(labels)
    return total, count


def make_trainer(folder, kind, *, batches=None, trainer=Trainer, **changes):
    arguments = {
        "output_dir": folder / kind,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "num_train_epochs": 1,
        "gradient_accumulation_steps": 4 if kind == "classifier" else 2,
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        **changes,
    }
    return trainer(
        model=make_model(kind),
        args=transformers.TrainingArguments(**arguments),
        train_dataset=data(kind) if batches is None else batches,
        **({"transform": classified} if kind == "classifier" else {}),
    )


def whole_runs(folder):
    found = {}
    for kind in KINDS:
        trainer = make_trainer(folder, kind, save_strategy="steps", save_steps=3)
        trainer.train()
        found[kind] = weights(trainer.model), trainer.evaluate(data(kind))["eval_loss"]
    return found


def recorded_runs(folder):
    def run(checkpoint=None, **changes):
        def recording(batch):
            seen.append((int(batch["step"]), ids(batch)))
            return hf_padded(batch)

        seen = []
        trainer = make_trainer(folder, "bucket", trainer=with_transform(recording), **changes)
        trainer.train(checkpoint)
        return seen, weights(trainer.model)

    checkpoint = str(folder / "bucket/checkpoint-3")
    return {
        "whole": run(),
        "resumed": run(checkpoint),
        "other accumulation": run(checkpoint, gradient_accumulation_steps=1),
        "workers": run(checkpoint, dataloader_num_workers=1),
    }


def with_transform(transform):
    return lambda **options: Trainer(transform=transform, check_model=False, **options)


def mistakes(folder):
    def error(checkpoint=None, **options):
        return error_of(make_trainer(folder, "bucket", **options).train, checkpoint)

    def other(shift, **options):
        source = [{"tokens": (each["tokens"] + shift) % VOCABULARY} for each in SOURCE]
        return ag.Batches(source, make_batches().plan, **options)

    class Overriding(transformers.Trainer):
        def get_train_dataloader(self):
            return loader(make_batches(), group="world", transform=hf_padded)

    saved, steps = str(folder / "bucket/checkpoint-3"), loader(make_batches(), group="world")
    classes = ag.Batches([{**each, "labels": 1} for each in SOURCE], make_batches().plan)
    sequences = ag.Batches(LABELLED, ag.fixed(len(LABELLED), batch_size=4))
    return [
        ("not one for each token", error(batches=classes)),
        ("tokens' lengths alone", error(batches=sequences)),
        ("seed was 0, and is now 1", error(saved, batches=make_batches(seed=1))),
        ("accept_other_data=True", error(saved, batches=other(1))),
        ("no error", error(saved, batches=other(1, accept_other_data=True), max_steps=4)),
        ("on rank 1", error(batches=other(torch.distributed.get_rank()))),
        ("Leave both out", error(num_train_epochs=3)),
        ("give the plan num_epochs", error(max_steps=1000)),
        ("Leave it out", error(ignore_data_skip=True)),
        ("Set it to True", error(average_tokens_across_devices=False)),
        ("row_multiple=6", error(gradient_accumulation_steps=3)),
        ("Pass Batches", error(batches=SOURCE)),
        ("adapters.transformers.Trainer", error(batches=steps, trainer=transformers.Trainer)),
        ("adapters.transformers.Trainer", error(saved, trainer=Overriding)),
    ]


class OwnShare(Trainer):
    """It leaves out the factor that `transformers` has for the ranks."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss


class NeedsTheCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=1).loss / num_items_in_batch


def own_shares(folder):
    trainer = make_trainer(folder, "bucket", trainer=OwnShare)
    trainer.train()
    return weights(trainer.model), error_of(
        make_trainer(folder, "bucket", trainer=NeedsTheCount).train
    )


def sharded_checks(folder):
    def sharded():
        model = make_model("pack")
        torch.nn.init.zeros_(model.model.layers[0].self_attn.o_proj.weight)
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    def loss(model, batch):
        return model(**hf_packed(batch)).loss

    def leaking(model, batch):
        return model(**{**hf_packed(batch), "position_ids": None}).loss

    def gradient(model):
        loss(model, next(iter(loader(data("pack"), group="world")))).backward()
        return torch.cat([weight.grad.full_tensor().flatten() for weight in model.parameters()])

    model = sharded()
    errors = [error_of(check_model, model, each, data("pack")) for each in (loss, leaking)]
    return errors, torch.equal(gradient(model), gradient(sharded()))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = [whole_runs, recorded_runs, mistakes, own_shares, sharded_checks]
    return run_scenarios(2, tmp_path_factory.mktemp("transformers"), scenarios)


@pytest.mark.parametrize("kind", KINDS)
def test_accumulated_steps_on_two_ranks_equal_whole_steps_on_one(results, kind):
    model = make_model(kind)
    before, optimizer = weights(model), torch.optim.SGD(model.parameters(), lr=RATE)
    for step in data(kind).plan:
        optimizer.zero_grad()
        total, count = summed_loss(kind, model, step.indices.tolist())
        (total / count).backward()
        optimizer.step()
    assert np.abs(weights(model) - before).max() > 1e-3
    total, count = summed_loss(kind, model, EVERY_EXAMPLE)
    for found in results[whole_runs]:
        np.testing.assert_allclose(found[kind][0], weights(model), atol=1e-6)
        assert found[kind][1] == pytest.approx(total.item() / count, rel=1e-5)


def test_a_share_of_ones_own_does_not_shrink_with_the_ranks(results):
    for (trained, error), plain in zip(results[own_shares], results[whole_runs], strict=True):
        np.testing.assert_allclose(trained, plain["bucket"][0], atol=1e-6)
        assert "its own mean if num_items_in_batch is None" in error


def test_a_sharded_model_is_checked_and_trains_as_before(results):
    for (sound, leaking), same_gradient in results[sharded_checks]:
        assert (sound, same_gradient) == ("no error", True)
        assert "see each other" in leaking


def test_every_example_is_seen_once(results):
    parts = [part for found in results[recorded_runs] for _, part in found["whole"][0]]
    assert flat(parts) == EVERY_EXAMPLE


def test_resume_is_exact_and_reads_no_earlier_step(results):
    for found in results[recorded_runs]:
        seen, trained = found["whole"]
        assert found["resumed"][0] == [(step, part) for step, part in seen if step >= 3]
        np.testing.assert_array_equal(found["resumed"][1], trained)
        np.testing.assert_array_equal(found["workers"][1], trained)
        np.testing.assert_allclose(found["other accumulation"][1], trained, atol=1e-5)


def test_what_would_repeat_data_or_skew_the_loss_stops_with_the_fix(results):
    for errors in results[mistakes]:
        for fix, error in errors:
            assert fix in error
