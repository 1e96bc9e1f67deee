"""Every mask applies, whichever sources or examples have one, and whatever they call it."""

import pickle

import numpy as np
import pytest

import agnoload as ag
from agnoload import views

TOKENS, ON = np.arange(4, 24), np.arange(20) >= 10
PLAIN, MASKED = 19, 10  # the targets of one example


def data(*masks, count=12):
    values = {m: np.where(ON, TOKENS, -100) if m.endswith("labels") else ON * 1 for m in masks}
    return [{"tokens": TOKENS, **values} for _ in range(count)]


def stored(path, *masks):
    return ag.write_store(path, data(*masks), aligned=dict.fromkeys(masks, "tokens"))


def plan_of(sources):
    if isinstance(sources, dict):
        lengths = ag.mix({name: [20] * len(source) for name, source in sources.items()})
    else:
        lengths = [20] * len(sources)
    return ag.pack(lengths, max_tokens=160, row_length=40, row_multiple=2)


def targets(sources, plan=None, **options):
    """The targets of a run on two hosts, on which the views and the counts must agree."""
    batches = ag.Batches(sources, plan or plan_of(sources), **options)
    whole = [views.next_tokens(batch) for batch in batches]
    for number, view in enumerate(whole):
        halves = [batches.with_shard(k, 2)[number] for k in range(2)]
        # Where a host would have to decode the other's examples, its batches have no counts.
        for half in halves if not batches.with_shard(0, 2).schema.missing_counts else ():
            assert views.next_tokens(half).num_targets == view.num_targets
        assert view.num_targets == view.weights.sum()
    return sum(int(view.num_targets) for view in whole)


def same(example, rng=None):
    return example


@pytest.mark.parametrize("mask", ["loss_mask", "labels", "assistant_masks"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("named", [False, True])
def test_a_source_without_the_mask_has_every_token_on_under_augment(mask, order, named, tmp_path):
    sources = dict([("web", data()), ("chat", stored(tmp_path, mask))][::order])
    told = mask if named else None
    assert targets(sources, augment=same, loss_mask=told) == 12 * (PLAIN + MASKED)


@pytest.mark.parametrize("order", [1, -1])
def test_an_augment_may_add_a_mask_to_one_source_but_not_take_one_away(order):
    def mask_chats(example, rng):
        return {"tokens": TOKENS, **({"loss_mask": ON} if "is_chat" in example else {})}

    sources = dict([("web", data("labels")), ("chat", data("is_chat"))][::order])
    assert targets(sources, augment=mask_chats) == 24 * MASKED


def test_an_augment_need_not_take_an_example_that_the_plan_leaves_out():
    def reorder(example, rng):
        return {**example, "tokens": example["tokens"].reshape(4, 5).T.ravel()}

    sources = {"web": [{"tokens": np.arange(99)}, *data()], "chat": data("loss_mask")}
    lengths = ag.mix({"web": [99] + [20] * 12, "chat": [20] * 12})
    plan = ag.pack(lengths, max_tokens=160, row_length=40, row_multiple=2, too_long="drop")
    assert targets(sources, plan, augment=reorder) == 12 * (PLAIN + MASKED)


@pytest.mark.parametrize("augment", [None, same])
def test_a_mask_that_the_rest_of_its_source_lacks_is_refused(augment):
    web = data()
    web[5] = data("loss_mask")[0]
    for sources in (web, {"web": web, "chat": data("loss_mask")}):
        with pytest.raises(ValueError, match="Example 5 has the mask 'loss_mask', but the first"):
            targets(sources, augment=augment)


@pytest.mark.parametrize(
    "names",
    [
        ("completion_mask", "assistant_masks"),
        ("completion_mask", "loss_mask"),
        ("loss_mask", "tokens_loss_mask"),
        ("a_loss_mask", "completion_mask"),
        ("labels", "tokens_labels"),
        ("labels", "loss_mask"),
    ],
)
@pytest.mark.parametrize("augment", [None, same])
def test_each_source_has_its_own_mask_under_any_name(names, augment, tmp_path):
    sources = {name: stored(tmp_path / name, name) for name in names} | {"web": data()}
    expected = 12 * (2 * MASKED + PLAIN)
    assert targets(sources, augment=augment) == expected
    for told in (*names, list(names)):
        assert targets(sources, augment=augment, loss_mask=told) == expected
    for name in names:
        counts = ag.count_loss_tokens(sources, name)
        assert targets(sources, augment=augment, loss_counts=counts) == expected
    batches = pickle.loads(pickle.dumps(ag.Batches(sources, plan_of(sources))))
    assert sum((views.hf_packed(b)["labels"] != -100).sum() for b in batches) == expected


def test_masks_of_any_name_can_be_named_or_left_out():
    sources = {"a": data("is_answer"), "b": data("m"), "web": data()}
    assert targets(sources, loss_mask=["is_answer", "m"]) == 12 * (2 * MASKED + PLAIN)
    sources = {"a": data("loss_mask"), "b": data("completion_mask")}
    assert targets(sources, features=["tokens"]) == 24 * MASKED
    assert targets(sources, loss_mask=False) == 24 * PLAIN


def test_a_source_with_two_masks_has_both_applied():
    both = [{**example, "completion_mask": TOKENS % 2} for example in data("loss_mask")]
    assert targets({"both": both, "b": data("completion_mask")}) == 12 * (5 + MASKED)


def test_a_mixture_without_lengths_has_its_masks_too():
    sources = {"web": ag.open_source(data()), "chat": ag.open_source(data("loss_mask"))}
    plan = ag.fixed(ag.mix({"web": 12, "chat": 12}), batch_size=4)
    assert targets(sources, plan) == 12 * (PLAIN + MASKED)


def test_a_mask_that_one_source_has_goes_by_its_lengths():
    plain = [{"a": TOKENS, "b": TOKENS[:5]}] * 4
    sources = {"web": plain, "chat": [{**plain[0], "loss_mask": ON}] * 4}
    plan = ag.pack(
        ag.mix({name: {"a": [20] * 4, "b": [5] * 4} for name in sources}),
        max_tokens=80,
        row_length=40,
    )
    batches = ag.Batches(sources, plan)
    assert sum(views.next_tokens(b, "a").weights.sum() for b in batches) == 4 * (PLAIN + MASKED)


def test_a_declared_mask_holds_behind_a_transform(tmp_path):
    store = stored(tmp_path, "a_loss_mask")
    source = ag.open_source(store, transform=same)
    assert targets(source) == targets({"a": source, "web": data()}) - 12 * PLAIN == 12 * MASKED
    assert targets(source, ag.pack(source.lengths, max_tokens=160, row_length=40)) == 12 * MASKED

    def rename(example):
        return {"ids": example["tokens"], "a_loss_mask": example["a_loss_mask"]}

    assert ag.open_source(store, transform=rename).loss_masks == {"a_loss_mask": "ids"}
    assert targets(ag.open_source(store, transform=lambda e: e["tokens"])) == 12 * MASKED


def test_a_mixture_is_counted_from_a_dict_or_a_list(tmp_path):
    web, chat, padded = stored(tmp_path), data("loss_mask"), data("attention_mask")
    expected = [[20, 1]] * 12 + [[10, 0]] * 12 + [[10, 1]] * 12
    for sources in ([web, chat, padded], {"web": data(), "more": {"a": chat, "b": padded}}):
        counts = ag.count_loss_tokens(sources, "loss_mask")
        assert counts.tolist() == expected and counts.dtype == np.int32
    sources = {"web": web, "chat": chat, "padded": padded}
    counts = {m: ag.count_loss_tokens(sources, m) for m in ("loss_mask", "attention_mask")}
    assert targets(sources, loss_counts=counts) == 12 * (PLAIN + MASKED + 9)
    with pytest.raises(ValueError, match=r"'loss_mask' is not a sequence.*pass all its sources"):
        ag.count_loss_tokens(web, "loss_mask")


def test_lengths_that_list_a_mask_can_be_mixed_with_those_that_do_not():
    sources = {"web": ag.open_source(data()), "chat": ag.open_source(data("loss_mask"))}
    mixture = ag.mix({name: source.lengths for name, source in sources.items()})
    plan = ag.pack(mixture, max_tokens=160, row_length=40, row_multiple=2)
    assert targets(sources, plan) == 12 * (PLAIN + MASKED)


@pytest.mark.parametrize("augment", [None, same])
def test_masks_of_different_names_are_cut_along_with_their_documents(augment, tmp_path):
    sources = {name: stored(tmp_path / name, name) for name in ("a_loss_mask", "loss_mask")}
    sources |= {"listed": data("completion_mask"), "web": stored(tmp_path / "web")}
    mixture = ag.mix({name: [20] * 12 for name in sources})
    plan = ag.chunk(mixture, max_tokens=28, row_length=7, row_multiple=2)
    expected = 0
    for step in plan:
        spans = zip(step.sources, step.starts["tokens"], step.lengths["tokens"], strict=True)
        expected += sum((ON | (source == 3))[at + 1 : at + n].sum() for source, at, n in spans)
    assert targets(sources, plan, augment=augment) == expected


def by_token(sources, key, **options):
    """The values under `key` for the tokens 1 to 6, of which each source's one example has 3."""
    lengths = {name: {"input_ids": [3]} for name in sources}
    plan = ag.pack(ag.mix(lengths), max_tokens=16, row_length=8)
    found = {}
    for batch in ag.Batches(sources, plan, **options):
        found |= zip(batch["input_ids"].flat, batch[key].flat, strict=True)
    return [found[token] for token in range(1, 7)]


@pytest.mark.parametrize("name", ["loss_weights", "completion_mask"])
def test_whole_numbers_stay_on_or_off_beside_a_source_with_weights(name):
    weighted = [{"input_ids": [1, 2, 3], "loss_weights": [0.0, 0.5, 2.0]}]
    switched = [{"input_ids": [4, 5, 6], name: [-1, 1, 2]}]
    assert by_token({"a": weighted, "b": switched}, "loss_mask") == [0, 0.5, 2, 0, 1, 1]


@pytest.mark.parametrize("edges", [{"position_ids": [0, 1, 0]}, {"seq_lengths": [2, 1]}])
@pytest.mark.parametrize("features", [None, ["input_ids"]])
def test_rows_that_are_packed_already_mix_with_plain_examples(edges, features):
    packed, plain = [{"input_ids": [1, 2, 3], **edges}], [{"input_ids": [4, 5, 6]}]
    for sources in ({"a": packed, "b": plain}, {"a": plain, "b": packed}):
        assert by_token(sources, "input_ids_positions", features=features) == [0, 1, 0, 0, 1, 2]


def test_seq_lengths_apply_though_few_examples_have_several():
    source = [{"input_ids": [1, 2, 3], "seq_lengths": [3]} for _ in range(200)]
    source[77]["seq_lengths"] = [2, 1]
    plan = ag.bucket({"input_ids": [3] * 200}, max_tokens=600, shuffle=False)
    assert ag.Batches(source, plan)[0]["input_ids_positions"][77, :3].tolist() == [0, 1, 0]


def test_given_counts_are_right_where_a_row_starts_with_padding():
    source = [{"input_ids": [0, 2, 3], "attention_mask": [0, 1, 1]}] * 8
    plan = ag.chunk({"input_ids": [3] * 8}, max_tokens=8, row_length=4, overlap=1, row_multiple=2)
    counts = {"attention_mask": ag.count_loss_tokens(source, "attention_mask")}
    batches = ag.Batches(source, plan, loss_counts=counts)
    for whole, half in zip(batches, batches.with_shard(0, 2), strict=True):
        assert half["input_ids_num_row_targets"] == (whole["input_ids"][:, 1:] > 0).sum()
    with pytest.raises(ValueError, match="names a shard twice"):
        batches.with_shard([0, 0], 2)


def test_each_side_of_a_pair_gets_its_own_eos_though_both_are_as_long():
    pair = {"chosen_input_ids": [3, 4], "rejected_input_ids": [5, 6]}
    pair |= {"chosen_labels": [-100, 4], "rejected_labels": [-100, 6]}
    example = ag.open_source([pair], eos=1)[0]
    assert example["chosen_labels"].tolist() == [-100, 4, 1]
    assert example["rejected_labels"].tolist() == [-100, 6, 1]


def test_a_join_of_weights_and_whole_numbers_keeps_each_parts_mask():
    parts = [{"tokens": [1, 2], "loss_mask": [0, 2]}, {"tokens": [3, 4], "loss_mask": [0.5, 2.0]}]
    source = ag.open_source([ag.open_source([example]) for example in parts])
    assert [example["loss_mask"].tolist() for example in source] == [[0, 1], [0.5, 2]]


def test_a_fixed_plan_stacks_examples_that_are_padded_already_with_their_masks():
    example = {"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0], "loss_mask": [0, 1, 0]}
    example["labels"] = [-100, 2, -100]
    batch = ag.Batches([example] * 2, ag.fixed(2, batch_size=2))[0]
    for name, values in example.items():
        assert batch[name].tolist() == [values] * 2
