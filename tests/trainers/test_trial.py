"""The check before step 0 fails closed, and refuses no ordinary run."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import agnoload as ag
from agnoload import views
from agnoload.adapters.model_check import check_model
from agnoload.adapters.transformers import Trainer
from tests.trainers.ranks import LENGTHS, SOURCE, weights
from tests.trainers.tiny import RATE, descend, model_of, next_token_losses, trainer_of, with_lora

SOME, SIZES = SOURCE[:11], LENGTHS[:11]
PADDED = ag.Batches(SOME, ag.bucket(SIZES, max_tokens=192, max_shapes=1, row_multiple=4))
PACKED = ag.Batches(SOME, ag.pack(SIZES, max_tokens=128, row_length=32, row_multiple=4))
LLAMA, BLOOM = "LlamaForCausalLM", "BloomForCausalLM"


def packed_loss(model, batch):
    return model(**views.hf_packed(batch)).loss


def assert_exact(trainer, losses=next_token_losses):
    batches = trainer.train_dataset
    steps = [step.indices for step in batches.plan]
    expected = descend(copy.deepcopy(trainer.model), steps, losses, batches.source)
    trainer.train()
    np.testing.assert_allclose(weights(trainer.model), weights(expected), atol=3e-6, rtol=1e-4)


def assert_refused(trainer, message):
    before = weights(trainer.model)
    with pytest.raises(ValueError, match=message):
        trainer.train()
    np.testing.assert_array_equal(weights(trainer.model), before)


def test_a_check_that_cannot_run_is_an_error_whose_way_out_is_exact(tmp_path):
    class Training(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if not model.training:
                raise RuntimeError("not in training")
            return model(**inputs).loss

    trainer = trainer_of(tmp_path, model_of(LLAMA), PACKED, kind=Training, parts=2)
    assert_refused(trainer, "could not be tried.*not in training.*check_model=False.*mean_over=")
    options = {"check_model": False, "mean_over": "labels"}
    assert_exact(
        trainer_of(tmp_path, model_of(LLAMA), PACKED, kind=Training, parts=2, options=options)
    )


class ByExample(Trainer):
    """It takes only packed rows."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        positions, labels = inputs["position_ids"], inputs["labels"][:, 1:]
        logits = model(inputs["input_ids"], position_ids=positions, use_cache=False).logits
        losses = cross_entropy(logits[:, :-1].transpose(1, 2), labels, reduction="none")
        examples = (positions == 0).flatten().cumsum(0).view_as(positions)[:, 1:][labels >= 0]
        _, which, sizes = examples.unique(return_inverse=True, return_counts=True)
        return (losses[labels >= 0] / sizes[which]).sum() / max(len(sizes), 1)


@pytest.mark.parametrize(
    "options", [{}, {"mean_over": "examples"}, {"mean_over": "examples", "check_model": False}]
)
def test_a_mean_over_packed_examples_is_found_or_declared(tmp_path, options):
    trainer = trainer_of(
        tmp_path, model_of(LLAMA), PACKED, kind=ByExample, parts=4, options=options
    )
    assert_exact(trainer, lambda *both: next_token_losses(*both).mean())


@pytest.mark.parametrize(("kind", "declared"), [(ByExample, "labels"), (Trainer, "examples")])
def test_a_wrong_declaration_is_refused(tmp_path, kind, declared):
    options = {"mean_over": declared}
    trainer = trainer_of(tmp_path, model_of(LLAMA), PACKED, kind=kind, options=options)
    assert_refused(trainer, f"not what mean_over='{declared}' says")
    with pytest.raises(ValueError, match="mean_over='rows' is not known"):
        trainer_of(tmp_path, model_of(LLAMA), PACKED, options={"mean_over": "rows"})


@pytest.mark.parametrize(
    ("batches", "counts_padding", "way_out"),
    [(PACKED, False, "Plan with bucket"), (PADDED, True, "must not count padding")],
)
def test_a_refusal_does_not_blame_filler_that_could_be_left_out(
    tmp_path, batches, counts_padding, way_out
):
    def by_row(outputs, labels, num_items_in_batch):
        logits, labels = outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:]
        losses = cross_entropy(logits, labels, reduction="none")
        counts = labels.shape[1] if counts_padding else (labels >= 0).sum(1).clamp(min=1)
        return (losses.sum(1) / counts).mean()

    options = {"compute_loss_func": by_row}
    trainer = trainer_of(tmp_path, model_of(LLAMA), batches, parts=2, options=options)
    assert_refused(trainer, way_out)


def test_class_weights_are_refused_until_their_count_is_declared(tmp_path):
    def weighted(outputs, labels, num_items_in_batch):
        return cross_entropy(outputs.logits, labels, weight=classes)

    def make(**options):
        options["compute_loss_func"] = weighted
        return trainer_of(tmp_path, copy.deepcopy(model), batches, parts=4, options=options)

    # Only the shortest example is of the second class.
    classes, labels = torch.tensor([1.0, 5.0]), torch.tensor(SIZES.min() == SIZES).long()
    source = [{**each, "labels": int(label)} for each, label in zip(SOME, labels, strict=True)]
    model, batches = model_of("BertForSequenceClassification"), ag.Batches(source, PADDED.plan)
    assert_refused(make(), "class weights, pass mean_over=")
    trainer = make(mean_over=lambda inputs: classes[inputs["labels"]].sum())
    trainer.train()
    logits = torch.cat([model(torch.tensor(each["tokens"])[None]).logits for each in SOME])
    cross_entropy(logits, labels, weight=classes).backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=3e-6)


@pytest.mark.parametrize("scale", [0, 1e-7])
def test_weights_that_are_zero_or_tiny_hide_no_leak(tmp_path, scale):
    model = model_of(BLOOM)
    model.transformer.h[0].self_attention.dense.weight.data *= scale
    assert_refused(trainer_of(tmp_path, model, PACKED), "see each other")
    with pytest.raises(ValueError, match="see each other"):
        check_model(model, packed_loss, PACKED)
    model = model_of(LLAMA)
    model.model.layers[0].self_attn.o_proj.weight.data *= scale
    assert_exact(trainer_of(tmp_path, model, PACKED))


@pytest.mark.parametrize("task", ["Sequence", "Token"])
def test_a_model_that_is_sure_of_every_answer_is_tried_all_the_same(tmp_path, task):
    def make(**options):
        model = model_of(f"BertFor{task}Classification", initializer_range=0.5).bfloat16()
        model.classifier.bias.data[1] = 40
        return trainer_of(tmp_path, model, batches, parts=2, options=options)

    def row_means(outputs, labels, num_items_in_batch):
        losses = cross_entropy(outputs.logits.flatten(0, -2), labels.flatten(), reduction="none")
        return losses.sum() / len(labels) ** 2

    labels = [1 if task == "Sequence" else [1] * size for size in SIZES]
    source = [{**each, "labels": label} for each, label in zip(SOME, labels, strict=True)]
    batches = ag.Batches(source, PADDED.plan)
    assert make().train().training_loss == 0
    assert_refused(make(compute_loss_func=row_means), "how a step is split")


def test_lora_trains_exactly_and_hides_no_leak(tmp_path):
    for batches in (PACKED, PADDED):
        before = weights(model := with_lora(model_of(LLAMA)))
        assert_exact(trainer_of(tmp_path, model, batches, parts=2))
        assert np.abs(weights(model) - before).max() > 1e-3
    assert_refused(trainer_of(tmp_path, with_lora(model_of(BLOOM)), PACKED), "see each other")


def test_a_prompt_that_is_learnt_for_each_row_is_not_packed(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(model_of(LLAMA), config)
    assert_refused(trainer_of(tmp_path, model, PACKED), "Plan with bucket")


LONG = ag.Batches(SOURCE, ag.pack(LENGTHS, max_tokens=512, row_length=128))


def test_a_fault_that_only_a_full_row_shows_is_refused(tmp_path):
    sizes = {"intermediate_size_mlp": 16, "no_rope_layers": [0]}
    model = model_of("Llama4ForCausalLM", floor_scale=64, **sizes)
    assert_refused(trainer_of(tmp_path, model, LONG), "row of full length.*Plan with bucket")
    with pytest.raises(ValueError, match="row of full length"):
        check_model(model, packed_loss, LONG)
    with pytest.raises(ValueError, match="Plan with bucket"):
        trainer_of(tmp_path, model.bfloat16(), LONG).train()
    assert_exact(trainer_of(tmp_path, model_of("Llama4ForCausalLM", **sizes), LONG))


def test_a_long_example_that_changes_the_positions_of_its_neighbours_is_refused(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = model_of(LLAMA, max_position_embeddings=14, rope_parameters=rope)
    assert_refused(trainer_of(tmp_path, model, LONG), "row of full length")


def test_a_model_that_counts_positions_from_another_number_is_not_packed(tmp_path):
    model = model_of("RobertaForCausalLM", is_decoder=True)
    assert_refused(trainer_of(tmp_path, model, PACKED), "positions from 0.*Plan with bucket")


def noisy(view, *, is_seeded):
    own = np.random.default_rng(0)

    def transform(batch):
        random = np.random.default_rng(int(batch["step"])) if is_seeded else own
        inputs = view(batch)
        inputs["input_ids"][random.random(inputs["input_ids"].shape) < 0.2] = 1
        return inputs

    return {"transform": transform}


@pytest.mark.parametrize("is_seeded", [True, False])
@pytest.mark.parametrize("view", [views.hf_packed, views.hf_padding_free])
def test_a_random_transform_neither_hides_nor_invents_a_leak(tmp_path, view, is_seeded):
    options = noisy(view, is_seeded=is_seeded)
    assert_refused(trainer_of(tmp_path, model_of(BLOOM), PACKED, options=options), "see each other")
    trainer = trainer_of(tmp_path, model_of(LLAMA), PACKED, parts=2, options=options)
    assert trainer.train().global_step == len(PACKED)


def test_a_random_transform_does_not_hide_padding_that_counts(tmp_path):
    def careless(batch):
        inputs = views.hf_padded(batch)
        return {**inputs, "labels": inputs["input_ids"].copy()}

    options = noisy(careless, is_seeded=True)
    assert_refused(
        trainer_of(tmp_path, model_of(LLAMA), PADDED, options=options), "Padding changes"
    )


def test_the_transform_itself_is_called_with_a_step_of_the_run(tmp_path):
    def transform(batch):
        steps.append(int(batch["step"]))
        return views.hf_padded(batch)

    steps = []
    trainer_of(tmp_path, model_of(LLAMA), PADDED, options={"transform": transform}).train()
    assert len(steps) > len(PADDED) and min(steps) == 0


def test_a_random_loss_is_refused(tmp_path):
    def dropping(outputs, labels, num_items_in_batch):
        losses = cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="none")
        return (losses * torch.rand(losses.shape)).sum() / num_items_in_batch

    options = {"compute_loss_func": dropping}
    assert_refused(trainer_of(tmp_path, model_of(LLAMA), PADDED, options=options), "is random")


def test_a_model_that_needs_real_examples_is_tried_on_them(tmp_path):
    text = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1}
    text |= {"eos_token_id": 2, "rope_parameters": {"mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2, "patch_size": 1}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config={**vision, "temporal_patch_size": 1},
        image_token_id=31,
        vision_start_token_id=30,
    )
    torch.manual_seed(0)
    model, random = transformers.Qwen2VLForConditionalGeneration(config), np.random.default_rng(0)
    source = [
        {"input_ids": [30, 31, *each["tokens"]], "pixels": random.normal(size=(4, 3)).astype("f4")}
        for each in SOME
    ]

    def transform(batch):
        view = views.hf_packed if batch["example_ids"].ndim == 2 else views.hf_padded
        inputs, pixels = view(batch), batch["pixels"][batch["example_ids"] >= 0]
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == 31).astype(np.int64)
        grids = np.tile([1, 2, 2], (len(pixels), 1))
        return {**inputs, "pixel_values": pixels.reshape(-1, 3), "image_grid_thw": grids}

    def make(planner, **options):
        plan = planner({"input_ids": SIZES + 2}, max_tokens=256, **options)
        batches = ag.Batches(source, plan, aligned={"pixels": None})
        return trainer_of(tmp_path, model, batches, options={"transform": transform})

    assert_refused(make(ag.pack, row_length=64), "see each other.*Plan with bucket")
    assert make(ag.bucket, max_shapes=1).train().global_step == 1


def test_a_model_that_takes_only_the_shape_of_the_run(tmp_path):
    def loss(model, batch, **changes):
        assert batch["tokens"].shape == (4, 32)
        return model(**{**views.hf_packed(batch), **changes}).loss

    assert check_model(model_of(LLAMA), loss, PACKED) is None
    with pytest.raises(ValueError, match="see each other"):
        check_model(model_of(LLAMA), lambda *both: loss(*both, position_ids=None), PACKED)


@pytest.mark.parametrize("planner", [ag.bucket, ag.pack])
def test_sequences_that_have_only_lengths_are_checked(planner):
    def loss(model, batch, *, is_masked=True):
        assert "audio_segment_ids" not in batch
        ends = batch["audio_lengths"].reshape(len(batch["audio"]), -1).sum(1)
        real = torch.arange(batch["audio"].shape[1]) < ends[:, None]
        losses = (model(batch["audio"])[..., 0] + 1) ** 2
        return (losses * (real | (not is_masked))).sum() / batch["audio_num_tokens"]

    random, model = np.random.default_rng(0), torch.nn.Linear(2, 1)
    source = [{"audio": random.normal(size=(size, 2)).astype("f4")} for size in SIZES]
    options = {"row_length": 32} if planner is ag.pack else {"max_shapes": 1}
    plan = planner({"audio": SIZES}, max_tokens=192, **options)
    batches = ag.Batches(source, plan, lengths_only=["audio"])
    assert check_model(model, loss, batches) is None
    with pytest.raises(ValueError, match="Filler rows change"):
        check_model(model, lambda *both: loss(*both, is_masked=False), batches)


def test_the_loss_that_balances_experts_never_counts_the_padding_of_packed_rows(tmp_path):
    def make(row_length, **options):
        plan = ag.pack(SIZES, max_tokens=4 * row_length, row_length=row_length)
        model = model_of("MixtralForCausalLM", output_router_logits=True, router_aux_loss_coef=1.0)
        return trainer_of(tmp_path, model, ag.Batches(SOME, plan), options=options)

    padded = views.hf_padded(views.without_filler(PADDED[0]))
    batch = {key: torch.as_tensor(value) for key, value in padded.items()}
    expected = make(32).model(**batch).loss.item()
    for row_length in (32, 64):
        assert make(row_length).train().training_loss == pytest.approx(expected, rel=1e-5)
    assert_refused(make(64, transform=views.hf_packed), "count the padding.*hf_padding_free")


def test_only_settings_that_the_user_made_can_contradict_the_plan(tmp_path):
    def train(**changes):
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **changes)
        return Trainer(model=model_of(LLAMA), args=args, train_dataset=batches).train()

    batches = ag.Batches(SOURCE, ag.bucket(LENGTHS, max_tokens=64, num_steps=2))
    assert train().global_step == 2
    with pytest.raises(ValueError, match="does not fit the plan"):
        train(num_train_epochs=3.0)


def test_every_microbatch_is_marked_for_torch_xla(tmp_path, monkeypatch):
    class OnXla(transformers.trainer_callback.CallbackHandler):
        def call_event(self, event, args, *others, **options):
            with monkeypatch.context() as patch:
                if event in ("on_substep_end", "on_step_end"):
                    patch.setitem(sys.modules, "torch_xla", xla)
                    args = SimpleNamespace(**{**vars(args), "device": SimpleNamespace(type="xla")})
                return super().call_event(event, args, *others, **options)

    # torch_xla has no build for this torch, so it has a stand-in.
    marks, trainer = [], trainer_of(tmp_path, model_of(LLAMA), PADDED, parts=4)
    xla = SimpleNamespace(sync=lambda: marks.append(1))
    trainer.callback_handler.__class__ = OnXla
    trainer.train()
    assert len(marks) == 4


def test_an_older_transformers_is_refused_on_import(tmp_path):
    for name, version in {"transformers": "5.16.1", "accelerate": "1.14.0"}.items():
        (tmp_path / f"{name}.py").write_text(f"__version__ = {version!r}")
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import agnoload.adapters.transformers"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: transformers 5.16.1 is installed" in done.stderr
