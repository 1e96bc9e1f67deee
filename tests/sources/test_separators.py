import pickle

import numpy as np
import pyarrow as pa
import pytest

import agnoload as ag
from agnoload import open_source
from agnoload.core.source import Cost
from tests.sources import writers
from tests.sources.writers import check_holds, plain, sequences

TOKENS = sequences(50, dtype=np.uint16, longest=5)
EXAMPLES = [{"tokens": tokens} for tokens in TOKENS]
FORMS = {
    "store": lambda folder: ag.write_store(folder / "store", EXAMPLES),
    "megatron": lambda folder: writers.write_indexed(folder / "a", TOKENS),
    "shards": lambda folder: [
        writers.write_indexed(folder / f"a{at}", TOKENS[at : at + 25]) for at in (0, 25)
    ],
    "parquet": lambda folder: writers.write_parquet(folder / "a", EXAMPLES),
    "json": lambda folder: writers.write_json_lines(folder / "a.jsonl", EXAMPLES),
    "list": lambda _: EXAMPLES,
}


def arrays(rows):
    return [{name: np.array(value) for name, value in row.items()} for row in rows]


@pytest.mark.parametrize("ids", [{"bos": 0}, {"eos": 200}, {"bos": 101, "eos": 100_257}])
@pytest.mark.parametrize("form", FORMS)
def test_the_ids_are_in_every_read_and_in_the_lengths(tmp_path, form, ids):
    source = open_source(FORMS[form](tmp_path), **ids)
    before, after = ([ids[side]] if side in ids else [] for side in ("bos", "eos"))
    expected = arrays({"tokens": [*before, *tokens.tolist(), *after]} for tokens in TOKENS)
    check_holds(source, expected)
    check_holds(pickle.loads(pickle.dumps(source)), expected)
    assert (source.cost is Cost.ARRAYS) == (form not in ("json", "list"))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"input_ids": [5, 6], "attention_mask": [1, 1], "labels": [-100, 6], "score": 0.5},
            {
                "input_ids": [1, 5, 6, 2],
                "attention_mask": [1, 1, 1, 1],
                "labels": [-100, -100, 6, 2],
                "score": 0.5,
            },
        ),
        (  # The last turn is not the assistant's, so its end is not trained on.
            {"input_ids": [5, 6], "labels": [5, -100], "assistant_masks": [1, 0]},
            {
                "input_ids": [1, 5, 6, 2],
                "labels": [1, 5, -100, -100],
                "assistant_masks": [0, 1, 0, 0],
            },
        ),
        (  # Classes for each token.
            {"input_ids": [5, 6], "labels": [0, 3], "token_type_ids": [0, 1], "w": [0.5, 2.0]},
            {
                "input_ids": [1, 5, 6, 2],
                "labels": [-100, 0, 3, -100],
                "token_type_ids": [0, 0, 1, 1],
                "w": [0.5, 0.5, 2.0, 2.0],
            },
        ),
        (  # A translation.
            {"input_ids": [5, 6], "attention_mask": [1, 1], "labels": [7]},
            {"input_ids": [1, 5, 6, 2], "attention_mask": [1, 1, 1, 1], "labels": [1, 7, 2]},
        ),
        ({"inputs": [5], "targets": [7]}, {"inputs": [1, 5, 2], "targets": [1, 7, 2]}),
        (
            {"audio": [[0.5, 1.0]] * 3, "tokens": [7]},
            {"audio": [[0.5, 1.0]] * 3, "tokens": [1, 7, 2]},
        ),
    ],
)
@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_features_that_run_in_step_grow_by_what_they_mean(form, row, expected):
    check_holds(open_source(form([row] * 9), bos=1, eos=2), arrays([expected] * 9))


def test_a_stores_loss_mask_grows_with_its_tokens(tmp_path):
    rows = arrays([{"tokens": [5, 6, 7], "loss_mask": [False, True, True]}] * 4)
    store = ag.write_store(tmp_path / "store", rows, aligned={"loss_mask": "tokens"})
    source = open_source(store, features={"ids": "tokens", "m": "loss_mask"}, bos=1, eos=2)
    assert plain([source[3]]) == [{"ids": [1, 5, 6, 7, 2], "m": [False, False, True, True, True]}]
    assert (source.aligned, list(source.lengths)) == ({"m": "ids"}, ["ids"])
    writers.check_ranges(source, plain(source), np.arange(200) % 4, ["ids", "m"])


def test_each_feature_may_have_its_own_ids():
    source = open_source([{"inputs": [5], "targets": [7]}], bos={"targets": 1}, eos=2)
    assert plain(source) == [{"inputs": [5, 2], "targets": [1, 7, 2]}]


def test_empty_examples_get_the_ids_alone():
    empty = pa.array([[], []], pa.list_(pa.int32()))
    source = open_source(pa.table({"tokens": empty, "attention_mask": empty}), bos=1, eos=2)
    check_holds(source, arrays([{"tokens": [1, 2], "attention_mask": [1, 1]}] * 2))


def test_the_ids_are_added_after_the_transform_and_need_no_new_scan(tmp_path):
    calls = []
    options = {"transform": lambda e: calls.append(1) or e["tokens"][:2], "cache_key": "two"}
    rows = EXAMPLES * 20
    lengths = open_source(rows, **options).lengths["tokens"]
    calls.clear()
    assert (open_source(rows, eos=200, **options).lengths["tokens"] == lengths + 1).all()
    assert len(calls) < len(rows) / 5


def test_batches_of_pieces_hold_every_token_once(tmp_path):
    source = open_source(writers.write_indexed(tmp_path / "a", TOKENS), bos=101, eos=102)
    plan = ag.pack(source.lengths, max_tokens=12, row_length=3, too_long="split")
    batches = list(ag.Batches(source, plan))
    served = np.concatenate([batch["tokens"][batch["tokens_segment_ids"] > 0] for batch in batches])
    assert sorted(served) == sorted([*np.concatenate(TOKENS), *[101, 102] * 50])


def test_chunks_are_the_documents_end_to_end_with_their_ids(tmp_path):
    source = open_source(writers.write_indexed(tmp_path / "a", TOKENS), bos=101, eos=102)
    plan = ag.chunk(source.lengths, max_tokens=14, row_length=7, shuffle=False)
    batches = list(ag.Batches(source, plan))
    served = np.concatenate([batch["tokens"][batch["tokens_segment_ids"] > 0] for batch in batches])
    assert served.tolist() == [n for tokens in TOKENS for n in [101, *tokens, 102]]


def test_ids_that_are_there_already_are_refused():
    assert open_source([{"tokens": [5, 2]}], bos=1)[0]["tokens"].tolist() == [1, 5, 2]
    with pytest.raises(ValueError, match="already end with the id 2, so eos= would give each two"):
        open_source([{"tokens": [5, 2]}, {"tokens": [6, 2]}], eos=2)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"tokens": [5]}, {"eos": "</s>"}, "not an integer"),
        ({"tokens": [5]}, {"bos": -1}, "out of range"),
        ({"tokens": [5]}, {"eos": {"ids": 2}}, r"names 'ids'.* \['tokens'\]"),
        ({"input_ids": [5, 6, 7], "answer": [1, 2]}, {"eos": 2}, "may not be token ids"),
        ({"text": [5, 6, 7], "spans": [1, 2]}, {"eos": 2}, "may not be token ids"),
        ({"audio": [0.5]}, {"eos": 2}, "need a sequence of token ids"),
        ({"tokens": [5], "position_ids": [0]}, {"bos": 1}, "numbers the tokens"),
        ({"tokens": [5], "word_ids": [0]}, {"eos": 2}, r"Name the ids: eos=\{'tokens': id\}"),
        ({"input_ids": [5, 0], "attention_mask": [1, 0]}, {"eos": 2}, "is padded"),
        ({"input_ids": [5], "labels": [7, -100]}, {"eos": 2}, "is padded"),
    ],
)
def test_what_cannot_be_right_is_refused(row, options, message):
    with pytest.raises(ValueError, match=message):
        open_source([row], **options)[0]
