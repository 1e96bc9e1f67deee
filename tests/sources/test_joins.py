"""Many shards and sources are read as one, which gives what reading each by itself does."""

import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import agnoload as ag
from agnoload.files import open_files
from tests.sources import writers
from tests.sources.test_store import mixed, write_shards
from tests.sources.writers import check_holds, read_columns, same_batches, sequences, unpacked

# The later shards need a wider dtype, one holds long examples, and one has only empty ones.
SHARDS = [
    *([ids + 1 for ids in sequences(9 + n, seed=n)] for n in range(3)),
    [np.zeros(0, np.int64)] * 2,
    [ids * 1000 for ids in sequences(6, seed=7, longest=700)],
]
EXAMPLES = [[{"tokens": ids} for ids in shard] for shard in SHARDS]


def megatron(path, shard):
    dtype = np.int32 if shard is SHARDS[-1] else np.uint16
    return writers.write_indexed(path, [ids.astype(dtype) for ids in shard], "fairseq")


def as_table(shard):
    import pyarrow as pa

    return pa.table({"tokens": pa.array(shard, pa.list_(pa.int32()))})


WRITERS = {
    "store": lambda path, shard: ag.write_store(path, ({"tokens": ids} for ids in shard)).path,
    "Megatron": megatron,
    "TNTIDX": lambda path, shard: writers.write_legacy_indexed(path, shard, "megatron"),
    "Arrow": lambda path, shard: writers.write_arrow(path, as_table(shard)),
    "Parquet": lambda path, shard: writers.write_parquet(path, as_table(shard)),
}
PLANS = {
    "bucket": lambda lengths: ag.bucket(lengths, max_tokens=1400, num_steps=6),
    "cut": lambda lengths: ag.bucket(
        lengths, max_tokens=96, max_length=12, too_long="truncate", num_steps=6
    ),
    "pack": lambda lengths: ag.pack(
        lengths, max_tokens=1024, row_length=256, too_long="split", num_steps=6
    ),
    "chunk": lambda lengths: ag.chunk(lengths, max_tokens=256, row_length=32, num_steps=6),
}
CASES = [(name, {}) for name in PLANS]
CASES += [(name, {"exact_lengths": False}) for name in PLANS if name != "chunk"]


def written(folder, kind):
    return [WRITERS[kind](folder / f"{kind}{n}", shard) for n, shard in enumerate(SHARDS)]


@pytest.mark.parametrize("kind", [*WRITERS, "sharded store"])
def test_shards_give_the_batches_of_a_list(tmp_path, kind):
    if kind == "sharded store":
        source = write_shards(tmp_path / "store", EXAMPLES, {})
    else:
        source = ag.open_source(written(tmp_path, kind))
    examples = [example for shard in EXAMPLES for example in shard]
    check_holds(source, examples)
    for planner in PLANS.values():
        plan = planner(source.lengths)
        same_batches(
            ag.Batches(pickle.loads(pickle.dumps(source)), plan), ag.Batches(examples, plan)
        )


@pytest.mark.parametrize("split_at", [None, 5])
def test_flat_files_give_their_documents(tmp_path, split_at):
    files = [np.arange(n, 9 * n).astype(np.uint16) % 7 for n in range(1, 5)]
    paths = [writers.write_flat(tmp_path / f"{n}.bin", ids) for n, ids in enumerate(files)]
    parts = [np.split(ids, np.flatnonzero(ids[:-1] == split_at) + 1) for ids in files]
    source = ag.open_source(paths, dtype="uint16", split_at=split_at)
    check_holds(source, [{"tokens": ids} for part in parts for ids in part])


def test_scalars_masks_and_frames_are_joined_in_their_dtypes(tmp_path):
    examples = list(mixed(40))
    stores = [ag.write_store(tmp_path / str(n), examples[n : n + 10]) for n in range(0, 40, 10)]
    source = ag.open_source(stores)
    check_holds(source, examples)
    for index, example in zip([39, 0, 1], source.__getitems__([39, 0, 1]), strict=True):
        assert [v.dtype for v in example.values()] == [v.dtype for v in source[index].values()]


@pytest.mark.parametrize(("planner", "options"), CASES)
@pytest.mark.filterwarnings("ignore:.*have no target")
def test_a_mixture_of_any_sources_gives_the_batches_of_lists(tmp_path, planner, options):
    options = options | ({"shard": (1, 2)} if planner in ("pack", "chunk") else {})
    examples = [example for shard in EXAMPLES for example in shard]
    sources = {kind: ag.open_source(written(tmp_path, kind)) for kind in WRITERS}
    lists = dict.fromkeys(sources, examples)
    # One source has a mask that the others are given, and one lies in no array.
    lists["chats"] = [{**each, "loss_mask": each["tokens"] % 2 > 0} for each in examples]
    sources["chats"] = ag.write_store(
        tmp_path / "c", lists["chats"], aligned={"loss_mask": "tokens"}
    )
    sources["list"] = lists["list"] = ag.open_source(examples)
    plan = PLANS[planner](ag.mix({name: source.lengths for name, source in sources.items()}))
    batches = pickle.loads(pickle.dumps(ag.Batches(sources, plan, **options)))
    same_batches(batches, ag.Batches(lists, plan, **options))


@pytest.mark.parametrize(("planner", "options"), CASES)
def test_sources_with_separators_give_the_batches_of_lists(tmp_path, planner, options):
    paths = written(tmp_path, "Megatron")
    ids = [(None, 2), (None, 2), (None, None), (1, 70_000), *((n, None) for n in range(3))]
    sources = {str(n): ag.open_source(paths, bos=bos, eos=eos) for n, (bos, eos) in enumerate(ids)}

    def grown(bos, eos):
        ends = [[] if token is None else [token] for token in (bos, eos)]
        return [{"tokens": [*ends[0], *each, *ends[1]]} for shard in SHARDS for each in shard]

    lists = {str(n): grown(*pair) for n, pair in enumerate(ids)}
    for name, parts in {"alike": "01", "unlike": "023"}.items():
        sources[name] = ag.open_source([sources[part] for part in parts])
        lists[name] = [example for part in parts for example in lists[part]]
    sources["twice"] = ag.open_source(sources["0"], bos=1)
    lists["twice"] = grown(1, 2)
    for names in (list(sources), ["0", "1", "alike"]):
        plan = PLANS[planner](ag.mix({name: sources[name].lengths for name in names}))
        batches = ag.Batches({name: sources[name] for name in names}, plan, **options)
        expected = ag.Batches({name: lists[name] for name in names}, plan, **options)
        same_batches(pickle.loads(pickle.dumps(batches)), expected)


def test_a_wrapper_that_changes_what_is_read_is_not_bypassed(tmp_path):
    class Shifted:
        def __init__(self, inner):
            self.inner = inner

        def __len__(self):
            return len(self.inner)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __getitem__(self, index):
            return {"tokens": self.inner[index]["tokens"] + 100}

    store = ag.write_store(tmp_path / "store", [{"tokens": [1] * 16}])
    plan = ag.chunk(store.lengths, max_tokens=8, row_length=4)
    assert ag.Batches(Shifted(store), plan)[0]["tokens"].tolist() == [[101] * 4] * 2


def test_a_mixture_still_refuses_lengths_that_are_not_its_own(tmp_path):
    sources = {n: ag.write_store(tmp_path / n, [{"tokens": [1, 2, 3]}] * 400) for n in "ab"}
    for wrong in (2, 4):
        lengths = np.full(400, 3)
        lengths[201] = wrong
        plan = ag.bucket(ag.mix({"a": np.full(400, 3), "b": lengths}), max_tokens=64, num_steps=90)
        with pytest.raises(ValueError, match=f"Example 601 has length 3 .* the plan has {wrong}"):
            list(ag.Batches(sources, plan))


def test_a_shard_that_is_cut_after_its_first_read_is_refused(tmp_path):
    source = ag.open_source(written(tmp_path, "Megatron")[2:])
    batches = ag.Batches(
        source, ag.chunk(source.lengths, max_tokens=256, row_length=32, num_steps=400)
    )
    sound = list(ag.Batches(source, batches.plan))
    for number in range(20):  # The steps that follow have now been found, and may be copied.
        batches[number]
    os.truncate(tmp_path / "Megatron4.bin", 0)
    time.sleep(0.01)  # Reads that follow at once share a check.
    with pytest.raises(ValueError, match=r"Megatron4\.bin was cut from"):
        for number in range(20, 400):
            same_batches([batches[number]], [sound[number]])


def test_shards_past_the_limit_on_maps_are_read_one_by_one(tmp_path, monkeypatch):
    monkeypatch.setattr(open_files, "MAPS", open_files.OpenFiles(6))
    source = ag.open_source(written(tmp_path, "Megatron"))
    check_holds(source, [example for shard in EXAMPLES for example in shard])


def test_threads_may_open_the_shards_together(tmp_path):
    source = ag.open_source(written(tmp_path, "store"))
    expected = [ids.tolist() for shard in SHARDS for ids in shard]
    orders = [np.random.default_rng(n).permutation(len(source))[:9] for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda ids: read_columns(source, ids, ["tokens"])["tokens"], orders)
    assert list(map(unpacked, found)) == [[expected[i] for i in ids] for ids in orders]
