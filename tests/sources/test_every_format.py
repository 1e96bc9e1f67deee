"""The promises that hold whatever the format is."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from agnoload import open_source, write_store
from agnoload.core.source import Cost
from agnoload.files import open_files
from tests.sources import writers
from tests.sources.writers import check_holds, plain, read_columns

WRITERS = {
    "tfrecord": writers.write_tfrecord,
    "array_record": writers.write_array_record,
    "parquet": writers.write_parquet,
    "arrow": writers.write_arrow,
    "arrow_stream": lambda path, examples: writers.write_arrow(path, examples, stream=True),
    "arrow_lz4": lambda path, examples: writers.write_arrow(path, examples, compression="lz4"),
    "megatron": lambda path, examples: writers.write_indexed(path, [e["tokens"] for e in examples]),
    "legacy": lambda path, rows: writers.write_legacy_indexed(path, [e["tokens"] for e in rows]),
    "json": writers.write_json_lines,
    "store": write_store,
}
# Their own tests cut these short, as each notices it in its own way.
UNSEALED = ("store", "megatron", "legacy", "json")
EXAMPLES = [{"tokens": tokens} for tokens in writers.sequences(60, longest=200)]


@pytest.fixture(scope="module")
def globs(tmp_path_factory):
    """Three shards of each format, with names that do not give the format away."""
    found = {}
    for kind, write in WRITERS.items():
        folder = tmp_path_factory.mktemp("dönnées à lire")
        for shard, (begin, end) in enumerate([(0, 25), (25, 26), (26, 60)]):
            write(folder / f"part{shard}", EXAMPLES[begin:end])
        found[kind] = str(folder / "part*")
    return found


@pytest.fixture(params=WRITERS)
def pattern(request, globs):
    return globs[request.param]


def test_the_format_is_told_by_content(pattern):
    check_holds(open_source(pattern), EXAMPLES)


def test_a_list_is_sorted_so_that_hosts_agree(pattern):
    check_holds(open_source([pattern.replace("*", f"{n}*") for n in (2, 0, 1)]), EXAMPLES)


def test_features_are_renamed(pattern):
    source = open_source(pattern, features={"inputs": "tokens", "targets": "tokens"})
    check_holds(source, [{"inputs": e["tokens"], "targets": e["tokens"]} for e in EXAMPLES])


def test_an_unknown_feature_is_refused_with_those_there_are(pattern):
    with pytest.raises(ValueError, match=r"no feature 'text'. It has \['tokens'\]"):
        open_source(pattern, features=["text"])


def test_a_transform_sees_the_renamed_features(pattern):
    source = open_source(pattern, features={"x": "tokens"}, transform=lambda e: {"y": e["x"][:3]})
    check_holds(source, [{"y": example["tokens"][:3]} for example in EXAMPLES])


def test_ids_out_of_range_never_wrap(pattern):
    source = open_source(pattern)
    assert plain([source[-1]]) == plain(EXAMPLES[-1:])
    with pytest.raises(IndexError):
        source[60]
    with pytest.raises(IndexError):
        source.__getitems__([0, 60])


def test_the_data_folder_is_never_written_to(pattern):
    def listing():
        folder = Path(pattern).parent
        return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}

    before = listing()
    check_holds(open_source(pattern), EXAMPLES)
    assert listing() == before


@pytest.mark.parametrize("kind", WRITERS)
def test_the_identity_follows_the_content_and_not_the_place(globs, kind, tmp_path):
    pattern = globs[kind]
    shutil.copytree(Path(pattern).parent, tmp_path / "copy")
    assert open_source(tmp_path / "copy/part*").identity == open_source(pattern).identity
    blocks = [[{"tokens": np.full(8, 3 * corpus + n)} for n in range(3)] for corpus in range(2)]
    for corpus, examples in enumerate(blocks):
        WRITERS[kind](tmp_path / f"corpus{corpus}", examples)
    found = [open_source(tmp_path / f"corpus{corpus}") for corpus in range(2)]
    found += [open_source(found[0], eos=9), open_source(found), open_source(found[::-1])]
    assert len({source.identity for source in found} - {None}) == 5


def test_a_used_source_pickles_without_its_data(pattern):
    source = open_source(pattern)
    check_holds(source, EXAMPLES)
    pickled = pickle.dumps(source)
    assert len(pickled) < sum(example["tokens"].nbytes for example in EXAMPLES) / 10
    check_holds(pickle.loads(pickled), EXAMPLES)


def test_threads_read_while_files_are_evicted(pattern, monkeypatch):
    monkeypatch.setattr(open_files.MAPS, "limit", 1)
    monkeypatch.setattr(open_files.READERS, "limit", 1)
    source = open_source(pattern)
    ids = np.random.default_rng(0).integers(0, 60, 200)
    with ThreadPoolExecutor(4) as pool:
        assert plain(pool.map(source.__getitem__, ids)) == plain(EXAMPLES[i] for i in ids)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrow_lz4", "megatron"])
def test_flat_formats_hand_over_plain_views(globs, kind):
    source = open_source(globs[kind].replace("*", "0*"))
    assert source.cost is Cost.ARRAYS
    first, second = (read_columns(source, np.array([i]), ["tokens"])["tokens"] for i in (0, 24))
    assert type(first.values) is np.ndarray
    assert not first.values.flags.writeable
    assert np.shares_memory(first.values, second.values)


def read_in_child(sources, answers):
    answers.put([plain(source) for source in sources])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_used_sources_work_in_a_child_process(globs, method):
    sources = [open_source(pattern) for pattern in globs.values()]
    expected = [plain(source) for source in sources]
    context = multiprocessing.get_context(method)
    answers = context.Queue()
    child = context.Process(target=read_in_child, args=(sources, answers), daemon=True)
    child.start()
    assert answers.get(timeout=120) == expected
    child.join()


def test_no_framework_is_imported_to_read_a_file(globs):
    script = """if True:
        import sys
        from agnoload import open_source
        assert not {"pyarrow", "google_crc32c", "array_record", "tqdm"} & set(sys.modules)
        print({int(open_source(pattern).lengths["tokens"].sum()) for pattern in sys.argv[1:]})
        assert not {"tensorflow", "tensorflow_datasets", "torch", "datasets"} & set(sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", script, *globs.values()], text=True)
    assert output.strip() == str({sum(len(example["tokens"]) for example in EXAMPLES)})


@pytest.mark.parametrize("kind", ["tfrecord", "array_record", "parquet", "arrow", "megatron"])
def test_5000_shards_are_read_under_a_limit_of_1024_open_files(tmp_path, kind):
    for number in range(3):
        WRITERS[kind](tmp_path / f"model{number}", [{"tokens": np.arange(number + 1)}])
    models = [sorted(tmp_path.glob(f"model{number}*")) for number in range(3)]
    for shard in range(5000):
        for model in models[shard % 3]:
            (tmp_path / f"shard{shard:04}{model.suffix}").hardlink_to(model)
    script = """if True:
        import os, resource, sys
        import numpy as np
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        os.fsync = lambda descriptor: None  # Five thousand of them would only test the disk.
        from agnoload import open_source
        source = open_source(sys.argv[1])
        ids = np.random.default_rng(0).permutation(5000)
        assert (source.lengths["tokens"][ids] == ids % 3 + 1).all()
        kept = source.__getitems__(ids.tolist())
        assert [len(example["tokens"]) for example in kept] == (ids % 3 + 1).tolist()
        assert (source.read(ids, {"tokens": None})["tokens"].lengths == ids % 3 + 1).all()
        print(len(source))
    """
    command = [sys.executable, "-c", script, str(tmp_path / "shard*")]
    assert subprocess.check_output(command, text=True).strip() == "5000"


@pytest.mark.parametrize("kind", ["tfrecord", "array_record", "parquet", "arrow", "megatron"])
def test_a_worker_refuses_a_file_that_changed_since_it_was_opened(tmp_path, kind):
    WRITERS[kind](tmp_path / "data", EXAMPLES[:5])
    pickled = pickle.dumps(open_source(tmp_path / "data"))
    WRITERS[kind](tmp_path / "data", EXAMPLES[5:11])
    with pytest.raises(ValueError, match=r"has changed since it was opened|was cut from"):
        pickle.loads(pickled)[0]


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind not in UNSEALED])
@pytest.mark.parametrize("missing", [1, 8, 900])
def test_a_truncated_shard_is_named(tmp_path, kind, missing):
    for shard in range(2):
        WRITERS[kind](tmp_path / f"part{shard}", EXAMPLES)
    writers.cut(tmp_path / "part1", -missing)
    with pytest.raises(ValueError, match=r"part1 is.* truncated.* again"):
        open_source(tmp_path)
