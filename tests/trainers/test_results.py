"""`Trainer` follows its plan's epochs and changes, and gives outputs in the data set's order."""

import numpy as np
import pytest
import torch
import transformers

import agnoload as ag
from tests.trainers.ranks import LENGTHS, SOURCE, run_scenarios, weights
from tests.trainers.tiny import PAIR_LENGTHS, PAIRS, model_of, trainer_of

PADDED = ag.bucket(LENGTHS, max_tokens=128, max_shapes=2, row_multiple=4)
PACKED = ag.pack(LENGTHS, max_tokens=128, row_length=32, row_multiple=4)
CLASSES = [{**each, "labels": n % 3} for n, each in enumerate(SOURCE)]


def alone(model, tokens):
    return model(input_ids=torch.as_tensor(tokens)[None]).logits[0].detach().numpy()


def unpadded(rows):
    return [row[row != -100].tolist() for row in rows]


def generated(model, tokens, **options):
    return model.generate(torch.as_tensor(tokens)[None], **options)[0].tolist()


def test_epochs_are_the_plans_and_a_run_resumes_at_each(tmp_path):
    plan = ag.pack(LENGTHS, max_tokens=256, row_length=32, num_epochs=3).rebudget(
        at_step=2, max_tokens=128
    )
    ends = [
        n + 1 for n, step in enumerate(plan) if n + 1 == len(plan) or plan[n + 1].epoch > step.epoch
    ]
    assert len(set(np.diff([0, *ends]))) > 1

    def run(checkpoint=None):
        trainer = trainer_of(
            tmp_path,
            model_of("GPT2LMHeadModel", resid_pdrop=0.3),
            ag.Batches(SOURCE, plan),
            options={"eval_dataset": ag.Batches(SOURCE, PACKED)},
            num_train_epochs=3,
            eval_strategy="epoch",
            save_strategy="epoch",
        )
        trainer.train(checkpoint)
        return trainer

    whole = run()
    logs = [(log["epoch"], log["step"]) for log in whole.state.log_history if "eval_loss" in log]
    assert logs == list(enumerate(ends, 1))
    assert {path.name for path in tmp_path.iterdir()} == {f"checkpoint-{end}" for end in ends}
    for end in ends:
        resumed = run(str(tmp_path / f"checkpoint-{end}"))
        np.testing.assert_array_equal(weights(resumed.model), weights(whole.model))


def test_a_changed_plan_is_taken_in_mid_run_and_on_resume(tmp_path):
    sources = {"a": SOURCE[:30], "b": SOURCE[30:]}
    mixture = ag.mix({"a": LENGTHS[:30], "b": LENGTHS[30:]}, weights={"a": 1, "b": 1})
    plan = ag.chunk(mixture, max_tokens=36, row_length=9, overlap=1, num_epochs=1)
    changed = plan.remix(at_step=2, weights={"a": 1, "b": 3}).rebudget(at_step=3, max_tokens=18)
    assert len(changed) > len(plan)

    class Changing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **objects):
            if state.global_step == 2:
                with pytest.raises(ValueError, match="has reached step 2"):
                    trainer.set_batches(ag.Batches(sources, plan.skip(at_step=1, steps=1)))
                trainer.set_batches(ag.Batches(sources, changed))

    def make(plan, **changes):
        model = model_of("GPT2LMHeadModel", n_positions=8)
        return trainer_of(tmp_path, model, ag.Batches(sources, plan), **changes)

    trainer, planned = make(plan, options={"callbacks": [Changing()]}), make(changed)
    assert trainer.train().global_step == planned.train().global_step == len(changed)
    np.testing.assert_array_equal(weights(trainer.model), weights(planned.model))

    saving = {"lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": 4}
    trainer, resumed = (
        make(plan, options={"callbacks": [Changing()]}, **saving),
        make(plan, **saving),
    )
    trainer.train()
    resumed.train(str(tmp_path / "checkpoint-4"))
    np.testing.assert_array_equal(weights(resumed.model), weights(trainer.model))


@pytest.mark.parametrize("plan", [PADDED, PACKED])
def test_logits_of_tokens_come_by_example(tmp_path, plan):
    model = model_of("LlamaForCausalLM")
    output = trainer_of(tmp_path, model, None, parts=2).predict(ag.Batches(SOURCE, plan))
    assert output.predictions.shape[:2] == (len(SOURCE), LENGTHS.max())
    assert unpadded(output.label_ids) == [each["tokens"][1:].tolist() for each in SOURCE]
    for logits, each in zip(output.predictions, SOURCE, strict=True):
        np.testing.assert_allclose(
            logits[: len(each["tokens"])], alone(model, each["tokens"]), atol=1e-5
        )


def test_predictions_need_no_labels_but_every_example(tmp_path):
    model = model_of("BertForSequenceClassification", initializer_range=0.5)
    trainer = trainer_of(tmp_path, model, None)
    output = trainer.predict(ag.Batches(SOURCE, PADDED))
    assert output.label_ids is None
    np.testing.assert_allclose(
        output.predictions, [alone(model, e["tokens"]) for e in SOURCE], atol=1e-4
    )
    some = ag.bucket(LENGTHS, max_tokens=128, max_length=8, too_long="drop")
    with pytest.raises(ValueError, match="have no output"):
        trainer.predict(ag.Batches(SOURCE, some))


@pytest.mark.parametrize(
    "options", [{"max_new_tokens": 4, "repetition_penalty": 1.5}, {"max_length": 18}]
)
def test_each_prompt_gets_what_it_would_get_alone(tmp_path, options):
    model = model_of("GPT2LMHeadModel", initializer_range=0.5).eval()
    output = trainer_of(tmp_path, model, None).predict(ag.Batches(SOURCE, PADDED), **options)
    expected = [generated(model, e["tokens"], **options)[len(e["tokens"]) :] for e in SOURCE]
    assert unpadded(output.predictions) == expected


def test_answers_are_cut_from_prompts_and_a_model_that_minds_left_padding_is_refused(tmp_path):
    source = [
        {**e, "answer": np.arange(len(e["tokens"])) > n % 3}
        for n, e in enumerate(SOURCE)
        if len(e["tokens"]) > 3
    ]
    plan = ag.bucket([len(each["tokens"]) for each in source], max_tokens=256)
    batches = ag.Batches(source, plan, loss_mask="answer")
    model = model_of("LlamaForCausalLM", initializer_range=0.5)
    output = trainer_of(tmp_path, model, None).predict(batches, max_new_tokens=2)
    prompts = [each["tokens"][~each["answer"]] for each in source]
    expected = [generated(model, prompt, max_new_tokens=2)[len(prompt) :] for prompt in prompts]
    assert unpadded(output.predictions) == expected
    with pytest.raises(ValueError, match="after padding on the left"):
        trainer_of(tmp_path, model_of("BartForCausalLM"), None).predict(batches, max_new_tokens=2)


def scores(folder):
    options = {
        "compute_metrics": lambda p: {"right": (p.predictions == p.label_ids).mean()},
        "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
    }
    model = model_of("BertForSequenceClassification", num_labels=3, initializer_range=0.5)
    trainer = trainer_of(folder, model, None, parts=2, options=options)
    # With one example in all, the second rank has only filler.
    one = ag.Batches(CLASSES[:1], ag.bucket(LENGTHS[:1], max_tokens=64, row_multiple=4))
    return trainer.predict(ag.Batches(CLASSES, PADDED)), trainer.predict(one)


def ordinary_evaluation(folder):
    trainer = trainer_of(folder, model_of("BertForSequenceClassification"), None)
    return trainer.evaluate([{"input_ids": [1, 2], "labels": 0}] * 16)["eval_loss"]


def translations(folder):
    trainer = trainer_of(folder, model_of("T5ForConditionalGeneration"), None)
    plan = ag.bucket(PAIR_LENGTHS, max_tokens=256, max_shapes=2, row_multiple=2)
    return trainer.predict(ag.Batches(PAIRS, plan), max_new_tokens=2)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_scenarios(
        2, tmp_path_factory.mktemp("results"), [scores, ordinary_evaluation, translations]
    )


def test_metrics_on_two_ranks_are_of_every_example_once(results):
    model = model_of("BertForSequenceClassification", num_labels=3, initializer_range=0.5)
    classes = np.array([alone(model, each["tokens"]).argmax() for each in SOURCE])
    labels = np.arange(len(SOURCE)) % 3
    for output, of_one in results[scores]:
        assert (output.predictions.tolist(), output.label_ids.tolist()) == ([*classes], [*labels])
        assert output.metrics["test_right"] == (classes == labels).mean()
        assert of_one.predictions.tolist() == [classes[0]]


def test_the_loss_of_an_ordinary_data_set_does_not_grow_with_the_ranks(results):
    model = model_of("BertForSequenceClassification")
    expected = model(torch.tensor([[1, 2]]), labels=torch.tensor([0])).loss.item()
    assert results[ordinary_evaluation] == pytest.approx([expected] * 2, rel=1e-5)


def test_translations_on_two_ranks_come_in_order(results):
    model = model_of("T5ForConditionalGeneration")
    expected = [generated(model, pair["inputs"], max_new_tokens=2) for pair in PAIRS]
    for output in results[translations]:
        assert unpadded(output.predictions) == expected
        assert unpadded(output.label_ids) == [pair["targets"].tolist() for pair in PAIRS]
