"""Batches of chunked and changed plans, and what they say about where their tokens came from."""

import json
import warnings

import numpy as np
import pytest

import agnoload as ag
from agnoload import views


def corpus(count, longest, first=1, seed=0):
    """Every token is another number, and they rise through the documents."""
    lengths = np.random.default_rng(seed).integers(0, longest, count)
    documents = np.split(first + np.arange(lengths.sum()), lengths.cumsum()[:-1])
    return [
        {"tokens": tokens, "flags": tokens % 3, "label": k} for k, tokens in enumerate(documents)
    ]


def lengths_of(source):
    return np.array([len(example["tokens"]) for example in source])


def form(batch):
    return {key: (value.shape, value.dtype) for key, value in batch.items()}


@pytest.mark.parametrize(("longest", "width"), [(12, 9), (100, 9), (2000, 513)])
@pytest.mark.parametrize("stored", [False, True])
def test_overlapping_rows_predict_every_token_once(longest, width, stored, tmp_path):
    examples = corpus(30, longest)
    source = ag.write_store(tmp_path / "s", examples) if stored else examples
    total, firsts = (
        lengths_of(examples).sum(),
        [e["tokens"][0] for e in examples if len(e["tokens"])],
    )
    plan = ag.chunk(
        lengths_of(examples), max_tokens=4 * width, row_length=width, overlap=1, row_multiple=2
    )
    with warnings.catch_warnings(action="ignore"):
        batches = ag.Batches(source, plan, loss_mask="flags")
    for across in (False, True):
        for loss_mask in (False, None):
            found = []
            for batch, half in zip(batches, batches.with_shard(1, 2), strict=True):
                options = {"across_documents": across, "loss_mask": loss_mask}
                view = views.shift_rows(batch, **options)
                on = view.weights > 0
                assert view.inputs.shape == view.positions.shape == (4, width - 1)
                assert view.num_targets == on.sum() == views.shift_rows(half, **options).num_targets
                assert (view.inputs[on] % total + 1 == view.targets[on]).all()
                assert view.segment_ids.max() == 1 or not across
                found += view.targets[on].tolist()
            expected = np.setdiff1d(np.arange(1, total + 1), [1] if across else firsts)
            expected = expected if loss_mask is False else expected[expected % 3 > 0]
            assert sorted(set(found) - {1}) == expected.tolist() and len(set(found)) == len(found)
    assert form(next(batches.dummies())) == form(batches[0])


def test_across_documents_every_step_has_as_many_targets():
    source = corpus(30, 40)
    options = {"overlap": 1, "num_steps": 40, "remainder": "drop"}
    plan = ag.chunk(lengths_of(source), max_tokens=36, row_length=9, **options)
    for batch in ag.Batches(source, plan):
        view = views.shift_rows(batch, across_documents=True)
        assert view.weights.all() and view.num_targets == 32
        assert np.array_equal(views.causal_mask(view)[0, 0], np.tri(8))
        assert np.array_equal(views.maxtext(view)["targets"], batch["tokens"][:, 1:])


@pytest.mark.parametrize("overlap", [0, 1])
def test_outputs_of_chunks_return_to_their_documents(overlap):
    source = corpus(30, 40)
    plan = ag.chunk(lengths_of(source), max_tokens=36, row_length=9, overlap=overlap)
    pieces = []
    for batch in ag.Batches(source, plan):
        pieces += views.unpack(
            batch, views.shift_rows(batch).inputs if overlap else batch["tokens"]
        )
    lengths = None if overlap else lengths_of(source)
    found = np.concatenate(views.in_dataset_order(pieces, plan.kept_examples(), lengths=lengths))
    # With an overlap, the very last token may be only a target.
    total = lengths_of(source).sum()
    assert len(found) >= total - overlap and np.array_equal(found, np.arange(1, len(found) + 1))


def test_outputs_return_in_order_after_a_drop():
    source = corpus(30, 40)
    plan = ag.pack(lengths_of(source), max_tokens=40, row_length=20, too_long="drop")
    pieces = [p for b in ag.Batches(source, plan) for p in views.unpack_examples(b, b["label"])]
    kept = np.flatnonzero(lengths_of(source) <= 20).tolist()
    assert views.in_dataset_order(pieces, plan.kept_examples()) == kept


@pytest.mark.parametrize("planner", ["chunk", "pack"])
def test_a_changed_nested_mixture_is_read_from_the_right_sources(planner, tmp_path):
    names = ["web/en", "web/de", "code", "maths"]
    parts = {name: corpus(20, 300, 10**5 * k + 1, k) for k, name in enumerate(names)}
    lengths = {name: lengths_of(part) for name, part in parts.items()}
    stored = {name: ag.write_store(tmp_path / str(k), parts[name]) for k, name in enumerate(names)}
    web = ag.mix({"en": lengths["web/en"], "de": lengths["web/de"]})
    options = {"too_long": "split"} if planner == "pack" else {}
    first = getattr(ag, planner)(
        ag.mix({"web": web, "code": lengths["code"]}),
        max_tokens=1024,
        row_length=32,
        num_steps=24,
        **options,
    )
    weights = {"web": 1, "code": 1, "maths": 1}
    plan = first.remix(at_step=4, weights=weights, add={"maths": lengths["maths"]})
    sources = {"web": {"en": stored["web/en"], "de": parts["web/de"]}}
    sources |= {name: stored[name] for name in ("code", "maths")}
    before = ag.Batches(sources, plan, extra_keys=["source_ids", "epoch", "lengths"])
    changed = before.with_plan(plan.rebudget(at_step=12, row_length=256))
    batches, start = before.resume(json.loads(json.dumps(changed.state(14))))
    assert start == 14
    np.testing.assert_equal(batches[:12], before[:12])
    examples, seen = [example for name in names for example in parts[name]], set()
    for step, batch in zip(batches.plan, batches, strict=True):
        real = batch["example_ids"] >= 0
        for piece, length in zip(
            views.unpack(batch, batch["tokens"]), batch["tokens_lengths"][real], strict=True
        ):
            tokens = examples[piece.example]["tokens"][piece.start : piece.start + length]
            assert np.array_equal(piece.values, tokens)
        assert np.array_equal(batch["source_ids"], np.where(real, batch["example_ids"] // 20, -1))
        assert batch["epoch"] == step.epoch and not batch["tokens_lengths"][~real].any()
        assert form(batches.dummy(step.shape)) == form(batch)
        seen |= set(batch["source_ids"][real].tolist())
    assert seen == {0, 1, 2, 3}


def test_a_resume_refuses_other_data_with_the_same_lengths(tmp_path):
    one, same, other = (
        ag.write_store(tmp_path / name, corpus(9, 9, first))
        for name, first in [("one", 1), ("same", 1), ("other", 2)]
    )
    plan = ag.chunk(ag.mix({"a": one.lengths, "b": one.lengths}), max_tokens=8, row_length=4)
    state = json.loads(json.dumps(ag.Batches({"a": one, "b": one}, plan).state(2)))
    with warnings.catch_warnings(action="error"):
        assert ag.Batches({"a": same, "b": corpus(9, 9)}, plan).resume(state)[1] == 2
        assert ag.Batches({"a": one, "b": other}, plan).resume(plan.state(2))[1] == 2
    with pytest.raises(ValueError, match=r"sources \['b'\] have other content"):
        ag.Batches({"a": one, "b": other}, plan).resume(state)


def test_pieces_of_a_source_with_other_lengths_are_refused(tmp_path):
    source = ag.write_store(tmp_path / "s", [{"tokens": [1] * 9}, {"tokens": [2] * 7}])
    with pytest.raises(ValueError, match="Example 0 has length 9 in 'tokens', but the plan has 8"):
        list(ag.Batches(source, ag.chunk([8, 7], max_tokens=4, row_length=4)))


def test_an_added_source_without_a_feature_is_refused_before_its_turn():
    web, maths = corpus(9, 9), [{"tokens": [1, 2]}]
    plan = ag.chunk(ag.mix({"web": lengths_of(web)}), max_tokens=4, row_length=4, num_steps=9999)
    plan = plan.remix(at_step=9000, weights={"web": 1, "maths": 1}, add={"maths": [2]})
    with pytest.raises(ValueError, match="source 'maths' has no feature 'flags'"):
        ag.Batches({"web": web, "maths": maths}, plan)


def test_among_thousands_of_sources_the_wrong_names_are_the_ones_named():
    sources = {f"s{number}": [{"tokens": [5, 6]}] * 2 for number in range(2000)}
    plan = ag.chunk(ag.mix(dict.fromkeys(sources, (2, 2))), max_tokens=8, row_length=4)
    with pytest.raises(ValueError, match=r"list of 1,999 sources.* and 1,992 more"):
        ag.Batches(list(sources.values())[1:], plan)
    sources["typo"] = sources.pop("s1234")
    with pytest.raises(ValueError, match=r"mixes \['s1234'\],.* has \['typo'\],") as error:
        ag.Batches(sources, plan)
    assert len(str(error.value)) < 400
