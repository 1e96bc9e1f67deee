"""A mask keeps its role on the way from a file to a batch, and all masks make one loss mask."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import agnoload as ag

IDS, ON = [5, 6, 7, 8, 9], [0, 0, 0, 1, 1]
ROWS = [{"tokens": IDS[: 5 - k % 2], "loss_mask": ON[: 5 - k % 2]} for k in range(6)]


def plan_of(lengths, **options):
    return ag.pack(lengths, max_tokens=40, row_length=20, row_multiple=2, **options)


def trained(source, feature="tokens", **options):
    """The tokens with a loss in the only step, which the batch must count rightly."""
    lengths = [len(source[k][feature]) for k in range(len(source))]
    batch = ag.Batches(source, plan_of({feature: lengths}), **options)[0]
    assert batch["loss_mask_num_tokens"] == pytest.approx(batch["loss_mask"].sum())
    return sorted(batch[feature][batch["loss_mask"] > 0].tolist())


ANSWERS = [8] * 6 + [9] * 3


def written(kind, folder, rows=ROWS):
    if kind == "store":
        return ag.write_store(folder / "s", rows, aligned={list(rows[0])[1]: "tokens"}).path
    if kind == "undeclared store":
        return ag.write_store(folder / "s", rows).path
    if kind == "Parquet":
        for k in range(2):
            pq.write_table(pa.Table.from_pylist(rows[3 * k : 3 * k + 3]), folder / f"{k}.parquet")
    if kind == "JSON":
        (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows if kind == "list" else folder


KINDS = ["store", "undeclared store", "Parquet", "JSON", "list"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["loss_mask", "completion_mask", "response_mask", "labels"])
def test_a_mask_survives_everything_that_does_not_name_it(tmp_path, kind, name):
    def mask(row):
        return (
            np.where(row["loss_mask"], row["tokens"], -1) if name == "labels" else row["loss_mask"]
        )

    rows = [{"tokens": row["tokens"], name: np.array(mask(row)).tolist()} for row in ROWS]
    data = written(kind, tmp_path, rows)
    assert trained(ag.open_source(data), features=["tokens"]) == ANSWERS
    assert trained(ag.open_source(data), augment=lambda e, _: {"tokens": e["tokens"]}) == ANSWERS
    sources = [
        ag.open_source(data, features={"ids": "tokens"}),
        ag.open_source(data, transform=lambda e: {"ids": e["tokens"]}),
        ag.open_source(data, features={"ids": "tokens"}, transform=lambda e: {"ids": e["ids"]}),
        ag.open_source(data, features={"ids": "tokens", "answer": name}),
        ag.open_source({"ids": data}),
    ]
    for number, source in enumerate(sources):
        assert trained(source, "ids") == ANSWERS
        assert trained(ag.write_store(tmp_path / f"_{number}", source), "ids") == ANSWERS
    assert list(sources[0].lengths) == list(sources[1].lengths) == ["ids"]


def test_a_transform_that_changes_lengths_must_return_the_mask():
    source = ag.open_source(ROWS, transform=lambda e: {"tokens": e["tokens"][1:]})
    with pytest.raises(ValueError, match="must return the mask to match"):
        trained(source)
    batch = ag.Batches(source, plan_of(source.lengths), loss_mask=False)[0]
    assert "loss_mask" not in batch and batch["tokens_num_tokens"] == 21
    assert trained(ag.open_source(ROWS, transform=lambda e: {k: e[k][1:] for k in e})) == ANSWERS


def test_a_transform_may_remove_padding_or_cut_labels_that_leave_nothing_out():
    rows = [{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [5, 6, 0]}] * 2
    source = ag.open_source(rows, transform=lambda e: {"input_ids": e["input_ids"][:2]})
    assert trained(source, "input_ids") == [5, 5, 6, 6]


def test_features_leave_out_the_masks_of_other_sequences_and_a_decoders_labels():
    row = {"chosen": [1, 2], "rejected": [3, 4], "rejected_loss_mask": [0, 1], "labels": [7, 8, 9]}
    assert list(ag.open_source([row], features=["chosen"])[0]) == ["chosen"]
    assert ag.open_source([row], features={"x": "rejected"}).loss_masks == {
        "rejected_loss_mask": "x"
    }


@pytest.mark.parametrize("counted", [False, True])
def test_weights_of_all_masks_are_multiplied_and_counted_on_every_host(counted):
    row = {"tokens": IDS, "loss_weights": [0.5, 0.25, 1, 2, 1], "labels": [5, 6, -100, 8, 9]}
    rows = [row | {"assistant_masks": [1, 1, 1, 1, k % 2]} for k in range(6)]
    counts = ag.count_loss_tokens(rows, "labels") if counted else None
    hosts = [
        ag.Batches(rows, plan_of([5] * 6), shard=(k, 2), loss_counts=counts)[0] for k in (0, 1)
    ]
    assert hosts[0]["loss_mask"][0, :4].tolist() == [0.5, 0.25, 0, 2]
    for batch in hosts:
        assert batch["loss_mask_num_tokens"] == 6 * 2.75 + 3
        assert batch["loss_mask_num_next_tokens"] == 6 * 2.25 + 3


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"loss_mask": [0, 1, 1, 1]}, "Give it one value for each token"),
        ({"completion_mask": [0, 1, 1, 1]}, "Give it one value for each token"),
        ({"loss_mask": [0, -0.5, 1, 1, 1]}, "-0.5, which is no weight"),
        ({"labels": [6, 7, 8, 9, 10]}, "is shifted already"),
        ({"probabilities": [0.2] * 5}, r"aligned=\{'probabilities': None\}"),
    ],
)
def test_what_cannot_be_settled_is_refused(more, message):
    k = 2 if "probabilities" in more else 1  # A mask counts even if it is left out.
    with pytest.raises(ValueError, match=message):
        ag.Batches([{"tokens": IDS, **more}] * 2, plan_of([5, 5]), features=["tokens", *more][:k])[
            0
        ]


def test_a_vector_as_long_as_every_example_can_be_declared():
    rows = [{"tokens": IDS, "scores": [0.2] * 5}] * 2
    for leader, shape in (None, (2, 1, 5)), ("tokens", (2, 20)):
        batch = ag.Batches(rows, plan_of([5, 5], max_segments=1), aligned={"scores": leader})[0]
        assert batch["scores"].shape == shape


def test_a_mask_as_long_as_both_sides_goes_to_the_targets_or_is_refused():
    rows = [{"inputs": IDS, "targets": IDS, "loss_mask": ON}] * 2
    batch = ag.Batches(rows, plan_of({"inputs": [5, 5], "targets": [5, 5]}))[0]
    assert batch["targets_loss_mask_num_tokens"] == 4 and "inputs_loss_mask" not in batch
    rows, plan = [{"a": IDS, "b": IDS, "loss_mask": ON}] * 2, plan_of({"a": [5, 5], "b": [5, 5]})
    with pytest.raises(ValueError, match="may belong to any"):
        ag.Batches(rows, plan)
    assert ag.Batches(rows, plan, aligned={"loss_mask": "a"})[0]["a_loss_mask_num_tokens"] == 4


def test_labels_are_padded_with_the_ignored_label_unless_told_otherwise():
    plan = ag.bucket([2], max_tokens=8, row_multiple=2, length_multiple=4)
    rows = [{"tokens": [5, 6], "labels": [5, 6]}]
    for pad, expected in (0, -100), (9, -100), ({"labels": 3}, 3):
        assert ag.Batches(rows, plan, pad_value=pad)[0]["labels"][0].tolist()[2:] == [expected] * 2
    assert ag.Batches([{"tokens": [5, 6], "labels": 1}], plan)[0]["labels"].tolist() == [1, -100]


@pytest.mark.parametrize(
    "edges",
    [
        {"position_ids": [0, 1, 2, 0, 1]},
        {"attention_mask": [1, 1, 1, 2, 2]},
        {"seq_lengths": [3, 2]},
    ],
)
@pytest.mark.parametrize(
    "planner", [ag.bucket, lambda n, **more: ag.pack(n, row_length=10, **more)]
)
def test_rows_that_are_packed_already_keep_their_edges(edges, planner):
    rows = [{"tokens": IDS, **edges}] * 4
    batch = ag.Batches(rows, planner([5] * 4, max_tokens=20, row_multiple=2), shard=(1, 2))[0]
    assert batch["tokens_positions"].ravel().tolist() == [0, 1, 2, 0, 1] * 2
    assert batch["tokens_segment_ids"][0, :5].tolist() == [1, 1, 1, 2, 2]
    assert batch["tokens_entry_ids"][0, :5].tolist() == [1] * 5
    assert (batch["tokens_num_tokens"], batch["tokens_num_next_tokens"]) == (20, 12)


def test_a_packed_row_among_plain_ones_is_refused():
    rows = [{"tokens": IDS, "position_ids": [0, 1, 2, 3, 4]} for _ in range(70)]
    rows[3]["position_ids"] = [0, 1, 0, 1, 2]
    with pytest.raises(ValueError, match="several examples packed into one"):
        list(ag.Batches(rows, plan_of([5] * 70)))


@pytest.mark.parametrize("overlap", [2, 7])
@pytest.mark.parametrize("shuffle", [False, True])
def test_overlapping_rows_have_each_token_on_once(overlap, shuffle):
    rows = [{"tokens": np.arange(60)}, {"tokens": np.arange(60, 100)}]
    options = {"row_length": 10, "overlap": overlap, "shuffle": shuffle, "row_multiple": 2}
    plan, seen = ag.chunk([60, 40], max_tokens=40, **options), []
    for halves in zip(*(ag.Batches(rows, plan, shard=(k, 2)) for k in (0, 1)), strict=True):
        own = [token for half in halves for token in half["tokens"][half["loss_mask"] > 0]]
        assert [half["loss_mask_num_tokens"] for half in halves] == [len(own)] * 2
        seen += own
    assert sorted(seen) == list(range(100))


def test_no_host_decodes_the_examples_of_another():
    calls = []
    source = ag.open_source(ROWS, transform=lambda example: calls.append(1) or example)
    plan = plan_of(source.lengths)
    batches = ag.Batches(source, plan, shard=(0, 2))
    calls.clear()
    assert "loss_mask_num_tokens" not in batches[0]
    assert len(calls) == len(plan[0].shard(0, 2).indices)


def test_a_text_source_mixes_with_one_that_has_patches():
    patches = {"tokens": IDS, "patches": np.ones((3, 2), np.float32), "patch_ids": [1, 2, 3]}
    sources = {
        "text": ag.open_source([{"tokens": IDS}] * 2),
        "images": ag.open_source([patches] * 2),
    }
    lengths = {"text": {"tokens": [5, 5]}, "images": {"tokens": [5, 5], "patches": [3, 3]}}
    batch = ag.Batches(sources, plan_of(ag.mix(lengths)))[0]
    assert batch["patches"].shape == (2, 20, 2) and batch["patches"].sum() == 12
    assert (batch["tokens_num_tokens"], batch["patches_num_tokens"]) == (20, 6)


def test_only_tokens_are_truncated_unless_a_feature_is_named():
    rows, lengths = [{"tokens": IDS, "patches": np.ones((30, 2))}], {"tokens": [5], "patches": [30]}
    with pytest.raises(ValueError, match="too_long truncates 'patches', which is not tokens"):
        ag.Batches(rows, plan_of(lengths, too_long="truncate"))
    batch = ag.Batches(rows, plan_of(lengths, too_long={"patches": "truncate"}))[0]
    assert batch["patches_num_tokens"] == 20


def test_chunks_cannot_be_cut_by_bounds():
    with pytest.raises(ValueError, match="cannot serve chunk"):
        ag.Batches(
            [{"tokens": IDS}], ag.chunk([20], max_tokens=8, row_length=4), exact_lengths=False
        )


def test_join_keeps_the_mask_of_its_last_feature():
    rows = [{"inputs": [1, 2], "targets": [7, 8, 9], "targets_loss_mask": [1, 0, 1]}] * 2
    batch = ag.Batches(rows, plan_of([5, 5]), join=["inputs", "targets"])[0]
    assert batch["tokens"][batch["loss_mask"] > 0].tolist() == [7, 9] * 2


def test_lengths_do_not_wrap(tmp_path):
    lengths = ag.write_store(tmp_path, [{"a": [1] * 200, "b": [1] * 200}]).lengths
    assert (lengths["a"] + lengths["b"]).tolist() == [400]


def test_planned_masks_do_not_change_the_shares_of_a_mixture():
    web = ag.open_source([{"input_ids": IDS}] * 40)
    chat = ag.open_source([{"input_ids": IDS, "labels": IDS, "attention_mask": [1] * 5}] * 40)
    mixture = ag.mix({"web": web.lengths, "chat": chat.lengths}, weights=[1, 1])
    for planner in (ag.pack, ag.chunk):
        plan = planner(mixture, max_tokens=40, row_length=10, num_steps=20)
        batches = ag.Batches([web, chat], plan, extra_keys=["source_ids"])
        counts = [sum((batch["source_ids"] == k).sum() for batch in batches) for k in (0, 1)]
        assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", ["labels", "loss_mask"])
@pytest.mark.parametrize("bad", [0, 7, 19])
def test_one_malformed_example_is_refused_and_does_not_hide_the_mask(name, bad):
    rows = [{"tokens": IDS + [3] * (k == bad), name: IDS} for k in range(20)]
    for options in ({"features": {"ids": "tokens"}}, {"transform": lambda e: {"ids": e["tokens"]}}):
        rows[bad][name] = [-100, *IDS[1:]]
        source = ag.open_source(rows, **options)
        with pytest.raises(ValueError, match=f"Example {bad} has length 5 in '{name}', but 6"):
            list(ag.Batches(source, plan_of({"ids": source.lengths["ids"]})))


@pytest.mark.parametrize(
    "options", [{"features": ["tokens"]}, {"transform": lambda e: e["tokens"]}]
)
def test_a_mask_that_only_later_examples_have_is_not_lost(options):
    with pytest.raises(ValueError, match="Example 1 has the mask 'loss_mask', but the first"):
        _ = ag.open_source([{"tokens": IDS}, *ROWS], **options).lengths


def test_a_transform_may_fill_in_a_mask():
    def filled(row):
        return {"loss_mask": [1] * len(row["tokens"]), **row}

    assert trained(ag.open_source([{"tokens": [3]}, *ROWS], transform=filled)) == [3, *ANSWERS]


@pytest.mark.parametrize("edges", [{"position_ids": [0, 1, 2, 0, 1]}, {"seq_lengths": [3, 2]}])
def test_inner_edges_survive_features_transform_and_augment(edges):
    rows, plan = [{"tokens": IDS, **edges}] * 2, plan_of({"ids": [5, 5]})
    sources = [
        ag.open_source(rows, features={"ids": "tokens"}),
        ag.open_source(ag.open_source(rows), features={"ids": "tokens"}),
        ag.open_source(rows, transform=lambda e: {"ids": e["tokens"]}),
    ]
    assert [list(source.lengths) for source in sources] == [["ids"]] * 3
    found = [ag.Batches(source, plan) for source in sources]
    found.append(ag.Batches(rows, plan, augment=lambda e, _: {"ids": e["tokens"]}))
    assert [batches[0]["ids_num_next_tokens"] for batches in found] == [6] * 4
    with pytest.raises(ValueError, match="packed already cannot take bos= or eos="):
        ag.open_source(rows, features=["tokens"], eos=2)


def test_plain_positions_can_be_left_out():
    rows = [{"tokens": IDS, "position_ids": [0, 1, 2, 3, 4]}]
    assert list(ag.open_source(rows, features=["tokens"], eos=2)[0]) == ["tokens"]


def test_a_named_mask_survives_augment():
    rows = [{"tokens": row["tokens"], "is_answer": row["loss_mask"]} for row in ROWS]
    options = {"loss_mask": "is_answer", "augment": lambda e, _: {"tokens": e["tokens"]}}
    assert trained(rows, **options) == ANSWERS


@pytest.mark.parametrize("name", ["Loss_Mask", "LOSS_MASK", "lossMask", "token_weights"])
def test_a_mask_is_known_in_any_letter_case(name):
    assert trained([{"tokens": row["tokens"], name: row["loss_mask"]} for row in ROWS]) == ANSWERS


def test_whole_numbers_are_weights_under_that_name():
    rows = [
        {"tokens": [5, 6], "loss_weights": [0, 3]},
        {"tokens": [5, 6], "loss_weights": [0.5, 1]},
    ]
    source = ag.open_source(rows)
    assert ag.Batches(source, plan_of(source.lengths))[0]["loss_mask_num_tokens"] == 4.5


def test_labels_that_are_wrong_in_part_of_a_source_are_refused():
    good, shifted = {"tokens": IDS, "labels": IDS}, {"tokens": IDS, "labels": [*IDS[1:], -100]}
    with pytest.raises(ValueError, match="is shifted already"):
        trained([good] * 10 + [shifted] * 10)
    with pytest.raises(ValueError, match="65436, which is -100 wrapped round"):
        trained([{"tokens": IDS, "labels": np.array([-100, *IDS[1:]]).astype(np.uint16)}])
