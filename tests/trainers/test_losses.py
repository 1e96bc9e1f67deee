"""`Trainer` gives each kind of model the loss that it would have one example at a time."""

import json
import random
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import agnoload as ag
from agnoload import views
from agnoload.adapters.transformers import Trainer
from agnoload.preparing import Corpus, prepare
from tests.trainers.ranks import LENGTHS, SOURCE, weights
from tests.trainers.tiny import (
    PAIR_LENGTHS,
    PAIRS,
    descend,
    mean_loss,
    model_of,
    next_token_losses,
    target_losses,
    trainer_of,
)

# Three steps of 16 rows, so that some rows are filler.
PADDED = ag.bucket(LENGTHS, max_tokens=256, max_shapes=1, row_multiple=8)
PACKED = ag.pack(LENGTHS, max_tokens=256, row_length=32, row_multiple=8)


def assert_exact(folder, name, batches, losses, *, parts=8, config=None, **options):
    trainer = trainer_of(folder, model_of(name, **config or {}), batches, parts=parts, **options)
    trainer.train()
    steps = [step.indices.tolist() for step in batches.plan]
    model = descend(model_of(name, **config or {}), steps, losses, batches.source)
    assert np.abs(weights(model) - weights(model_of(name, **config or {}))).max() > 1e-4
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=3e-6, rtol=1e-4)
    expected = mean_loss(model, losses, [batches.source[n] for n in range(len(batches.source))])
    assert trainer.evaluate(batches)["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


def logits_of(model, example):
    return model(input_ids=torch.as_tensor(example["tokens"])[None]).logits[0]


def test_an_encoder_decoder_model_needs_no_transform(tmp_path):
    plan = ag.bucket(PAIR_LENGTHS, max_tokens=256, max_shapes=1, row_multiple=8)
    assert_exact(tmp_path, "T5ForConditionalGeneration", ag.Batches(PAIRS, plan), target_losses)


@pytest.mark.parametrize("check_model", [True, False])
@pytest.mark.parametrize(
    ("head", "outputs", "label", "losses"),
    [
        ("Sequence", 3, lambda n: n % 3, lambda x, y: cross_entropy(x, y)),
        ("Sequence", 1, lambda n: n / 20, lambda x, y: (x - y) ** 2),
        (
            "Token",
            3,
            lambda n: SOURCE[n]["tokens"] % 3,
            lambda x, y: cross_entropy(x, y, reduction="none"),
        ),
    ],
)
def test_classes_values_and_tags(tmp_path, head, outputs, label, losses, check_model):
    assert_exact(
        tmp_path,
        f"BertFor{head}Classification",
        ag.Batches([{**each, "labels": label(n)} for n, each in enumerate(SOURCE)], PADDED),
        lambda model, each: losses(logits_of(model, each), torch.as_tensor(each["labels"])),
        config={"num_labels": outputs},
        options={"check_model": check_model},
    )


@pytest.mark.parametrize("packs", [False, True])
def test_a_tokenised_data_set_with_text_padding_and_labels(tmp_path, packs):
    def row(n, tokens):
        left, right = [0] * (n % 3), [0] * (n % 2)
        return {
            "text": "left over",
            "input_ids": left + tokens + right,
            "attention_mask": left + [1] * len(tokens) + right,
            "labels": [-100] * (len(left) + 1) + tokens[1:] + [-100] * len(right),
        }

    rows = [row(n, each["tokens"].tolist()) for n, each in enumerate(SOURCE)]
    source = ag.open_source(datasets.Dataset.from_list(rows))
    options = {"max_tokens": 256, "row_multiple": 4}
    lengths = {"input_ids": source.lengths["input_ids"]}
    plan = ag.pack(lengths, row_length=32, **options) if packs else ag.bucket(lengths, **options)
    trainer = trainer_of(tmp_path, model_of("GPT2LMHeadModel"), ag.Batches(source, plan), parts=2)
    trainer.train()
    model = descend(model_of("GPT2LMHeadModel"), [s.indices for s in plan], next_token_losses)
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=3e-6)


def assert_exact_after_left_padding(folder, name, rows, losses, **config):
    def padded(row):
        size = len(row["input_ids"])
        found = {**row, "attention_mask": [0] * (20 - size) + [1] * size}
        found["input_ids"] = [0] * (20 - size) + row["input_ids"]
        if "Token" in name:
            found["labels"] = [-100] * (20 - size) + row["labels"]
        return found

    source = ag.open_source(datasets.Dataset.from_list([padded(row) for row in rows]))
    plan = ag.bucket(source.lengths, max_tokens=512, row_multiple=2)
    trainer = trainer_of(folder, model_of(name, **config), ag.Batches(source, plan), parts=2)
    trainer.train()
    model = descend(model_of(name, **config), [step.indices for step in plan], losses, rows)
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=1e-5)


def test_left_padding_for_a_model_that_takes_no_positions(tmp_path):
    rows = [{"input_ids": p["inputs"].tolist(), "labels": p["targets"].tolist()} for p in PAIRS]

    def losses(model, row):
        return target_losses(model, {"inputs": row["input_ids"], "targets": row["labels"]})

    name = "BartForConditionalGeneration"
    assert_exact_after_left_padding(tmp_path, name, rows, losses, init_std=0.2)


def test_left_padding_for_a_tagger_whose_positions_do_not_start_at_0(tmp_path):
    def losses(model, row):
        logits = logits_of(model, {"tokens": row["input_ids"]})
        return cross_entropy(logits, torch.tensor(row["labels"]), reduction="none")[:-1]

    tokens = [each["tokens"].tolist() for each in SOURCE]
    rows = [{"input_ids": row, "labels": [n % 2 for n in row[:-1]] + [-100]} for row in tokens]
    assert_exact_after_left_padding(tmp_path, "RobertaForTokenClassification", rows, losses)


@pytest.mark.parametrize("name", ["T5", "Bart"])
def test_label_smoothing_for_an_encoder_decoder_model(tmp_path, name):
    # BART, given no labels, would decode its inputs, and with equal lengths nothing would fail.
    pairs = [{"inputs": e["tokens"], "targets": e["tokens"][::-1].copy()} for e in SOURCE]
    plan = ag.bucket({"inputs": LENGTHS, "targets": LENGTHS}, max_tokens=512, row_multiple=2)

    def losses(model, pair):
        inputs, targets = (torch.as_tensor(pair[key])[None] for key in ("inputs", "targets"))
        logits = model(input_ids=inputs, labels=targets).logits[0]
        return cross_entropy(logits, targets[0], reduction="none", label_smoothing=0.2)

    name, batches = f"{name}ForConditionalGeneration", ag.Batches(pairs, plan)
    assert_exact(tmp_path, name, batches, losses, parts=2, label_smoothing_factor=0.2)


@pytest.mark.parametrize("packs", [False, True])
def test_a_prepared_store_trains_on_its_answers_alone(tmp_path, packs):
    rows = [{"question": "what?"[: 1 + n % 5], "answer": "yes no"[n % 4 :]} for n in range(9)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = Corpus(str(tmp_path / "rows.jsonl"), prompt="question", answer="answer", separator="")
    store = prepare(corpus, str(tmp_path / "store"), tokenizer="bytes", eos=True)

    def losses(model, example):
        tokens, is_answer = example["tokens"].astype(np.int64), example["loss_mask"] == 1
        assert bytes(tokens[is_answer & (tokens < 256)].tolist()) in b"yes no"
        return next_token_losses(model, {"tokens": tokens})[torch.tensor(is_answer[1:])]

    options = {"max_tokens": 128, "row_multiple": 2}
    plan = ag.pack(store.lengths, row_length=32, **options) if packs else None
    batches = ag.Batches(store, plan or ag.bucket(store.lengths, **options))
    assert_exact(tmp_path, "LlamaForCausalLM", batches, losses, parts=2, config={"vocab_size": 260})


def test_a_classifier_that_finds_padding_by_its_id(tmp_path):
    source = [{"tokens": each["tokens"] - 1, "labels": n % 2} for n, each in enumerate(SOURCE)]
    assert_exact(
        tmp_path,
        "GPT2ForSequenceClassification",
        ag.Batches(source, PADDED),
        lambda model, each: cross_entropy(logits_of(model, each), torch.tensor(each["labels"])),
        config={"pad_token_id": 22},
    )


def test_batches_without_global_counts(tmp_path):
    plan = ag.bucket(LENGTHS + 2, max_tokens=288, max_shapes=1, row_multiple=8)
    batches = ag.Batches(SOURCE, plan, exact_lengths=False)
    assert_exact(tmp_path, "LlamaForCausalLM", batches, next_token_losses)


class OwnMean(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def own_share(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


@pytest.mark.parametrize("own", [{"kind": OwnMean}, {"options": {"compute_loss_func": own_share}}])
def test_a_loss_of_ones_own(tmp_path, own):
    assert_exact(tmp_path, "LlamaForCausalLM", ag.Batches(SOURCE, PACKED), next_token_losses, **own)


class OwnStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


class BareStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs, num_items_in_batch=num_items_in_batch).loss
        self.accelerator.backward(loss)
        return loss.detach()


class Uncounted(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs)
        self.accelerator.backward(loss)
        return loss.detach()


class Dividing(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs) / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class TwoPasses(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        kept = [(each, each.grad) for each in model.parameters()]
        model.zero_grad()
        super().training_step(model, inputs, num_items_in_batch)
        for weight, gradient in kept:
            weight.grad = gradient
        return super().training_step(model, inputs, num_items_in_batch)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(OwnStep, "Bart"), (OwnStep, "Llama"), (Uncounted, "Llama"), (TwoPasses, "Bart")],
)
def test_a_training_step_of_ones_own(tmp_path, kind, name):
    # One step, some of whose microbatches are filler alone.
    plan = ag.bucket(LENGTHS[:5], max_tokens=128, max_shapes=1, row_multiple=8)
    batches = ag.Batches(SOURCE[:5], plan)
    assert_exact(tmp_path, f"{name}ForCausalLM", batches, next_token_losses, kind=kind)


@pytest.mark.parametrize(
    ("kind", "cause"), [(BareStep, "does not take its loss"), (Dividing, r"scales .* by \[0.5\]")]
)
def test_a_training_step_that_would_lose_the_weights_is_refused(tmp_path, kind, cause):
    model, batches = model_of("LlamaForCausalLM"), ag.Batches(SOURCE, PADDED)
    with pytest.raises(ValueError, match=rf"{cause}.*super\(\).training_step"):
        trainer_of(tmp_path, model, batches, kind=kind, parts=2).train()
    np.testing.assert_array_equal(weights(model), weights(model_of("LlamaForCausalLM")))
    assert_exact(tmp_path, "LlamaForCausalLM", batches, next_token_losses, kind=kind, parts=1)


def test_a_loss_of_the_whole_batch_is_refused_where_steps_are_split(tmp_path):
    def root(outputs, labels, num_items_in_batch):
        return own_share(outputs, labels, 1).sqrt()

    model, batches = model_of("LlamaForCausalLM"), ag.Batches(SOURCE, PACKED)
    options = {"compute_loss_func": root}
    with pytest.raises(ValueError, match="depends on how a step is split"):
        trainer_of(tmp_path, model, batches, parts=2, options=options).train()
    assert trainer_of(tmp_path, model, batches, options=options).train().global_step == len(batches)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("check_model", [True, False])
def test_ctc_with_filler_does_not_depend_on_accumulation(tmp_path, reduction, check_model):
    rng = np.random.default_rng(0)
    clips = [
        {"audio": rng.normal(size=80 + 8 * n).astype("f4"), "text": np.arange(1, 2 + n % 3)}
        for n in range(5)
    ]
    lengths = {key: [len(clip[key]) for clip in clips] for key in ("audio", "text")}
    batches = ag.Batches(clips, ag.bucket(lengths, max_tokens=1024, max_shapes=1, row_multiple=8))

    def transform(batch):
        return {
            "input_values": batch["audio"],
            "attention_mask": batch["audio_segment_ids"].astype(np.int64),
            "labels": np.where(batch["text_segment_ids"] > 0, batch["text"], -100),
        }

    config = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "mask_time_prob": 0}
    config |= {"feat_extract_norm": "layer", "num_conv_pos_embedding_groups": 2}
    config |= {"num_conv_pos_embeddings": 2, "ctc_loss_reduction": reduction}
    model = model_of("Wav2Vec2ForCTC", **config)
    alone = [
        model(torch.tensor(c["audio"])[None], labels=torch.tensor(c["text"])[None]) for c in clips
    ]
    expected = getattr(np, reduction)([each.loss.item() for each in alone])
    for parts in (1, 8):
        options = {"transform": transform, "check_model": check_model}
        trainer = trainer_of(
            tmp_path, model, batches, parts=parts, options=options, learning_rate=0
        )
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_filler_adds_nothing_to_the_loss_that_balances_experts(tmp_path):
    lengths = 15 + np.arange(41) % 6
    source = [{"tokens": np.arange(n) + 1} for n in lengths]
    batches = ag.Batches(source, ag.bucket(lengths, max_tokens=160, max_shapes=1, row_multiple=8))
    assert any(len(step.indices) < step.num_rows for step in batches.plan)
    config = {"output_router_logits": True, "router_aux_loss_coef": 0.5}

    def losses(model, example):
        tokens = torch.as_tensor(example["tokens"])[None]
        return model(input_ids=tokens, labels=tokens).loss.expand(tokens.shape[1] - 1)

    assert_exact(tmp_path, "MixtralForCausalLM", batches, losses, config=config)


def test_packed_rows_stay_rows(tmp_path):
    model, shapes = model_of("LlamaForCausalLM"), set()
    model.get_input_embeddings().register_forward_hook(
        lambda module, inputs, _: shapes.add(inputs[0].shape) if module.training else None
    )
    trainer_of(tmp_path, model, ag.Batches(SOURCE, PACKED)).train()
    assert shapes == {(8, 32)}


def test_a_packed_encoder_decoder_model_is_refused(tmp_path):
    def transform(batch):
        return {
            "input_ids": batch["inputs"].astype(np.int64),
            "attention_mask": (batch["inputs_segment_ids"] > 0).astype(np.int64),
            "labels": np.where(batch["targets_segment_ids"] > 0, batch["targets"], -100).astype(
                int
            ),
        }

    batches = ag.Batches(PAIRS, ag.pack(PAIR_LENGTHS, max_tokens=128, row_length=32))
    model, options = model_of("T5ForConditionalGeneration"), {"transform": transform}
    with pytest.raises(ValueError, match=r"see each other.*check_model=False"):
        trainer_of(tmp_path, model, batches, options=options).train()
    options["check_model"] = False
    assert trainer_of(tmp_path, model, batches, options=options).train().global_step == len(batches)


def test_sixteen_bits_neither_hide_nor_invent_a_fault(tmp_path):
    batches = ag.Batches(SOURCE, PACKED)
    for name in ("LlamaForCausalLM", "MixtralForCausalLM"):
        assert trainer_of(tmp_path, model_of(name).bfloat16(), batches, parts=2).train().global_step
    with pytest.raises(ValueError, match="see each other"):
        trainer_of(tmp_path, model_of("BloomForCausalLM").bfloat16(), batches).train()


def test_a_model_that_sees_the_future_or_the_padding_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is_decoder=True"):
        trainer_of(tmp_path, model_of("BertLMHeadModel"), ag.Batches(SOURCE, PADDED)).train()
    batches = ag.Batches([{**each, "labels": each["tokens"] % 2} for each in SOURCE], PADDED)
    unmasked = {"transform": lambda b: {**views.hf_classification(b), "attention_mask": None}}
    model = model_of("BertForTokenClassification", initializer_range=0.2)
    with pytest.raises(ValueError, match="Padding changes the loss"):
        trainer_of(tmp_path, model, batches, options=unmasked).train()


def test_trying_the_model_leaves_no_trace(tmp_path):
    def run(check_model):
        model = model_of("GPT2LMHeadModel", resid_pdrop=0.5)
        options = {"check_model": check_model}
        trainer_of(tmp_path, model, ag.Batches(SOURCE, PACKED), options=options).train()
        return [*weights(model), torch.rand(1).item(), random.random(), np.random.rand()]  # noqa: NPY002

    assert run(True) == run(False)


def test_a_masking_collator_is_used_and_any_other_is_refused(tmp_path):
    def masking(examples):
        rows = [torch.tensor(example["input_ids"]) for example in examples]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        hidden = (torch.rand(tokens.shape) < 0.5) & (tokens > 0)
        inputs = {"input_ids": tokens.masked_fill(hidden, 1), "attention_mask": tokens.gt(0).long()}
        return {**inputs, "labels": tokens.masked_fill(~hidden, -100)}

    batches, options, seen = ag.Batches(SOURCE, PADDED), {"data_collator": masking}, []
    model = model_of("BertForMaskedLM")
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs), with_kwargs=True)
    trainer_of(tmp_path, model, batches, options=options).train()
    assert set(seen[-1]["input_ids"][seen[-1]["labels"] >= 0].tolist()) == {1}
    with pytest.raises(ValueError, match="nothing to predict"):
        trainer_of(tmp_path, model, batches).train()
    with pytest.raises(ValueError, match=r"would not be called.*TokenBudgetMixin"):
        trainer_of(tmp_path, model_of("LlamaForCausalLM"), batches, options=options).train()


@pytest.mark.filterwarnings("ignore")
def test_a_run_or_an_evaluation_without_any_target_is_an_error(tmp_path):
    def transform(batch):
        inputs = views.hf_padded(batch)
        return {"input_ids": inputs["input_ids"], "labels": np.full_like(inputs["labels"], -100)}

    batches, options = ag.Batches(SOURCE, PADDED), {"transform": transform, "check_model": False}
    trainer = trainer_of(tmp_path, model_of("LlamaForCausalLM"), batches, options=options)
    for run in (trainer.train, lambda: trainer.evaluate(batches)):
        with pytest.raises(ValueError, match="no label other than -100"):
            run()


def test_packing_under_context_parallelism_is_refused(tmp_path):
    class Halved(Trainer):
        def get_cp_size(self):
            return 2

    trainer = trainer_of(
        tmp_path, model_of("LlamaForCausalLM"), ag.Batches(SOURCE, PACKED), kind=Halved
    )
    with pytest.raises(ValueError, match="Context parallelism drops the attention mask"):
        trainer.train()


def test_the_one_private_method_that_is_used_is_still_there():
    trainer = SimpleNamespace(_prepare_input=lambda inputs: inputs)
    assert transformers.Trainer._prepare_inputs(trainer, {"a": 1}) == {"a": 1}
