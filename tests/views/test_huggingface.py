"""The Hugging Face views against real models: a batch's loss is that of its examples one by one."""

import numpy as np
import pytest
import torch
import transformers

import agnoload as ag
from agnoload import views
from tests.batching.test_masks import tokenised

SIZES = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def build(kind, config):
    torch.manual_seed(0)
    return kind(config).eval().requires_grad_(False)


def tensors(batch):
    return {key: torch.from_numpy(value) for key, value in batch.items()}


def real_tokens(example, name):
    return torch.from_numpy(example[name][example["attention_mask"] > 0])[None]


@pytest.fixture(scope="module")
def gpt2():
    """It has absolute positions, which padding on the left would shift."""
    config = transformers.GPT2Config(**SIZES, n_positions=16, initializer_range=0.5)
    return build(transformers.GPT2LMHeadModel, config)


@pytest.mark.parametrize("view", [views.hf_padded, views.hf_packed, views.hf_padding_free])
def test_a_causal_loss_is_that_of_the_examples_alone(gpt2, view):
    source = tokenised(6)
    lengths = {"input_ids": [len(example["input_ids"]) for example in source]}
    if view is views.hf_padded:
        plan = ag.bucket(lengths, max_tokens=128, max_shapes=1, row_multiple=8)
    else:
        plan = ag.pack(lengths, max_tokens=256, row_length=32, row_multiple=8)
    total = count = 0
    for example in source:
        labels = real_tokens(example, "labels")
        loss = gpt2(real_tokens(example, "input_ids"), labels=labels, num_items_in_batch=1).loss
        total, count = total + loss, count + (labels[:, 1:] != -100).sum()
    (batch,) = ag.Batches(source, plan)
    for parts in (1, 8):
        inputs = [view(part) for part in views.microbatches(tensors(batch), parts)]
        assert all(
            each["attention_mask"].any(1).all() for each in inputs if view is views.hf_padded
        )
        torch.testing.assert_close(sum(gpt2(**each).loss for each in inputs), total / count)


def test_generation_from_the_left_gives_each_prompts_own_output(gpt2):
    source = [{"tokens": np.arange(2, 2 + n)} for n in (5, 1, 3)]
    (batch,) = ag.Batches(source, ag.bucket([5, 1, 3], max_tokens=20, max_shapes=1, row_multiple=4))
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    outputs = gpt2.generate(**views.hf_generation(tensors(batch)), **options)[:, -4:]
    found = views.in_dataset_order(views.unpack_examples(batch, outputs), 3)
    for example, tokens in zip(source, found, strict=True):
        alone = gpt2.generate(torch.from_numpy(example["tokens"])[None], **options)
        assert tokens.tolist() == alone[0, -4:].tolist()


def test_an_encoder_decoder_loss_is_that_of_the_examples_alone():
    config = transformers.T5Config(**SIZES, d_kv=8, d_ff=16, decoder_start_token_id=0)
    model = build(transformers.T5ForConditionalGeneration, config)
    source = [{"inputs": [3, 4, 5], "targets": [6, 1]}, {"inputs": [7], "targets": [8, 9, 2, 1]}]
    lengths = {"inputs": [3, 1], "targets": [2, 4]}
    (batch,) = ag.Batches(source, ag.bucket(lengths, max_tokens=16, max_shapes=1, row_multiple=4))
    alone = [
        model(torch.tensor([e["inputs"]]), labels=torch.tensor([e["targets"]])) for e in source
    ]
    expected = (2 * alone[0].loss + 4 * alone[1].loss) / 6
    torch.testing.assert_close(model(**views.hf_seq2seq(tensors(batch))).loss, expected)


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("Sequence", [1, 0]),
        ("Sequence", [[0.5], [-2.0]]),
        ("Sequence", [[0.0, 1.0, 1.0], [1.0, 0.0, 1.0]]),
        ("Token", [[1, 0, -100], [0, 1]]),
    ],
)
def test_filler_changes_no_classification_loss_and_every_label_counts(task, labels):
    classes = np.size(labels[0]) if isinstance(np.ravel(labels[0])[0], float) else 2
    config = transformers.BertConfig(**SIZES, intermediate_size=16, num_labels=classes)
    model = build(getattr(transformers, f"BertFor{task}Classification"), config)
    ids = [[3, 4, 5], [6, 7]]
    source = [
        {"input_ids": each, "token_type_ids": [1] * len(each), "labels": label}
        for each, label in zip(ids, labels, strict=True)
    ]
    plan = ag.bucket({"input_ids": [3, 2]}, max_tokens=12, max_shapes=1, row_multiple=4)
    (batch,) = ag.Batches(source, plan)
    alone = [model(**{k: torch.tensor([v]) for k, v in example.items()}) for example in source]
    outputs = model(**views.hf_classification(tensors(batch)))
    torch.testing.assert_close(outputs.loss, (alone[0].loss + alone[1].loss) / 2)
    unpack = views.unpack if task == "Token" else views.unpack_examples
    for logits, own in zip(
        views.in_dataset_order(unpack(batch, outputs.logits), 2), alone, strict=True
    ):
        np.testing.assert_allclose(logits, own.logits[0], atol=1e-6)
    parts = [views.hf_classification(part) for part in views.microbatches(batch, 4)]
    assert sum((part["labels"] == -100).all() for part in parts) == 2


@pytest.mark.parametrize("view", [views.hf_seq2seq, views.hf_classification, views.hf_generation])
def test_packed_rows_are_refused_where_examples_would_see_each_other(view):
    (batch,) = ag.Batches([{"tokens": [1, 2]}] * 2, ag.pack([2, 2], max_tokens=4, row_length=4))
    with pytest.raises(ValueError, match="Plan with bucket"):
        view(batch)


@pytest.mark.parametrize("name", ["Roberta", "Llama"])
def test_a_classifier_gives_each_example_its_own_score_whatever_the_padding(name):
    sizes = {**SIZES, "intermediate_size": 16, "pad_token_id": 1, "initializer_range": 0.2}
    config = getattr(transformers, f"{name}Config")(**sizes)
    model = build(getattr(transformers, f"{name}ForSequenceClassification"), config).eval()
    source = [
        {"input_ids": [0, 0, 7, 8], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [3, 4, 5], "attention_mask": [1, 1, 1]},
    ]
    plan = ag.bucket({"input_ids": [4, 3]}, max_tokens=8, max_shapes=1, shuffle=False)
    batch = tensors(ag.Batches(source, plan)[0])
    with pytest.raises(ValueError, match=r"pad_token_id=model\.config"):
        views.hf_classification(batch)
    inputs = views.hf_classification(batch, pad_token_id=1)
    alone = [model(torch.tensor([tokens])).logits[0] for tokens in ([7, 8], [3, 4, 5])]
    torch.testing.assert_close(model(**inputs).logits, torch.stack(alone))
    pieces = views.unpack(views.pad_right(batch), inputs["input_ids"])
    assert [piece.values.tolist() for piece in pieces] == [[7, 8], [3, 4, 5]]


def test_an_encoder_gets_inputs_that_were_padded_on_the_left_at_the_start_of_their_rows():
    source = [
        {"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1], "labels": [3, 4, 2]},
        {"input_ids": [7, 8, 9], "attention_mask": [1, 1, 1], "labels": [2]},
    ]
    lengths = {"input_ids": [4, 3], "labels": [3, 1]}
    batch = ag.Batches(source, ag.bucket(lengths, max_tokens=8, max_shapes=1, shuffle=False))[0]
    inputs = views.hf_seq2seq(batch)
    assert inputs["input_ids"].tolist() == [[5, 6, 0, 0], [7, 8, 9, 0]]
    assert inputs["attention_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 0]]
