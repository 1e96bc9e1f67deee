"""`concatenate=True`: batches hold the documents that a plan by documents would find."""

import json
import os
import pickle

import numpy as np
import pytest

import agnoload as ag
from agnoload import views
from tests.buckets.conftest import bucket, server  # noqa: F401
from tests.sources.writers import write_flat, write_indexed

END, FIRST = 2, 3


def documents(count=120, first=FIRST, begins=False):
    """Each id but the separator comes once, so that a token says where it is from."""
    sizes = np.random.default_rng(first).integers(1, 40, count)
    ids = np.split(np.arange(first, first + sizes.sum(), dtype=np.uint16), sizes.cumsum()[:-1])
    return [np.insert(each, 0 if begins else len(each), END) for each in ids]


def write(folder, kind, docs, files=6):
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(np.array_split(np.arange(len(docs)), files)):
        own, path = [docs[k] for k in part], folder / f"part-{number:03}"
        if kind == "store":
            ag.write_store(path, ({"tokens": each} for each in own))
        elif kind == "megatron":
            write_indexed(path, own)
        else:
            write_flat(path.with_suffix(".npy" if kind == "npy" else ".bin"), np.hstack(own), kind)
    return {"dtype": "uint16"} if kind == "nanoGPT" else {}


def opened(folder, kind, docs, **options):
    options = {"concatenate": True, "split_at": END, **write(folder, kind, docs), **options}
    return ag.open_source(folder / "part-*", **options)


def chunks(lengths, **options):
    return ag.chunk(
        lengths, **{"max_tokens": 8 * 33, "row_length": 33, "row_multiple": 4} | options
    )


def segments_of(batch):
    rows = zip(*(batch[f"tokens{key}"] for key in ("", "_segment_ids", "_positions")), strict=True)
    for tokens, ids, positions in rows:
        for number in range(1, ids.max() + 1):
            assert positions[ids == number].tolist() == list(range((ids == number).sum()))
            yield tokens[ids == number].tolist()


@pytest.mark.parametrize("begins", [False, True])
@pytest.mark.parametrize("kind", ["nanoGPT", "npy", "llm.c", "megatron", "store"])
def test_rows_are_those_of_a_plan_by_documents(tmp_path, kind, begins):
    docs = documents(begins=begins)
    side = {"split_at": {"after": END}} if kind == "llm.c" and not begins else {}
    source = pickle.loads(pickle.dumps(opened(tmp_path, kind, docs, **side)))
    options = {"shuffle": False, "overlap": 1}
    found = ag.Batches(source, chunks(source.lengths, **options))
    expected = ag.Batches([{"tokens": d} for d in docs], chunks([*map(len, docs)], **options))
    assert len(source) == 6 and len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        for key in (key for key in other if key.startswith("tokens")):
            assert np.array_equal(one[key], other[key]), key


@pytest.mark.parametrize("most_tokens", [8 * 33, 2**18 + 2**12])
def test_the_mean_loss_is_exact_on_any_number_of_hosts(tmp_path, most_tokens):
    docs, rng = documents(), np.random.default_rng(0)
    examples = [{"tokens": d, "loss_mask": rng.random(len(d)) < 0.6, "label": 1} for d in docs]
    store = ag.write_store(tmp_path / "store", examples, aligned={"loss_mask": "tokens"})
    source = ag.open_source(store, concatenate=True, split_at=END)
    plan = chunks(source.lengths, max_tokens=most_tokens, remainder="drop", num_steps=2)
    on = {int(t) for e in examples for t in e["tokens"][e["loss_mask"]]} - {END}
    whole = views.next_tokens(ag.Batches(source, plan)[1])
    assert set(whole.targets[whole.weights > 0].tolist()) - {END} <= on
    shards = [ag.Batches(source, plan, shard=(k, 4))[1] for k in range(4)]
    assert all(batch["tokens_num_tokens"] == whole.targets.size for batch in shards)
    # Only in a small step does a host read the others' rows to count them.
    assert ("loss_mask_num_next_tokens" in shards[0]) == (most_tokens < 2**18)
    counts = [(batch["loss_mask"] * (batch["tokens_positions"] > 0)).sum() for batch in shards]
    for batch in shards:
        view = views.next_tokens({"loss_mask_num_next_tokens": np.int32(sum(counts)), **batch})
        assert view.num_targets == whole.num_targets == sum(counts)


def test_a_mixture_keeps_each_source_apart_through_its_changes(tmp_path):
    every = [documents(first=f, begins=f == 10_000) for f in (FIRST, 10_000, 20_000, 30_000)]
    sources = {
        "ends": opened(tmp_path / "a", "megatron", every[0]),
        "begins": opened(tmp_path / "b", "llm.c", every[1]),
        "documents": [{"tokens": each[:-1]} for each in every[2]],
        "across": opened(tmp_path / "d", "npy", every[3], split_at=False),
    }
    lengths = {name: ag.open_source(source).lengths for name, source in sources.items()}
    plan = chunks(ag.mix(lengths, temperature=2), num_steps=90, remainder="drop", overlap=1)
    changed = plan.remix(at_step=20, weights=[1, 2, 3, 1]).rebudget(at_step=50, row_length=61)
    state = json.loads(json.dumps(ag.Batches(sources, changed).state(10)))
    batches, start = ag.Batches(sources, plan, shard=(1, 2)).resume(state)
    owner = {int(t): (k, n) for k in range(4) for n, doc in enumerate(every[k]) for t in doc}
    runs_across = 0
    for step, batch in enumerate(batches[start:], start):
        segments = list(segments_of(batch))
        for tokens in segments:
            owners = {owner[t] for t in tokens if t != END}
            if min(owners, default=(0,))[0] == 3:
                runs_across += len(owners) > 1
            else:
                assert len(owners) <= 1
                assert END not in (tokens[1:] if owners and min(owners)[0] == 1 else tokens[:-1])
        whole = ag.Batches(sources, changed)[step] if step % 20 == 0 else batch
        assert batch["tokens_num_next_tokens"] == whole["tokens_num_next_tokens"]
    assert runs_across


def test_a_row_of_a_mixture_is_traced_to_its_file(tmp_path):
    rng, sources = np.random.default_rng(0), {}
    for name, count in {"a": 2, "b": 3}.items():
        for part in range(count):
            np.save(tmp_path / f"{name}{part}.npy", rng.integers(END, 20, 64, dtype=np.uint16))
        sources[name] = ag.open_source(f"{tmp_path}/{name}*.npy", concatenate=True, split_at=END)
    mixture = ag.mix({name: source.lengths for name, source in sources.items()})
    batches, found = ag.Batches(sources, ag.chunk(mixture, max_tokens=16, row_length=16)), set()
    for batch in batches:
        path, start = batches.locate(batch["example_ids"][0, 0]), batch["example_starts"][0, 0]
        tokens = np.load(path)[start : start + 16]
        assert tokens.tolist() == batch["tokens"][0, : len(tokens)].tolist()
        found.add(path)
    assert len(found) == 5
    for none in (-1, 5):
        with pytest.raises(ValueError, match="example_id"):
            batches.locate(none)


def test_an_augmented_example_of_a_mixture_is_traced_to_its_store(tmp_path):
    stores = {name: ag.write_store(tmp_path / name, [{"tokens": [1, 2]}] * 3) for name in "ab"}
    plan = ag.bucket(ag.mix({name: each.lengths for name, each in stores.items()}), max_tokens=8)
    batches = ag.Batches(stores, plan, augment=lambda example, rng: example)
    assert batches.locate(4) == f"Example 1 of {tmp_path / 'b'}"


def test_a_row_is_traced_to_its_place_in_a_file_of_billions(tmp_path):
    path = write_flat(tmp_path / "big.bin", np.hstack(documents()))
    with path.open("r+b") as file:
        file.seek(2 * (2**32 + 5))
        file.write(np.array([7, 8, END, 9], np.uint16).tobytes())
    source = ag.open_source(path, dtype="uint16", concatenate=True, split_at=END)
    plan = ag.chunk(source.lengths, max_tokens=16, row_length=16, shuffle=False)
    batch = ag.Batches(source, plan)[-1]
    assert source.locate(batch["example_ids"][0, 0]) == str(path)
    assert batch["example_starts"][0, 0] == 2**32
    assert list(segments_of(batch)) == [[0] * 5 + [7, 8, END], [9]]
    with pytest.raises(ValueError, match="planned with chunk"):
        ag.pack(source.lengths, max_tokens=16, row_length=16, too_long="split")


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        ("npy", {"split_at": None}, "does not say which id.*split_at=False"),
        ("store", {"split_at": None}, "does not say which id.*split_at=False"),
        ("npy", {"split_at": 1}, "split_at=1 is not among.*split_at=False"),
        ("megatron", {"split_at": FIRST + 1}, r"does not end the documents.*end with \[2\]"),
        ("store", {"split_at": {"before": END}}, "does not begin the documents"),
        ("store", {"split_at": {"at": END}}, "names no side"),
        ("store", {"eos": 1}, "eos= changes each document"),
        ("npy", {"transform": dict}, "transform= changes each document"),
        ("store", {"dtype": "uint16"}, "dtype= is for flat files"),
    ],
)
def test_what_would_need_documents_is_refused(tmp_path, kind, options, error):
    with pytest.raises(ValueError, match=error):
        opened(tmp_path, kind, documents(), **options)


def test_whole_files_are_not_taken_for_documents(tmp_path):
    source = opened(tmp_path / "a", "npy", documents())
    with pytest.raises(ValueError, match="Plan with chunk"):
        ag.Batches(source, ag.pack(source.lengths, max_tokens=64, row_length=64, too_long="split"))
    with pytest.raises(ValueError, match="augment= changes each document"):
        ag.Batches(source, chunks(source.lengths), augment=lambda example, rng: example)
    with pytest.raises(ValueError, match="whole files"):
        ag.write_store(tmp_path / "copy", source)
    with pytest.raises(ValueError, match="not concatenated at the same separator"):
        ag.open_source([source, ag.open_source(tmp_path / "a", split_at=END)])
    with pytest.raises(ValueError, match="not for a list"):
        ag.open_source([{"tokens": [1]}], concatenate=True)
    both = ag.open_source([source, opened(tmp_path / "b", "store", documents())])
    assert both.locate(6).endswith(".npy") and "part-000" in both.locate(6)
    assert "tokens_entry_ids" in ag.Batches(both, chunks(both.lengths))[0]


@pytest.mark.parametrize("kind", ["nanoGPT", "npy", "megatron"])
def test_cloud_storage_takes_no_request_for_each_file(server, bucket, kind):  # noqa: F811
    options = {"concatenate": True, "split_at": END, **write(bucket / "a", kind, documents(), 60)}
    local = ag.open_source(bucket / "a", **options)
    source = ag.open_source("s3://corpus/a", cache_limit=0, **options)
    assert len(server.served) < 35 and source.identity == local.identity
    plan = chunks(source.lengths)
    for one, other in zip(ag.Batches(source, plan), ag.Batches(local, plan), strict=True):
        assert all(np.array_equal(one[key], other[key]) for key in other)


@pytest.mark.parametrize(
    ("kind", "error"), [("npy", "holds uint32 ids"), ("megatron", "truncated"), ("nanoGPT", "LFS")]
)
def test_a_file_that_was_not_sampled_is_checked_before_its_use(server, bucket, kind, error):  # noqa: F811
    options = {"concatenate": True, "split_at": END, **write(bucket / "a", kind, documents(), 60)}
    if kind == "npy":
        np.save(bucket / "a/part-007.npy", np.arange(50, dtype=np.uint32))
    elif kind == "megatron":
        os.truncate(bucket / "a/part-007.bin", 4)
    else:
        (bucket / "a/part-007.bin").write_text("version https://git-lfs.github.com/spec/v1")
    source = ag.open_source("s3://corpus/a/part-*", cache_limit=0, **options)
    with pytest.raises(ValueError, match=f"part-007.*{error}"):
        list(ag.Batches(source, chunks(source.lengths)))
