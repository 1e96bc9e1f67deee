from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.utils.data import DataLoader

import agnoload as ag
from agnoload.adapters.torch import TokenBatchSampler, loader
from tests.trainers.bigram import loss_share, make_model, make_optimizer, reference_weights
from tests.trainers.ranks import (
    EVERY_EXAMPLE,
    LENGTHS,
    SOURCE,
    error_of,
    flat,
    ids,
    joined,
    make_batches,
    run_scenarios,
    weights,
)


class Module(lightning.LightningModule):
    def __init__(self, make_loader=None):
        super().__init__()
        self.model, self.make_loader, self.seen, self.validated = make_model(), make_loader, [], []

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        self.seen.append(ids(batch))
        if "tokens" not in batch:
            return self.model(torch.ones(1, dtype=torch.long)).mean()
        return loss_share(self.model, batch) * self.trainer.world_size

    def validation_step(self, batch):
        self.validated.append(ids(batch))

    def predict_step(self, batch):
        return ids(batch)

    def configure_optimizers(self):
        return make_optimizer(self)


def make_trainer(saving=None, *, max_epochs=1, at_epoch_end=False, **options):
    when = {"every_n_epochs": 1} if at_epoch_end else {"every_n_train_steps": 1}
    return lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=[LightningEnvironment()],
        callbacks=[ModelCheckpoint(saving, "{step}", save_top_k=-1, **when)] if saving else [],
        enable_checkpointing=bool(saving),
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
        max_epochs=max_epochs,
        num_sanity_val_steps=1,
        **options,
    )


def counts_are_summed(folder):
    """With `loss_counts=False`, no rank knows what the loss is divided by."""
    module, trainer = Module(), make_trainer()
    source = [{**each, "loss_mask": each["tokens"] > 0} for each in SOURCE]
    batches = ag.Batches(source, make_batches().plan, loss_counts=False)
    trainer.fit(
        module, loader(batches, group="world", num_workers=1), loader(batches, group="world")
    )
    return weights(module)


def whole_run(folder):
    module, trainer = Module(), make_trainer(folder / "plan")
    held_out = loader(make_batches(shuffle=False), group="world")
    trainer.fit(module, loader(make_batches(), group="world", num_workers=2), held_out)
    return module.seen, weights(module), module.validated[1:], trainer.predict(module, held_out)


def resumed_run(folder):
    rank, checkpoint = torch.distributed.get_rank(), folder / "plan/step=3.ckpt"
    module = Module(lambda: loader(make_batches((rank, 2))))
    make_trainer().fit(module, ckpt_path=checkpoint)
    other = Module(lambda: loader(make_batches((rank, 2), seed=5)))
    return module.seen, weights(module), error_of(make_trainer().fit, other, ckpt_path=checkpoint)


def second_pass(folder):
    steps, module = len(make_batches()), Module(lambda: loader(make_batches(), group="world"))
    make_trainer(max_epochs=2).fit(module, ckpt_path=folder / f"plan/step={steps}.ckpt")
    return module.seen


def collate(examples):
    return {"example_ids": torch.tensor(examples)}


def sampled():
    sampler = TokenBatchSampler(LENGTHS, max_tokens=32)
    return sampler.loader(EVERY_EXAMPLE, collate_fn=collate, num_workers=1)


def own_data_set(folder):
    module, steps, resumed = Module(sampled), len(sampled()), {}
    make_trainer(folder / "steps", max_epochs=3).fit(module)
    make_trainer(folder / "epochs", max_epochs=2, at_epoch_end=True).fit(Module(sampled))
    for kind, step in [("steps", steps), ("steps", steps + 2), ("epochs", 2 * steps)]:
        later = Module(sampled)
        make_trainer(max_epochs=3).fit(later, ckpt_path=folder / kind / f"step={step}.ckpt")
        resumed[step] = later.seen
    return module.seen, resumed


def plain_data_loader(folder):
    def plain():
        sampler = TokenBatchSampler(LENGTHS, max_tokens=32)
        return DataLoader(EVERY_EXAMPLE, batch_sampler=sampler, collate_fn=collate)

    module = Module(plain)
    make_trainer(use_distributed_sampler=False).fit(module)
    return module.seen, {
        "sampler.loader(dataset": error_of(make_trainer().fit, Module(plain)),
        "group='world'": error_of(make_trainer().fit, Module(lambda: loader(make_batches()))),
    }


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *details):
        module.seen.append(prediction)


def predicting(folder):
    module, trainer = Module(), make_trainer()
    module.predict_dataloader = sampled
    trainer.callbacks.append(Writer())
    trainer.predict(module)
    return module.seen


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = [whole_run, resumed_run, second_pass, own_data_set, plain_data_loader, predicting]
    return run_scenarios(2, tmp_path_factory.mktemp("lightning"), [*scenarios, counts_are_summed])


def test_counts_that_no_rank_knows_give_the_exact_loss(results):
    for trained in results[counts_are_summed]:
        np.testing.assert_allclose(trained, reference_weights(make_batches()), atol=1e-5)


def test_fit_validate_and_predict_see_every_example_once_in_the_plans_order(results):
    seen, trained, validated, predicted = zip(*results[whole_run], strict=True)
    assert joined(seen) == [ids(batch) for batch in make_batches()]
    assert flat(joined(seen)) == flat(joined(validated)) == EVERY_EXAMPLE
    assert predicted == validated
    np.testing.assert_allclose(trained[0], reference_weights(make_batches()), atol=1e-5)


def test_a_checkpoint_resumes_exactly_and_refuses_another_plan(results):
    for whole, resumed in zip(results[whole_run], results[resumed_run], strict=True):
        assert resumed[0] == whole[0][3:]
        np.testing.assert_array_equal(resumed[1], whole[1])
        assert "seed was 0, and is now 5" in resumed[2]


def test_a_pass_after_a_checkpoint_at_the_end_is_not_lost(results):
    assert flat(joined(results[second_pass])) == EVERY_EXAMPLE


def test_a_samplers_loader_resumes_within_and_between_epochs(results):
    seen = joined([whole for whole, _ in results[own_data_set]])
    steps = len(seen) // 3
    epochs = [seen[first : first + steps] for first in range(0, len(seen), steps)]
    assert [flat(epoch) for epoch in epochs] == [EVERY_EXAMPLE] * 3 and epochs[0] != epochs[1]
    for whole, resumed in results[own_data_set]:
        assert resumed == {step: whole[step:] for step in resumed}


def test_a_samplers_loader_predicts_every_example_once(results):
    assert flat(joined(results[predicting])) == EVERY_EXAMPLE


@pytest.mark.parametrize("make", [lambda: loader(make_batches((0, 2))), sampled])
def test_deepspeed_finds_a_batch_size(make):
    steps = make()
    source = SimpleNamespace(is_defined=lambda: True, dataloader=lambda: steps)
    trainer = SimpleNamespace(fit_loop=SimpleNamespace(_data_source=source))
    strategy = SimpleNamespace(lightning_module=SimpleNamespace(trainer=trainer))
    most = max(len(batch["example_ids"]) for batch in steps)
    assert DeepSpeedStrategy._auto_select_batch_size(strategy) == steps.batch_size == most


def test_what_would_halve_or_repeat_data_stops_with_the_fix(results):
    seen, errors = zip(*results[plain_data_loader], strict=True)
    assert flat(joined(seen)) == EVERY_EXAMPLE
    for found in errors:
        for fix, error in found.items():
            assert fix in error
