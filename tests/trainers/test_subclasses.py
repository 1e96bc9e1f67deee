"""Subclasses of `Trainer`, and models of one's own, get the exact loss."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import agnoload as ag
from agnoload import views
from agnoload.adapters.torch import loader
from agnoload.adapters.transformers import Trainer
from tests.trainers.ranks import LENGTHS, SOURCE, weights
from tests.trainers.tiny import descend, model_of, next_token_losses, trainer_of

# With 8 microbatches a step, some of them are filler alone.
PLAN = ag.bucket(LENGTHS[:19], max_tokens=256, max_shapes=1, row_multiple=8, num_epochs=2)
BATCHES = ag.Batches(SOURCE[:19], PLAN)
LLAMA = "LlamaForCausalLM"


def assert_exact(model, steps=PLAN, losses=next_token_losses, source=SOURCE, name=LLAMA):
    expected = descend(model_of(name), [step.indices for step in steps], losses, source)
    np.testing.assert_allclose(weights(model), weights(expected), atol=3e-6, rtol=1e-4)


class ReadAhead:
    """Copies each microbatch, one before it is needed, as a loader that moves them would."""

    def __init__(self, inner):
        self.inner, self.batches = inner, inner.batches

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        held = []
        for part in self.inner:
            held.append(dict(part))
            if held[1:]:
                yield held.pop(0)
        yield from held


class Wrapping(Trainer):
    def get_train_dataloader(self):
        return ReadAhead(super().get_train_dataloader())


class Replacing(Trainer):
    def get_train_dataloader(self):
        return loader(BATCHES, transform=views.hf_padded)


@pytest.mark.parametrize(("kind", "parts"), [(Wrapping, 1), (Wrapping, 8), (Replacing, 1)])
def test_another_loader_trains_with_a_warning(tmp_path, kind, parts):
    trainer = trainer_of(tmp_path, model_of(LLAMA), BATCHES, parts=parts, kind=kind)
    with pytest.warns(UserWarning, match="not agnoload's loader.*transform="):
        trainer.train()
    assert trainer.state.global_step == len(PLAN)
    assert_exact(trainer.model)


@pytest.mark.filterwarnings("ignore:get_train_dataloader returned")
def test_filler_adds_nothing_to_a_regression_under_another_loader(tmp_path):
    def losses(model, example):
        value = model(input_ids=torch.as_tensor(example["tokens"])[None]).logits[0]
        return (value - example["labels"]) ** 2

    source = [{**each, "labels": n / 20} for n, each in enumerate(SOURCE[:19])]
    model, same = (model_of("BertForSequenceClassification", num_labels=1) for _ in range(2))
    trainer_of(tmp_path, model, ag.Batches(source, PLAN), parts=8, kind=Wrapping).train()
    descend(same, [step.indices for step in PLAN], losses, source)
    np.testing.assert_allclose(weights(model), weights(same), atol=3e-6, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:get_train_dataloader returned")
def test_another_loader_is_resumed_only_by_its_own_subclass(tmp_path):
    class Resuming(Wrapping):
        def get_resumed_dataloader(self, dataloader, num_batches):
            return ReadAhead(super().get_resumed_dataloader(dataloader.inner, num_batches))

    def run(kind, checkpoint=None):
        saving = {"save_strategy": "steps", "save_steps": 1}
        trainer = trainer_of(tmp_path, model_of(LLAMA), BATCHES, parts=2, kind=kind, **saving)
        trainer.train(checkpoint)
        return trainer.model

    run(Wrapping)
    with pytest.raises(ValueError, match="Replace get_resumed_dataloader too"):
        run(Wrapping, str(tmp_path / "checkpoint-1"))
    assert_exact(run(Resuming, str(tmp_path / "checkpoint-1")))


@pytest.mark.filterwarnings("ignore:get_train_dataloader returned")
def test_another_loader_is_never_read_twice(tmp_path):
    options = {"parts": 2, "kind": Replacing, "max_steps": len(PLAN)}
    with pytest.raises(ValueError, match="would repeat"):
        trainer_of(tmp_path, model_of(LLAMA), BATCHES, **options).train()


@pytest.mark.filterwarnings("ignore:get_train_dataloader returned")
def test_the_batches_of_another_loader_cannot_be_changed(tmp_path):
    class Changing(transformers.TrainerCallback):
        def on_step_end(self, *args, **objects):
            trainer.set_batches(BATCHES)

    trainer = trainer_of(tmp_path, model_of(LLAMA), BATCHES, kind=Wrapping)
    trainer.add_callback(Changing())
    with pytest.raises(ValueError, match="whose batches the trainer cannot change"):
        trainer.train()


def test_a_loader_that_names_no_batches_is_refused(tmp_path):
    class Listing(Trainer):
        def get_train_dataloader(self):
            return [views.hf_padded(batch) for batch in BATCHES]

    with pytest.raises(ValueError, match=r"subclass transformers\.Trainer"):
        trainer_of(tmp_path, model_of(LLAMA), BATCHES, kind=Listing).train()


def test_a_subclass_may_make_its_batches_when_it_is_asked_for_its_loader(tmp_path):
    class Late(Trainer):
        def get_train_dataloader(self):
            self.train_dataset = BATCHES
            return super().get_train_dataloader()

    saving = {"save_strategy": "steps", "save_steps": 1}
    for checkpoint in (None, str(tmp_path / "checkpoint-1")):
        trainer = trainer_of(tmp_path, model_of(LLAMA), SOURCE, kind=Late, **saving)
        trainer.train(checkpoint)
        assert_exact(trainer.model)


def test_a_language_model_of_ones_own_may_have_another_name_for_its_task(tmp_path):
    class TinyForLanguageModeling(transformers.PreTrainedModel):
        def __init__(self, inner):
            super().__init__(transformers.PretrainedConfig())
            self.inner = inner

        def forward(self, input_ids, attention_mask, labels):
            logits = self.inner(input_ids=input_ids, attention_mask=attention_mask).logits
            loss = cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
            return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    model = TinyForLanguageModeling(model_of(LLAMA))
    trainer_of(tmp_path, model, BATCHES).train()
    assert_exact(model.inner)


def test_many_steps_without_a_label_after_one_that_had_some_only_warn(tmp_path):
    def transform(batch):
        inputs = views.hf_padded(batch)
        del inputs["num_items_in_batch"]
        is_on = int(batch["step"]) in (0, 23)
        return {**inputs, "labels": np.where(is_on, inputs["labels"], -100)}

    plan = ag.bucket(LENGTHS, max_tokens=64, max_shapes=1, num_steps=24)
    options = {"transform": transform, "check_model": False}
    trainer = trainer_of(tmp_path, model_of(LLAMA), ag.Batches(SOURCE, plan), options=options)
    with pytest.warns(UserWarning, match="A step has no label"):
        trainer.train()
    assert_exact(trainer.model, [plan[0], plan[23]])
