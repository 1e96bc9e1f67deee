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
from tests.trainers.ranks import VOCABULARY, run_scenarios, weights
from tests.trainers.tiny import (
    PAIRS,
    arguments,
    descend,
    mean_loss,
    model_of,
    next_token_losses,
    target_losses,
)

COUNT, EPOCHS, BUDGET, SAVED, KILLED = 20, 3, 44, 5, 6
# The first token of an example is its number plus 1.
EXAMPLES = [
    {"tokens": [n + 1] + [(n + k) % 20 + 1 for k in range(2 + n * 7 % 9)]} for n in range(COUNT)
]

pytestmark = pytest.mark.filterwarnings("error:The model could not be tried")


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
    whole = run_scenarios(2, folder / "first", [whole_runs, killed_runs])[whole_runs]
    for name in ("SFT", "DPO"):
        state = json.loads(
            (folder / f"first/{name}/checkpoint-{SAVED}/trainer_state.json").read_text()
        )
        assert state["epoch"] % 1
    return whole, run_scenarios(2, folder / "second", [resumed_runs])[resumed_runs]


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
    for whole, resumed in zip(*runs, strict=True):
        assert resumed[name][0] == whole[name][0][SAVED:]
        np.testing.assert_array_equal(resumed[name][1], whole[name][1])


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
