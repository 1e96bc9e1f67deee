import errno
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pytest

from agnoload import open_source
from agnoload.core.source import Cost
from tests.sources.writers import (
    check_holds,
    cut,
    flip_byte,
    pairs,
    plain,
    read_columns,
    sequences,
    table_of,
    unpacked,
    write_arrow,
    write_parquet,
)

PAIRS = pairs(40)
TOKENS = sequences(40)
FRAMES = [np.stack([tokens, -tokens, tokens + 1], axis=1) for tokens in TOKENS]
COLUMNS = {
    "list": (pa.list_(pa.uint16()), TOKENS),
    "large list": (pa.large_list(pa.int32()), TOKENS),
    "fixed size": (pa.list_(pa.int8(), 3), [np.arange(3) + n for n in range(40)]),
    "booleans": (pa.list_(pa.bool_()), [tokens > 50 for tokens in TOKENS]),
    "frames": (pa.list_(pa.list_(pa.float32(), 3)), FRAMES),
    "frames as lists": (pa.list_(pa.list_(pa.float64())), FRAMES),
    "images": (pa.list_(pa.list_(pa.list_(pa.int16()))), [np.stack([f, f], 2) for f in FRAMES]),
    "mostly empty": (pa.list_(pa.int64()), [t[: 5 * (n == 20)] for n, t in enumerate(TOKENS)]),
    "all empty": (pa.list_(pa.int64()), [tokens[:0] for tokens in TOKENS]),
}


def in_chunks(table, _):
    """Each chunk in an allocation of its own."""
    return pa.concat_tables(table.take(list(range(at, at + 10))) for at in range(0, 40, 10))


def mapped(table, folder):
    files = [write_arrow(folder / f"{at}", table.slice(at, 20)) for at in (0, 20)]
    return pa.concat_tables(pa.ipc.open_file(pa.memory_map(str(f))).read_all() for f in files)


def through_parquet(table, folder):
    return write_parquet(folder / "data", table)


@pytest.mark.parametrize("place", [lambda table, _: table, in_chunks, mapped, through_parquet])
@pytest.mark.parametrize("column", COLUMNS)
def test_every_numeric_column_is_gathered(tmp_path, place, column):
    kind, values = COLUMNS[column]
    scalars = {"label": list(range(40)), "flag": [n % 3 == 0 for n in range(40)]}
    table = pa.table({"x": pa.array([value.tolist() for value in values], kind), **scalars})
    examples = [{"x": x, "label": n, "flag": n % 3 == 0} for n, x in enumerate(values)]
    data = place(table, tmp_path)
    if isinstance(data, pa.Table):
        data, examples = data.slice(3, 33), examples[3:36]
    source = open_source(data)
    check_holds(source, examples)
    for name, found in read_columns(source, np.array([32, 0, 9, 9]), list(scalars)).items():
        assert unpacked(found) == [examples[i][name] for i in (32, 0, 9, 9)]


def test_structs_are_flattened_and_the_rest_stays_as_it_is(tmp_path):
    row = {"pair": {"en": [1, 2], "de": [3]}, "chat": [{"role": "user"}], "uneven": [[1], [2, 3]]}
    path = write_parquet(tmp_path / "data", pa.Table.from_pylist([row]))
    flat = {"pair/en": np.array([1, 2]), "pair/de": np.array([3])}
    check_holds(open_source(path), [{**flat, "chat": row["chat"], "uneven": row["uneven"]}])
    check_holds(open_source(path, features=["pair"]), [flat])
    check_holds(open_source(path, features={"x": "pair/de"}), [{"x": np.array([3])}])


@pytest.mark.parametrize("write", [write_parquet, write_arrow])
@pytest.mark.parametrize("null", [None, [1, None]])
def test_a_null_names_its_file_row_and_column(tmp_path, write, null):
    write(tmp_path / "a", pa.table({"good": [[1]] * 9, "bad": [[1]] * 9}))
    write(tmp_path / "b", pa.table({"good": [[1]] * 9, "bad": [[1]] * 8 + [null]}))
    source = open_source(tmp_path)
    assert source[17]["bad"] == null
    for use in (lambda: source.lengths, lambda: read_columns(source, np.array([17]), ["bad"])):
        with pytest.raises(ValueError, match=r"Row 8 of .*/b has a null in 'bad'"):
            use()
    assert open_source(tmp_path, features=["good"]).lengths["good"].sum() == 18


def test_a_corrupt_offset_never_reads_outside_its_list(tmp_path):
    path = write_arrow(tmp_path / "data", pa.table({"x": [[1] * 5, [2] * 6], "y": [[3] * 9] * 2}))
    sound, corrupt = (np.array([0, middle, 11], np.int32).tobytes() for middle in (5, 14))
    path.write_bytes(path.read_bytes().replace(sound, corrupt))
    source = open_source(path)
    for use in (lambda: source[0], lambda: source.lengths):
        with pytest.raises(ValueError, match="data is truncated or corrupt"):
            use()


def test_a_data_frame_and_a_lone_column_are_tables():
    table = table_of(PAIRS)
    check_holds(open_source(table.to_pandas()), PAIRS)
    columns = {"inputs": table["inputs"], "targets": table["targets"].chunk(0)}
    check_holds(open_source(columns), PAIRS)


def test_a_cache_inside_the_data_folder_is_not_taken_for_data(tmp_path):
    write_arrow(tmp_path / "data", PAIRS, compression="zstd")
    for _ in range(2):
        check_holds(open_source(tmp_path, cache_dir=tmp_path / "cache"), PAIRS)


def test_invalid_utf8_names_its_row(tmp_path):
    table = pa.table({"text": pa.array([b"fine", b"\xff"]).view(pa.string())})
    with pytest.raises(ValueError, match=r"Row 1 of .* invalid UTF-8 in 'text'"):
        open_source(write_arrow(tmp_path / "data", table))[1]


def test_shards_with_different_columns_open_on_those_that_they_share(tmp_path):
    write_parquet(tmp_path / "a", PAIRS)
    write_parquet(tmp_path / "b", table_of(PAIRS).select(["inputs"]))
    with pytest.raises(ValueError, match="Pass features= to keep those that they share"):
        open_source(tmp_path)
    assert len(open_source(tmp_path, features=["inputs"])) == 80


def test_parquet_is_converted_once_and_says_so(tmp_path, caplog):
    path, cache = write_parquet(tmp_path / "data", PAIRS), tmp_path / "cache"
    check_holds(open_source(path, cache_dir=cache), PAIRS)
    assert f"is being made, once, in {cache}" in caplog.text
    (copy,) = cache.glob("*.arrow")
    made = copy.stat().st_mtime_ns
    check_holds(open_source(path, cache_dir=cache), PAIRS)
    assert copy.stat().st_mtime_ns == made
    cut(copy, 1000)
    check_holds(open_source(path, cache_dir=cache), PAIRS)
    write_parquet(path, PAIRS[::-1])
    check_holds(open_source(path, cache_dir=cache), PAIRS[::-1])


def test_parquet_text_is_read_in_order_with_no_copy(tmp_path):
    rows = [{"text": f"línea {n}"} for n in range(20)]
    source = open_source(write_parquet(tmp_path / "data", rows), cache_dir=tmp_path / "cache")
    assert list(source) == rows
    with pytest.raises(ValueError, match=r"Pass transform=.* `agnoload prepare`"):
        _ = source.lengths
    assert not (tmp_path / "cache").exists()
    assert source[13] == rows[13]


def test_a_corrupt_parquet_page_is_refused_and_leaves_no_copy(tmp_path):
    table = pa.table({"x": [[0x1122334455667788]]})
    options = {"compression": None, "write_page_checksum": True, "write_statistics": False}
    path = write_parquet(tmp_path / "data", table, **options)
    flip_byte(path, path.read_bytes().index(b"\x88\x77\x66"))
    with pytest.raises(ValueError, match="data is truncated or corrupt"):
        _ = open_source(path, cache_dir=tmp_path / "cache").lengths
    assert {entry.suffix for entry in (tmp_path / "cache").rglob("*.*")} == {".lock"}


def test_parquet_without_a_usable_cache_says_how_to_get_one(tmp_path):
    path = write_parquet(tmp_path / "data", PAIRS)
    with pytest.raises(OSError, match=r"Cannot keep a copy of .* Set AGNOLOAD_CACHE") as raised:
        _ = open_source(path, cache_dir=path / "cache").lengths
    assert raised.value.errno == errno.ENOTDIR


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    dataset = datasets.Dataset.from_list(plain(PAIRS))
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([5, 1]))
    splits.save_to_disk(folder, num_shards={"train": 3, "test": 1})
    return folder


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.select(range(5, 31)),
        lambda data: data.select([7, 7, 39, 0]),
        lambda data: data.shuffle(seed=0, keep_in_memory=True).select(range(3, 20)),
        lambda data: data.rename_column("inputs", "x").remove_columns("targets"),
        lambda data: data.with_format("numpy", columns=["targets"]),
        lambda data: datasets.concatenate_datasets([data.select([3, 1]), data]),
        lambda data: data.map(lambda e: {"x": e["inputs"][:2]}, keep_in_memory=True),
    ],
)
def test_a_dataset_is_gathered_as_it_shows_itself(saved, change):
    dataset = change(datasets.load_from_disk(saved)["train"])
    source = open_source(dataset)
    assert source.cost is Cost.ARRAYS
    expected = [{name: np.array(value) for name, value in row.items()} for row in dataset]
    check_holds(source, expected)
    check_holds(pickle.loads(pickle.dumps(source)), expected)


def test_a_dataset_with_a_transform_of_its_own_is_read_through_it(saved):
    dataset = datasets.load_from_disk(saved)["train"]
    dataset.set_transform(lambda batch: {"x": [tokens[:2] for tokens in batch["inputs"]]})
    check_holds(open_source(dataset), [{"x": pair["inputs"][:2]} for pair in PAIRS])


def test_nulls_that_were_filtered_out_do_no_harm():
    dataset = datasets.Dataset.from_dict({"x": [[1], None, [2, 3]]})
    source = open_source(dataset.filter(lambda row: row["x"] is not None))
    check_holds(source, [{"x": np.array([1])}, {"x": np.array([2, 3])}])


def test_array_features_keep_their_shape():
    features = datasets.Features(x=datasets.Array2D((None, 3), "float32"))
    frames = [frame for frame in FRAMES if len(frame)]
    dataset = datasets.Dataset.from_dict({"x": frames}, features=features)
    check_holds(open_source(dataset), [{"x": frame} for frame in frames])


def test_a_saved_folder_opens_by_split(saved):
    check_holds(open_source(saved, split="train"), PAIRS)
    check_holds(open_source(saved / "test"), [PAIRS[5], PAIRS[1]])
    check_holds(open_source(datasets.load_from_disk(saved), split="test"), [PAIRS[5], PAIRS[1]])
    for data in (saved, datasets.load_from_disk(saved)):
        with pytest.raises(ValueError, match=r"splits \['test', 'train'\]. Choose one"):
            open_source(data)


def test_a_streamed_dataset_is_refused():
    stream = datasets.Dataset.from_list(plain(PAIRS)).to_iterable_dataset()
    with pytest.raises(ValueError, match="needs random access"):
        open_source(stream)


def test_a_list_of_data_sets_and_tables_is_joined():
    dataset = datasets.Dataset.from_dict({"ids": [[1], [2, 3]], "note": ["a", "b"]})
    parts = [dataset.select([1, 0]), pa.table({"ids": [[4]]}), open_source([{"ids": [5, 6]}])]
    source = open_source(parts, features={"tokens": "ids"})
    check_holds(source, [{"tokens": np.array(ids)} for ids in ([2, 3], [1], [4], [5, 6])])


def test_joining_never_makes_floats_of_token_ids():
    tables = [pa.table({"ids": pa.array([[1]], pa.list_(t))}) for t in (pa.uint64(), pa.int32())]
    with pytest.raises(ValueError, match=r"'ids' is int32 or uint64 .* Cast it"):
        open_source(tables)


def test_what_map_left_beside_a_saved_data_set_is_not_joined_to_it(tmp_path):
    datasets.Dataset.from_dict({"ids": [[1], [2, 3]]}).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda example: {"ids": [9]})
    assert open_source(tmp_path / "saved").lengths["ids"].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"made .*cache-.*repeat their examples"):
        open_source(tmp_path / "saved/*.arrow")
    with pytest.raises(ValueError, match="Name that folder"):
        open_source(tmp_path / "saved/*")


def with_total(path, total):
    """The first count of six rows in a footer is the file's own; the later ones are the group's."""
    data = path.read_bytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    at = data.index(b"\x16\x0c\x19", footer)
    path.write_bytes(data[: at + 1] + bytes([2 * total]) + data[at + 2 :])
    assert pa.parquet.read_metadata(path).num_rows == total
    return path


def test_a_parquet_footer_that_says_no_rows_loses_none(tmp_path):
    with_total(write_parquet(tmp_path / "a", PAIRS[:6]), 0)
    write_parquet(tmp_path / "b", PAIRS[6:])
    check_holds(open_source(tmp_path), PAIRS)
    with pytest.raises(ValueError, match="it has 6 rows, and says that it has 5"):
        open_source(with_total(write_parquet(tmp_path / "c", PAIRS[:6]), 5))
