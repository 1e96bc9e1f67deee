import json
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agnoload.formats.store import writer as store_writer
from agnoload.formats.store.reader import Store, is_store
from agnoload.formats.store.writer import ShardWriter, make_manifest, write_store
from tests.sources.writers import plain, prefetch, read_columns, unpacked

OLD = [{"tokens": [1, 2, 3]}, {"tokens": [4]}]
GOLDEN = Path(__file__).with_name("golden_store")


def mixed(count):
    for n in range(count):
        yield {
            "tokens": np.arange(n % 5) * 1000 * n,
            "loss/mask": np.arange(n % 5) > 1,
            "audio": np.full((n % 3, 2), n / 4, np.float16),
            "label": np.int32(n),
        }


def write_shards(path, runs, aligned):
    """A sharded store, from the parts that `prepare` uses."""
    (scratch := path.with_name("scratch")).mkdir()
    path.mkdir()
    shards = []
    for examples in runs:
        writer = ShardWriter(scratch, aligned)
        for columns in store_writer._blocks(examples, aligned):
            writer.append(columns)
        shards.append(writer.finish())
        for name, file in writer.files.items():
            file.replace(path / name)
    manifest, files = make_manifest(shards, aligned, scratch, lambda name: (path / name).open("rb"))
    for name, file in files.items():
        file.replace(path / name)
    (path / "manifest.json").write_bytes(manifest.to_bytes())
    return Store(path)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(store_writer, "BLOCK_EXAMPLES", 2)


@pytest.fixture(params=["one shard", "three shards"])
def store(request, tmp_path):
    examples, aligned = list(mixed(30)), {"loss/mask": "tokens"}
    if request.param == "one shard":
        return write_store(tmp_path / "store", examples, aligned=aligned)
    return write_shards(tmp_path / "store", [examples[:1], examples[1:9], examples[9:]], aligned)


def test_every_kind_of_feature_comes_back_in_one_dtype(store):
    assert plain(store) == plain(mixed(30))
    dtypes = {"tokens": "int32", "loss/mask": "bool", "audio": "float16", "label": "int32"}
    assert all({name: v.dtype.name for name, v in example.items()} == dtypes for example in store)
    assert store[0]["audio"].shape == (0, 2)
    assert store.aligned == {"loss/mask": "tokens"}
    assert {name: lengths.tolist() for name, lengths in store.lengths.items()} == {
        "tokens": [n % 5 for n in range(30)],
        "audio": [n % 3 for n in range(30)],
    }


@pytest.mark.parametrize("ids", [[29, 0, 7, 7, 12, 3], [2, 3], [0], [*range(30)][::-1] * 2])
def test_columns_hold_the_examples_asked_for(store, ids):
    prefetch(store, np.array(ids))
    for name, column in read_columns(store, np.array(ids), list(store[0])).items():
        assert unpacked(column) == [store[i][name].tolist() for i in ids]
        assert column.dtype == store[0][name].dtype


def test_ids_out_of_range_are_refused(store):
    for index in (-31, 30):
        with pytest.raises(IndexError):
            store[index]


def test_opening_and_reading_copy_nothing(tmp_path):
    write_store(tmp_path, ({"tokens": [n] * 20} for n in range(30_000)))
    Store(tmp_path)[0]  # This imports what checksums need.
    tracemalloc.start()
    store = Store(tmp_path)
    column = read_columns(store, np.array([7]), ["tokens"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 35_000
    values = column["tokens"].values
    assert (type(values), len(values), values.flags.writeable) == (np.ndarray, 600_000, False)


def test_writing_takes_bounded_memory(tmp_path):
    tracemalloc.start()
    store = write_store(tmp_path, ({"x": np.full(2**17, n, np.float64)} for n in range(100)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(store) == 100
    assert peak < 40 * 2**20


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 255], "uint8"),
        ([127, -1], "int8"),
        ([255, -1], "int16"),
        ([1, 2, 256, 65_535], "uint16"),
        ([1, 300, 2, -100, 3, 50_000], "int32"),
        ([7, 7, 2**32 - 1], "uint32"),
        ([2**32 - 1, 5, -1], "int64"),
        ([1, 1, 2**64 - 1], "uint64"),
        ([True, False, 2], "uint8"),
        ([2**40, 1, 0.1], "float64"),
    ],
)
def test_tokens_are_widened_when_a_later_example_needs_it(tmp_path, small_blocks, values, dtype):
    store = write_store(tmp_path, ({"tokens": [value]} for value in values))
    assert [example["tokens"].item() for example in store] == values
    assert store[0]["tokens"].dtype == dtype
    assert len(os.listdir(tmp_path)) == 7


@pytest.mark.parametrize("values", [[2**64 - 1, 1], [2**64 - 1, 1, -1], [2**60 + 1, 0.5]])
def test_large_integers_are_never_rounded(tmp_path, values):
    examples = ({"id": value} for value in values)
    if min(values) == 1:
        assert [example["id"] for example in plain(write_store(tmp_path, examples))] == values
    else:
        with pytest.raises(ValueError, match="No dtype holds every value of 'id'"):
            write_store(tmp_path, examples)


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(-(2**33), 2**33) | st.integers(0, 300)), min_size=1))
def test_any_sequences_come_back_unchanged(tmp_path_factory, small_blocks, sequences):
    store = write_store(tmp_path_factory.mktemp("store"), ({"x": row} for row in sequences))
    assert [example["x"].tolist() for example in store] == sequences
    assert store.lengths["x"].tolist() == list(map(len, sequences))


def test_empty_lists_take_the_form_of_the_other_examples(tmp_path, small_blocks):
    frames = np.ones((2, 3), np.int16)
    store = write_store(tmp_path, [{"x": x} for x in ([], [], [], frames, [], [], [])])
    assert [example["x"].shape for example in store] == [(0, 3)] * 3 + [(2, 3)] + [(0, 3)] * 3
    assert store[0]["x"].dtype == np.int16


def test_a_buffer_that_is_filled_again_is_not_a_trap(tmp_path):
    def examples(buffer):
        for n in range(3):
            buffer[:] = n
            yield {"x": buffer}

    store = write_store(tmp_path, examples(np.zeros(1, ">f4")))
    assert plain(store) == [{"x": [0]}, {"x": [1]}, {"x": [2]}]


def test_any_feature_name_stays_inside_the_folder(tmp_path):
    names = ["../up", "a/b", "a_b", "A_B", "", "é\n\0", "x" * 999, "manifest.json"]
    example = {name: [n] for n, name in enumerate(names)}
    assert plain(write_store(tmp_path / "store", [example])) == [example]
    assert os.listdir(tmp_path) == ["store"]


@pytest.mark.parametrize(
    ("examples", "aligned", "message"),
    [
        ([], None, "no examples"),
        ({"x": [[1]]}, None, "one dict"),
        ([[1, 2]], None, "Example 0 is .* should be a dict"),
        ([{1: [1]}], None, "name 1 is not a string"),
        ([{"x": [1]}, {"y": [1]}], None, r"Example 1 has the features \['y'\]"),
        ([{"x": "text"}], None, "'x' of example 0 is 'text'"),
        ([{"x": [1]}, {"x": None}], None, "'x' of example 1 is None"),
        ([{"x": [[1], [1, 2]]}], None, "rectangular"),
        ([{"x": [1]}, {"x": 1}], None, "one number in example 1"),
        ([{"x": np.ones((1, 2))}, {"x": np.ones((1, 3))}], None, r"example 1 has the shape"),
        ([{"x": [1], "m": [1]}, {"x": [1], "m": []}], {"m": "x"}, "Example 1 has 0 values in 'm'"),
        ([{"x": [1], "m": 1}], {"m": "x"}, "one sequence feature to another"),
        ([{"x": [1], "m": [1]}], {"m": "x", "x": "m"}, "not itself aligned"),
        ([{"x": [1], "m": [1]}], ["m"], "should be a dict"),
    ],
)
def test_bad_examples_are_named_and_lose_nothing(tmp_path, examples, aligned, message):
    before = contents(write_store(tmp_path / "old", OLD).path)
    for name in ("old", "new"):
        with pytest.raises(ValueError, match=message):
            write_store(tmp_path / name, examples, aligned=aligned, overwrite=True)
    assert contents(tmp_path / "old") == before
    assert os.listdir(tmp_path) == ["old"]


def test_only_a_store_is_overwritten_and_only_when_asked(tmp_path):
    write_store(tmp_path / "store", OLD)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_store(tmp_path / "store", OLD)
    (tmp_path / "store/notes.txt").write_text("mine")
    assert len(write_store(tmp_path / "store", [{"y": 1}], overwrite=True)) == 1
    assert len(os.listdir(tmp_path / "store")) == 4
    (tmp_path / "manifest.json").write_text("{}")
    assert is_store(tmp_path / "store")
    assert not any(map(is_store, [tmp_path, tmp_path / "none", tmp_path / "manifest.json"]))
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(FileExistsError, match="Choose a"):
            write_store(path, OLD, overwrite=True)


def test_a_store_can_be_rewritten_from_itself(store):
    assert plain(write_store(store.path, store, overwrite=True)) == plain(mixed(30))
    assert Store(store.path).aligned == {"loss/mask": "tokens"}


def test_one_of_many_writers_wins_whole(tmp_path):
    def write(n):
        try:
            return len(write_store(tmp_path / "store", [{"x": [n]}] * n))
        except FileExistsError:
            return 0

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(write, range(1, 7)))
    assert plain(Store(tmp_path / "store")) == [{"x": [winner]}] * winner


def test_a_full_disk_is_explained_and_keeps_the_old_store(tmp_path):
    before = contents(write_store(tmp_path, OLD).path)
    code = """if True:
        import resource, sys, agnoload
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        agnoload.write_store(sys.argv[1], [{"tokens": [1] * 20_000}], overwrite=True)"""
    assert f"no room to write the store {tmp_path}" in run_python(code, tmp_path).stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("renames", [0, 3, 6, 7])
def test_a_killed_writer_leaves_the_old_store_or_the_new(tmp_path, renames):
    write_store(tmp_path, OLD)
    code = """if True:
        import os, sys, agnoload
        left, replace = [int(sys.argv[2])], os.replace
        def replace_or_die(*paths):
            if left[0]:
                replace(*paths)
            left[0] -= 1
            if left[0] <= 0:
                os.kill(os.getpid(), 9)
        os.replace = replace_or_die
        agnoload.write_store(sys.argv[1], [{"tokens": [9]}], overwrite=True)"""
    assert run_python(code, tmp_path, renames).returncode == -9
    assert plain(Store(tmp_path)) == ([{"tokens": [9]}] if renames == 7 else OLD)
    write_store(tmp_path, OLD, overwrite=True)
    assert len([file for file in tmp_path.rglob("*") if file.is_file()]) == 7


def test_a_pickle_is_a_path_and_notices_a_new_store(store):
    pickled = pickle.dumps(store)
    assert len(pickled) < 400
    assert plain(pickle.loads(pickled)) == plain(mixed(30))
    write_store(store.path, OLD, overwrite=True)
    with pytest.raises(ValueError, match="was replaced"):
        pickle.loads(pickled)


def test_an_open_store_never_reads_its_replacement(store):
    is_sharded = len(json.loads((store.path / "manifest.json").read_text())["shards"]) > 1
    write_store(store.path, OLD, overwrite=True)
    if is_sharded:
        with pytest.raises(ValueError, match="was replaced"):
            store[29]
    else:
        assert plain(store) == plain(mixed(30))


def test_many_shards_need_few_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    write_shards(tmp_path / "store", [[{"x": [n] * (n + 1)}] for n in range(200)], {})
    code = """if True:
        import resource, sys, agnoload
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        print(sum(int(example["x"][0]) for example in list(agnoload.open_source(sys.argv[1]))))"""
    assert run_python(code, tmp_path / "store").stdout == f"{sum(range(200))}\n"


def test_what_is_wrong_with_a_store_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no store at"):
        Store(tmp_path / "none")
    with pytest.raises(ValueError, match="not a finished one"):
        Store(tmp_path)
    write_store(tmp_path, OLD)
    manifest, (values,) = tmp_path / "manifest.json", tmp_path.glob("*.values.*")
    (offsets,) = tmp_path.glob("*.offsets.*")
    for file, damage, message in [
        (manifest, lambda b: b.replace(b'"version": 1', b'"version": 3'), "version 3.*Upgrade"),
        (manifest, lambda b: b[:-9], "manifest.json cannot be used"),
        (manifest, lambda b: b.replace(b'"tokens.v', b'"../tokens.v'), "not a store's file"),
        (values, lambda b: b[:-1], f"{values.name} has 131 bytes instead of 132"),
        (values, lambda b: b.replace(b"|u1", b"|O1"), f"header of {values.name}"),
        (
            offsets,
            lambda b: b[:-8] + b"\x63" + bytes(7),
            f"{offsets.name}, bytes 0 to 152 do not match",
        ),
    ]:
        sound = file.read_bytes()
        file.write_bytes(damage(sound))
        for read in (list, lambda store: read_columns(store, np.array([1]), ["tokens"])):
            with pytest.raises(ValueError, match=message):
                read(Store(tmp_path))
        file.write_bytes(sound)
    values.unlink()
    with pytest.raises(ValueError, match=f"{values.name} is missing"):
        Store(tmp_path)


def test_the_files_are_what_numpy_saves(store, tmp_path):
    for file in store.path.glob("*.npy"):
        np.save(tmp_path / "again.npy", np.load(file, allow_pickle=False))
        assert (tmp_path / "again.npy").read_bytes() == file.read_bytes()


def test_the_format_of_version_1_is_frozen(tmp_path):
    examples = list(mixed(8))
    assert plain(Store(GOLDEN)) == plain(examples)
    written = write_shards(tmp_path / "new", [examples[:3], examples[3:]], {"loss/mask": "tokens"})
    new, old = contents(written.path), contents(GOLDEN)
    manifest = json.loads(new.pop("manifest.json"))
    del manifest["checksum"], manifest["block_checksums"]  # The first release ignores them.
    assert json.dumps(manifest, indent=1).encode() + b"\n" == old.pop("manifest.json")
    assert written.identity == Store(GOLDEN).identity
    for name, data in list(old.items()):
        old[name.split(".")[2] + ".crc"] = zlib.crc32(data).to_bytes(4, "little")
    assert new == old


FUZZ = """
import json, random, resource, sys
from pathlib import Path
import numpy as np, psutil
from agnoload.formats.store.reader import Store
from tests.sources.fuzz import damaged
from tests.sources.writers import prefetch, read_columns

ODD = [None, True, -1, 0, 1, 2**62, 10**30, 1.5, "", "O", "tokens", "float64"]
ODD += [[], [0], [2**61] * 9, {}]
def reshaped(node):
    while True:
        key = dice.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or dice.random() < 0.15:
            break
        node = node[key]
    if dice.random() < 0.2:
        del node[key]
    else:
        siblings = list(node.values() if isinstance(node, dict) else node)
        node[key] = dice.choice(dice.choice([ODD, ODD, siblings]))

folder, dice, refused = Path(sys.argv[1]), random.Random(0), 0
cap = psutil.Process().memory_info().vms + 2**27
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for number in range(1500):
    file = folder / "manifest.json" if number % 3 else dice.choice(sorted(folder.glob("*.npy")))
    sound = file.read_bytes()
    if number % 3 == 1:
        reshaped(tree := json.loads(sound))
    file.write_bytes(json.dumps(tree).encode() if number % 3 == 1 else damaged(sound, dice))
    try:
        store = Store(folder)
        list(store), store.lengths, prefetch(store, np.arange(len(store)))
        read_columns(store, np.arange(len(store)), list(store[0]))
    except ValueError as error:
        if type(error) is not ValueError or str(folder) not in str(error):
            raise
        refused += 1
    file.write_bytes(sound)
print(refused)
"""


def test_a_damaged_store_gives_a_result_or_an_error_that_names_it(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    result = run_python(FUZZ, shutil.copytree(GOLDEN, tmp_path / "store"))
    assert result.stderr == ""
    assert int(result.stdout) > 1000
