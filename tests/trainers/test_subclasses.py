"""Subclasses of `Trainer`, and models of one's own, get the exact loss."""

import numpy as np
import pytest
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


@pytest.mark.parametrize(
    "make", [lambda own: loader(BATCHES, transform=views.hf_padded), lambda own: list(own)]
)
def test_another_loader_is_refused_before_step_0(tmp_path, make):
    class Replacing(Trainer):
        def get_train_dataloader(self):
            return make(super().get_train_dataloader())

    trainer = trainer_of(tmp_path, model_of(LLAMA), BATCHES, kind=Replacing)
    with pytest.raises(ValueError, match=r"transform=.*subclass transformers\.Trainer"):
        trainer.train()
    np.testing.assert_array_equal(weights(trainer.model), weights(model_of(LLAMA)))


def test_labels_that_a_transform_masks_are_not_counted(tmp_path):
    def transform(batch):
        inputs = views.hf_padded(batch)
        inputs["labels"][:, :2] = -100
        return inputs

    options = {"transform": transform}
    trainer = trainer_of(tmp_path, model_of(LLAMA), BATCHES, parts=2, options=options)
    trainer.train()
    assert_exact(trainer.model, losses=lambda *both: next_token_losses(*both)[1:])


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
