"""The same examples, written in each format and in any number of shards."""

import struct
from itertools import pairwise

import numpy as np

from agnoload.core.ragged import Ragged, offsets_of
from agnoload.formats.store.writer import ShardWriter, make_manifest

END_ID = 0


def random_columns(lengths):
    """Ids below 32,000, of which the small ones are the commonest. Each sequence ends in END_ID."""
    rng, columns = np.random.default_rng(0), {}
    for name, column in lengths.items():
        offsets = offsets_of(column)
        ids = (32_000 ** rng.random(offsets[-1])).astype(np.uint16)
        ids[offsets[1:] - 1] = END_ID
        columns[name] = Ragged(ids, offsets[:-1], column.astype(np.int64))
    return columns


def shards_of(columns, count):
    size = len(next(iter(columns.values())).lengths)
    for begin, end in pairwise(np.linspace(0, size, count + 1).astype(int)):
        cuts = {
            n: Ragged(c.values, c.starts[begin:end], c.lengths[begin:end])
            for n, c in columns.items()
        }
        yield {
            n: Ragged(c.flatten(), offsets_of(c.lengths)[:-1], c.lengths) for n, c in cuts.items()
        }


def write_store(path, shards):
    """A store as the Beam pipeline puts it together."""
    path.mkdir(parents=True)
    written = []
    for columns in shards:
        writer = ShardWriter(path, {})
        writer.append(columns)
        written.append(writer.finish())
        for name, file in writer.files.items():
            file.replace(path / name)
    manifest, files = make_manifest(written, {}, path, lambda name: (path / name).open("rb"))
    for name, file in files.items():
        file.replace(path / name)
    (path / "manifest.json").write_bytes(manifest.to_bytes())
    return path


def write_megatron(prefix, column):
    count = len(column.lengths)
    tables = column.lengths.astype("<i4"), column.starts * 2, np.arange(count + 1)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    column.values.tofile(prefix.with_suffix(".bin"))


def write_flat(prefix, column):
    column.values.tofile(prefix.with_suffix(".bin"))


def write_by_feature(folder, shards, write):
    """For formats with one feature a file. Returns the folder of each feature."""
    folders = {name: folder / name for name in shards[0]}
    for name, each in folders.items():
        each.mkdir(parents=True)
        for number, columns in enumerate(shards):
            write(each / f"{number:05}", columns[name])
    return folders


def write_tables(folder, shards, suffix):
    import pyarrow as pa
    from pyarrow import feather, parquet

    folder.mkdir()
    for number, columns in enumerate(shards):
        lists = {
            name: pa.ListArray.from_arrays(offsets_of(c.lengths), c.values.astype(np.int32))
            for name, c in columns.items()
        }
        path = folder / f"{number:05}.{suffix}"
        if suffix == "parquet":
            parquet.write_table(pa.table(lists), path)
        else:
            feather.write_feather(pa.table(lists), path, compression="uncompressed")
    return folder


def serialised(columns):
    import tensorflow as tf

    examples = [tf.train.Example() for _ in next(iter(columns.values())).lengths]
    for name, column in columns.items():
        ids = column.values.tolist()
        spans = pairwise(offsets_of(column.lengths).tolist())
        for example, (begin, end) in zip(examples, spans, strict=True):
            example.features.feature[name].int64_list.value.extend(ids[begin:end])
    return [example.SerializeToString() for example in examples]


def write_records(folder, shards, kind):
    """Shards of serialised examples, named as TFDS names them."""
    import tensorflow as tf
    from array_record.python.array_record_module import ArrayRecordWriter

    folder.mkdir(parents=True)
    paths = [
        str(folder / f"pairs-train.{kind}-{n:05}-of-{len(shards):05}") for n in range(len(shards))
    ]
    for path, records in zip(paths, shards, strict=True):
        is_tf = kind == "tfrecord"
        writer = tf.io.TFRecordWriter(path) if is_tf else ArrayRecordWriter(path, "group_size:1")
        for record in records:
            writer.write(record)
        writer.close()
    return paths


def describe_for_tfds(folder, names, counts):
    """Make a TFDS data set of the shards in a folder that is named `pairs/1.0.0`."""
    import tensorflow_datasets as tfds

    tokens = {name: tfds.features.Tensor(shape=(None,), dtype=np.int32) for name in names}
    tfds.folder_dataset.write_metadata(
        data_dir=str(folder),
        features=tfds.features.FeaturesDict(tokens),
        split_infos=[tfds.core.SplitInfo("train", shard_lengths=counts, num_bytes=0)],
        check_data=False,
    )
    return folder
