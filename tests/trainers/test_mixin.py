"""Trainers with their own data set and collator, under a token budget."""

import json
import os
import signal

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import logsigmoid

from agnoload.adapters.transformers import TokenBudgetMixin
from tests.trainers.ranks import VOCABULARY, error_of, run_scenarios, weights
from tests.trainers.tiny import (
    PAIRS,
    arguments,
    descend,
    mean_loss,
    model_of,
    next_token_losses,
    target_losses,
    with_lora,
)

COUNT, EPOCHS, BUDGET, SAVED, KILLED = 20, 3, 44, 5, 6
# The first token of an example is its number plus 1.
EXAMPLES = [
    {"tokens": [n + 1] + [(n + k) % 20 + 1 for k in range(2 + n * 7 % 9)]} for n in range(COUNT)
]


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = {"pad_token": "w0", "eos_token": f"w{VOCABULARY - 1}", "mask_token": "w21"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names)


def under_budget(trainer, **options):
    """Also gives the list to which each step's microbatches of tokens are added."""

    class Budgeted(TokenBudgetMixin, trainer):
        def get_batch_samples(self, *args):
            parts, count = super().get_batch_samples(*args)
            seen.append([part["input_ids"].tolist() for part in parts])
            return parts, count

    seen = []
    return Budgeted(**{"max_tokens": BUDGET, "processing_class": tokenizer(), **options}), seen


def preference(tokens):
    return tokens[:1], tokens[1:], tokens[:0:-1][:3]


def trl_trainer(name, folder, **changes):
    if name == "SFT":
        rows = [{"input_ids": each["tokens"]} for each in EXAMPLES]
    else:
        texts = [
            [" ".join(f"w{t}" for t in part) + " " for part in preference(e["tokens"])]
            for e in EXAMPLES
        ]
        rows = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in texts]
    changes |= {"num_train_epochs": EPOCHS, "eval_strategy": "epoch", "bf16": False}
    changes.setdefault("gradient_accumulation_steps", 2)
    data = datasets.Dataset.from_list(rows)
    return under_budget(
        getattr(trl, f"{name}Trainer"),
        model=model_of("LlamaForCausalLM", initializer_range=0.2),
        args=arguments(folder / name, getattr(trl, f"{name}Config"), **changes),
        train_dataset=data,
        eval_dataset=data,
        **({"ref_model": model_of("LlamaForCausalLM")} if name == "DPO" else {}),
    )


def preference_losses(model, example, reference=[]):  # noqa: B006
    reference[:] = reference or [model_of("LlamaForCausalLM")]
    prompt, *answers = preference(example["tokens"])
    chosen, rejected = (
        sum(
            sign * next_token_losses(m, {"tokens": [*prompt, *answer, VOCABULARY - 1]}).sum()
            for sign, m in [(-1, model), (1, reference[0])]
        )
        for answer in answers
    )
    return -logsigmoid(0.1 * (chosen - rejected))


def whole_runs(folder):
    found = {}
    for name in ("SFT", "DPO"):
        trainer, seen = trl_trainer(name, folder)
        trainer.train()
        found[name] = seen, weights(trainer.model), trainer.state.log_history
    return found


def other_data(shift):
    """The same lengths, with other tokens."""
    rows = [{"input_ids": [(token + shift) % 20 + 1 for token in e["tokens"]]} for e in EXAMPLES]
    return datasets.Dataset.from_list(rows)


def plain_trainer(folder, data, **options):
    options["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    args = arguments(folder, save_strategy="steps", save_steps=2, max_steps=3)
    model = model_of("LlamaForCausalLM")
    return under_budget(
        transformers.Trainer, model=model, args=args, train_dataset=data, **options
    )[0]


def ranks_that_differ(folder):
    trainer = plain_trainer(folder, other_data(dist.get_rank()))
    return error_of(trainer.train), trainer.state.global_step


class Killing(transformers.TrainerCallback):
    def __init__(self, kills):
        self.kills = kills

    def on_step_end(self, args, state, control, **objects):
        if state.global_step == KILLED:
            dist.barrier()
            self.kills and os.kill(os.getpid(), signal.SIGKILL)
            raise InterruptedError


def killed_runs(folder):
    """One process can be killed only once, so the first trainer is ended by an exception."""
    for name in ("SFT", "DPO"):
        trainer, _ = trl_trainer(name, folder, save_strategy="steps", save_steps=SAVED)
        trainer.add_callback(Killing(kills=name == "DPO"))
        with pytest.raises(InterruptedError):
            trainer.train()


def resumed_runs(folder):
    found = {}
    for name in ("SFT", "DPO"):
        trainer, seen = trl_trainer(name, folder.parent / "first")
        trainer.train(resume_from_checkpoint=True)
        found[name] = seen, weights(trainer.model)
    other, _ = trl_trainer("SFT", folder.parent / "first", gradient_accumulation_steps=1)
    with pytest.raises(ValueError, match="Resume as the run was started"):
        other.train(resume_from_checkpoint=True)
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    for name in ("first", "second"):
        (folder / name).mkdir()
    first = run_scenarios(2, folder / "first", [whole_runs, ranks_that_differ, killed_runs])
    for name in ("SFT", "DPO"):
        state = json.loads(
            (folder / f"first/{name}/checkpoint-{SAVED}/trainer_state.json").read_text()
        )
        assert state["epoch"] % 1
    resumed = run_scenarios(2, folder / "second", [resumed_runs])[resumed_runs]
    return first[whole_runs], resumed, first[ranks_that_differ]


def examples_by_step(ranks):
    steps = zip(*ranks, strict=True)
    return [
        [n for parts in step for rows in parts for n in {row[0] - 1 for row in rows}]
        for step in steps
    ]


@pytest.mark.parametrize(
    ("name", "losses"), [("SFT", next_token_losses), ("DPO", preference_losses)]
)
def test_trl_on_two_ranks_sees_every_example_once_and_has_the_exact_loss(runs, name, losses):
    seen, trained, logs = zip(*(rank[name] for rank in runs[0]), strict=True)
    steps = examples_by_step(seen)
    epochs = np.array_split(np.arange(len(steps)), EPOCHS)
    orders = [[n for step in epoch for n in steps[step]] for epoch in epochs]
    assert [sorted(order) for order in orders] == [list(range(COUNT))] * EPOCHS
    assert orders[0] != orders[1]
    sizes = [np.shape(rows) for rank in seen for step in rank for rows in step]
    assert max(map(np.prod, sizes)) <= BUDGET
    assert len({rows for rows, _ in sizes}) > 1
    model = descend(model_of("LlamaForCausalLM", initializer_range=0.2), steps, losses, EXAMPLES)
    np.testing.assert_allclose(trained[0], weights(model), atol=1e-5)
    evaluations = [log for log in logs[0] if "eval_loss" in log]
    assert [log["epoch"] for log in evaluations] == [1, 2, 3]
    expected = mean_loss(model, losses, EXAMPLES).item()
    assert evaluations[-1]["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_trl_resumes_exactly_after_a_kill(runs, name):
    for whole, resumed in zip(*runs[:2], strict=True):
        assert resumed[name][0] == whole[name][0][SAVED:]
        np.testing.assert_array_equal(resumed[name][1], whole[name][1])


def test_ranks_with_other_data_are_refused_before_the_first_update(runs):
    for error, step in runs[2]:
        assert "the hash of the data set's 'input_ids' is" in error and step == 0


def test_a_resume_on_other_data_is_refused_unless_it_is_accepted(tmp_path):
    plain_trainer(tmp_path, other_data(0)).train()
    saved = str(tmp_path / "checkpoint-2")
    with pytest.raises(ValueError, match=r"other data.*accept_other_data=True"):
        plain_trainer(tmp_path, other_data(1)).train(saved)
    assert (
        plain_trainer(tmp_path, other_data(1), accept_other_data=True).train(saved).global_step == 3
    )


def test_seq2seq_trains_exactly_and_generates_in_order(tmp_path):
    pairs = [
        {"inputs": e["tokens"], "targets": p["targets"]}
        for e, p in zip(EXAMPLES, PAIRS, strict=False)
    ]
    data = [{"input_ids": pair["inputs"], "labels": pair["targets"].tolist()} for pair in pairs]
    changes = {"predict_with_generate": True, "gradient_accumulation_steps": 3}
    trainer, seen = under_budget(
        transformers.Seq2SeqTrainer,
        model=model_of("T5ForConditionalGeneration"),
        args=arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **changes),
        train_dataset=data,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer()),
    )
    trainer.train()
    model = model_of("T5ForConditionalGeneration")
    descend(model, examples_by_step([seen]), target_losses, pairs)
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=1e-5)
    output = trainer.predict(data, max_new_tokens=2)
    assert output.metrics["test_loss"] == pytest.approx(
        mean_loss(model, target_losses, pairs).item(), rel=1e-4
    )
    for tokens, pair in zip(output.predictions, pairs, strict=True):
        expected = model.generate(torch.tensor([pair["inputs"]]), max_new_tokens=2)[0].tolist()
        assert tokens[: len(expected)].tolist() == expected


def test_a_random_collator_resumes_exactly(tmp_path):
    def run(checkpoint=None):
        trainer, seen = under_budget(
            transformers.Trainer,
            model=model_of("BertForMaskedLM", hidden_dropout_prob=0.2),
            args=arguments(tmp_path, num_train_epochs=2, save_strategy="steps", save_steps=1),
            train_dataset=[{"input_ids": each["tokens"]} for each in EXAMPLES],
            data_collator=transformers.DataCollatorForLanguageModeling(
                tokenizer(), mlm_probability=0.5
            ),
        )
        trainer.train(checkpoint)
        return seen, weights(trainer.model)

    seen, trained = run()
    for step in (1, len(seen) // 2):
        resumed = run(str(tmp_path / f"checkpoint-{step}"))
        assert resumed[0] == seen[step:]
        np.testing.assert_array_equal(resumed[1], trained)


def test_trainers_that_choose_or_generate_their_own_examples_are_refused(tmp_path):
    class Weighted(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return torch.utils.data.WeightedRandomSampler(range(COUNT), COUNT)

    model, rows = model_of("LlamaForCausalLM"), [{"input_ids": e["tokens"]} for e in EXAMPLES]
    trainer, _ = under_budget(Weighted, model=model, args=arguments(tmp_path), train_dataset=rows)
    with pytest.raises(ValueError, match="WeightedRandomSampler, which the token budget"):
        trainer.train()
    trainer, _ = under_budget(
        trl.GRPOTrainer,
        model=model,
        args=arguments(tmp_path, trl.GRPOConfig, bf16=False),
        train_dataset=datasets.Dataset.from_list([{"prompt": "w1 w2"}] * 8),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
    )
    with pytest.raises(ValueError, match="generates its own sequences"):
        trainer.train()


def test_trl_trains_lora_exactly(tmp_path):
    trainer, seen = under_budget(
        trl.SFTTrainer,
        model=with_lora(model_of("LlamaForCausalLM")),
        args=arguments(tmp_path, trl.SFTConfig, gradient_accumulation_steps=2, bf16=False),
        train_dataset=datasets.Dataset.from_list([{"input_ids": e["tokens"]} for e in EXAMPLES]),
    )
    before = weights(trainer.model)
    trainer.train()
    steps = [[row[0] - 1 for part in parts for row in part] for parts in seen]
    expected = descend(with_lora(model_of("LlamaForCausalLM")), steps, next_token_losses, EXAMPLES)
    assert np.abs(weights(expected) - before).max() > 1e-3
    np.testing.assert_allclose(weights(trainer.model), weights(expected), atol=3e-6)


def test_rows_that_trl_has_packed_are_tried(tmp_path):
    def train(name):
        args = arguments(
            tmp_path, trl.SFTConfig, bf16=False, packing=True, max_length=20, max_steps=1
        )
        data = datasets.Dataset.from_list([{"input_ids": each["tokens"]} for each in EXAMPLES])
        return under_budget(trl.SFTTrainer, model=model_of(name), args=args, train_dataset=data)[
            0
        ].train()

    assert train("LlamaForCausalLM").global_step == 1
    with pytest.raises(ValueError, match="see each other"):
        train("BloomForCausalLM")


def test_trl_adds_the_loss_that_balances_experts_once(tmp_path):
    data = datasets.Dataset.from_list([{"input_ids": EXAMPLES[1]["tokens"]}] * 8)
    model, tokens = model_of("MixtralForCausalLM"), torch.tensor([EXAMPLES[1]["tokens"]])
    outputs = model(tokens, labels=tokens, output_router_logits=True)
    plain = model(tokens, labels=tokens).loss
    changes = {"gradient_accumulation_steps": 2, "router_aux_loss_coef": 0.5, "learning_rate": 0}
    args = arguments(tmp_path, trl.SFTConfig, bf16=False, **changes)
    trainer, _ = under_budget(trl.SFTTrainer, model=model, args=args, train_dataset=data)
    expected = (plain + 0.5 * outputs.aux_loss).item()
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_mistakes_stop_with_the_fix(tmp_path):
    def train(name="LlamaForCausalLM", **options):
        data = datasets.Dataset.from_list([{"input_ids": e["tokens"]} for e in EXAMPLES])
        options = {
            "train_dataset": data,
            "data_collator": transformers.DataCollatorWithFlattening(),
            **options,
        }
        trainer, _ = under_budget(
            transformers.Trainer, model=model_of(name), args=arguments(tmp_path), **options
        )
        return trainer.train()

    assert train().global_step > 1
    with pytest.raises(ValueError, match="let it pad instead"):
        train("BloomForCausalLM")
    left = tokenizer()
    left.padding_side = "left"
    with pytest.raises(ValueError, match="padding_side = 'right'"):
        train(data_collator=transformers.DataCollatorForLanguageModeling(left, mlm=False))
    with pytest.raises(ValueError, match="one length for each example"):
        train(lengths=[3, 4])
    with pytest.raises(ValueError, match="cannot cut what the collator makes"):
        train(sampler_options={"too_long": "truncate"})
    unlabelled = [{"input_ids": [1, 2], "labels": [-100, -100]}] * 2
    with pytest.raises(ValueError, match="2 of 2 examples have no label"):
        train(train_dataset=datasets.Dataset.from_list(unlabelled))
    with pytest.warns(UserWarning, match="2 of 3 examples have no label"):
        rows = [*unlabelled, {"input_ids": [1, 2], "labels": [1, 2]}]
        train(train_dataset=datasets.Dataset.from_list(rows))
    with pytest.raises(TypeError, match="Name it first"):
        type("Late", (transformers.Trainer, TokenBudgetMixin), {})
