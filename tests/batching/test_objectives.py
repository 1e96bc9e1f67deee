"""Augmentation, lengths that are only bounds, joined sequences and truncation from the start."""

import pickle

import numpy as np
import pytest

import agnoload as ag
from agnoload import views

LENGTHS = np.random.default_rng(0).integers(1, 30, 40)
SOURCE = [{"tokens": np.arange(1, n + 1)} for n in LENGTHS]


def add_noise(example, rng):
    example["tokens"] += 100 * rng.integers(1, 10**6)
    return example


def noise_by_visit(batches):
    """For each pass and example: the noise of all its pieces."""
    found = {}
    for step, batch in zip(batches.plan, batches, strict=True):
        for piece, epoch in zip(views.unpack(batch, batch["tokens"]), step.passes, strict=True):
            assert (piece.values % 100 == piece.start + 1 + np.arange(len(piece.values))).all()
            found.setdefault((epoch, piece.example), set()).update((piece.values // 100).tolist())
    return found


def test_noise_depends_on_the_seed_source_pass_and_example_and_nothing_else(tmp_path):
    store = ag.write_store(tmp_path / "store", SOURCE)
    mixture = ag.mix({"a": LENGTHS, "b": LENGTHS})

    def noise(source, planner=ag.pack, **options):
        plan = planner(mixture, max_tokens=64, num_epochs=2, **options)
        return noise_by_visit(ag.Batches({"a": source, "b": source}, plan, augment=add_noise))

    first = noise(SOURCE, row_length=32)
    assert len(set().union(*first.values())) == len(first) == 160
    assert noise(store, row_length=8, too_long="split") == first
    assert noise(SOURCE, ag.bucket) == noise(store, ag.chunk, row_length=8) == first
    assert not set().union(*noise(SOURCE, row_length=32, seed=1).values()) & first[0, 0]


def test_augmented_shards_join_into_the_same_batch_in_any_process():
    plan = ag.pack(LENGTHS, max_tokens=64, row_length=16, too_long="split", row_multiple=4)
    batches = ag.Batches(SOURCE, plan, augment=add_noise)
    shards = [pickle.loads(pickle.dumps(batches.with_shard(k, 4)))[3]["tokens"] for k in range(4)]
    assert np.array_equal(np.concatenate(shards), batches[3]["tokens"])


def test_the_stream_of_noise_is_pinned():
    """A resumed run must draw what the first drew, so this is part of the saved state's meaning."""
    batches = ag.Batches(SOURCE, ag.bucket(LENGTHS, max_tokens=64, seed=7), augment=add_noise)
    rng = np.random.Generator(np.random.Philox(counter=[0, 0, 0, 5], key=[7, 0]))
    assert noise_by_visit(batches)[0, 5] == {rng.integers(1, 10**6)}


def test_random_labels_are_counted_by_a_host_that_has_the_whole_step():
    def hide(example, rng):
        is_hidden = rng.random(len(example["tokens"])) < 0.3
        labels = np.where(is_hidden, example["tokens"], -100)
        return {"tokens": np.where(is_hidden, 99, example["tokens"]), "labels": labels}

    batches = ag.Batches(SOURCE, ag.bucket(LENGTHS, max_tokens=128, row_multiple=2), augment=hide)
    for batch, half in zip(batches, batches.with_shard(1, 2), strict=True):
        found = views.hf_classification(batch)
        assert np.array_equal(found["labels"] != -100, found["input_ids"] == 99)
        assert batch["labels_num_tokens"] == (batch["tokens"] == 99).sum()
        assert "labels_num_tokens" not in half


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"too_long": "split"},
        {"too_long": "truncate"},
        {"too_long": "truncate", "keep_last": True},
        {"too_long": "truncate_start"},
    ],
)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("slack", [0, 7])
def test_examples_may_be_shorter_than_planned(options, packed, slack):
    limit, source = 16 if options else 40, [{**e, "twice": 2 * e["tokens"]} for e in SOURCE]
    shape = {"row_length" if packed else "max_length": limit, "max_tokens": 80, **options}
    plan = (ag.pack if packed else ag.bucket)(LENGTHS + slack, **shape)
    batches, pieces = ag.Batches(source, plan, exact_lengths=not slack), []
    for step, batch in zip(plan, batches, strict=True):
        assert batch["tokens"].shape == step.shape["tokens"]
        assert ("tokens_num_tokens" in batch) == (not slack)
        assert np.array_equal(batch["twice"], 2 * batch["tokens"])
        view = views.next_tokens(views.add_counts(batch))
        assert view.num_targets == view.weights.sum()
        pieces += [piece for piece in views.unpack(batch, batch["tokens"]) if len(piece.values)]
    lengths = [len(e["tokens"]) for e in SOURCE] if options.get("too_long") == "split" else None
    outputs = views.in_dataset_order(pieces, len(SOURCE), lengths=lengths)
    for found, example in zip(outputs, SOURCE, strict=True):
        tokens = example["tokens"].tolist()
        kept = {"split": tokens, "truncate_start": tokens[-limit:]}.get(options.get("too_long"))
        kept = kept or tokens[:limit]
        assert found.tolist() == (kept[:-1] + tokens[-1:] if options.get("keep_last") else kept)


@pytest.mark.parametrize("pad_to", [12, lambda lengths: lengths["audio"] // 100 + 1])
def test_audio_needs_no_segment_ids_and_its_transcript_no_budget(pad_to):
    rng = np.random.default_rng(0)
    samples = rng.integers(200, 1000, 20)
    source = [
        {"audio": rng.normal(size=n).astype(np.float32), "text": np.arange(1, n // 100)}
        for n in samples
    ]
    plan = ag.bucket({"audio": samples + 50}, max_tokens=4400, row_multiple=2, max_shapes=3)
    options = {"exact_lengths": ["audio"], "lengths_only": ["audio"], "extra_keys": ["lengths"]}
    batches = ag.Batches(source, plan, shard=(1, 2), pad_to={"text": pad_to}, **options)
    for step, batch in zip(plan, batches, strict=True):
        assert not {"audio_segment_ids", "audio_positions", "text_num_tokens"} & set(batch)
        assert {name: batch[name].shape for name in source[0]} in batches.shapes
        assert {k: v.shape for k, v in batches.dummy(step.shape).items()} == {
            k: v.shape for k, v in batch.items()
        }
        for row in np.flatnonzero(batch["example_ids"] >= 0):
            for name, values in source[batch["example_ids"][row]].items():
                assert batch[f"{name}_lengths"][row] == len(values)
                assert np.array_equal(np.trim_zeros(batch[name][row], "b"), values)
    whole = views.add_counts(batches.with_shard(0, 1)[0])
    for name in source[0]:
        assert whole[f"{name}_num_tokens"] == whole[f"{name}_lengths"].sum()


@pytest.mark.parametrize("stored", [False, True])
def test_joined_inputs_are_a_prefix_that_sees_itself_and_carries_no_loss(stored, tmp_path):
    source = [{"inputs": [1, 2], "targets": [3, 4]}, {"inputs": [], "targets": [5, 6]}]
    source = ag.write_store(tmp_path / "store", source) if stored else source
    plan = ag.pack([4, 2], max_tokens=7, row_length=7)
    batch = ag.Batches(source, plan, join=["inputs", "targets"])[0]
    view = views.next_tokens(batch)
    assert view.inputs.tolist() == [[1, 2, 3, 4, 5, 6, 0]] and "inputs" not in batch
    assert view.targets.tolist() == [[0, 3, 4, 0, 6, 0, 0]] and view.num_targets == 3
    more = views.prefix_mask(batch) & ~views.causal_mask(batch)
    assert np.argwhere(more[0, 0]).tolist() == [[0, 1]]


def fails(example, rng):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": 3}, "no function"),
        ({"augment": lambda e, rng: None}, "Example 0 is None"),
        ({"augment": fails}, r"Example \d was being augmented"),
        ({"augment": lambda e, rng: {"tokens": [1]}}, "pass exact_lengths=False"),
        (
            {"augment": lambda e, rng: {"tokens": [1] * 4}, "exact_lengths": False},
            r"Example \d has length 4 in 'tokens', but the plan has at most \d",
        ),
        (
            {
                "augment": lambda e, rng: {**e, "more": [1]},
                "aligned": {"more": "tokens"},
                "exact_lengths": False,
            },
            "which it follows",
        ),
        ({"exact_lengths": "tokens"}, "one string"),
        ({"exact_lengths": ["nope"]}, "unknown planned feature 'nope'"),
        ({"lengths_only": ["nope"]}, "unknown planned feature 'nope'"),
        ({"extra_keys": ["source"]}, "extra_keys='source' is unknown"),
        ({"pad_to": {"tokens": 3}}, "which the plan pads"),
        ({"pad_to": {"text": 1}}, "has length 2 in 'text', but the plan has at most 1"),
        ({"pad_to": {"text": 3}}, "share a row, and have 4 tokens in 'text'"),
        ({"join": ["text"]}, "joins nothing"),
        ({"join": ["text", "text"]}, "which join would replace"),
    ],
)
def test_bad_options_are_refused_with_the_way_out(options, message):
    source = [{"tokens": [1, 2, 3], "text": [4, 5]}, {"tokens": [1, 2], "text": [6, 7]}]
    with pytest.raises((ValueError, KeyError), match=message):
        list(ag.Batches(source, ag.pack([3, 2], max_tokens=5, row_length=5), **options))
