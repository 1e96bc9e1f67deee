"""TensorFlow Datasets. TFDS says which records make a split and decodes them; they are read here.

That gives TFRecord builds the random access that TFDS offers only for ArrayRecord.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from agnoload.core.extras import needs_extra
from agnoload.core.source import Example
from agnoload.files.locations import Location, locate
from agnoload.files.writing import write_atomically
from agnoload.formats.format import Files, Opened, Options
from agnoload.formats.records.arrayrecord import ArrayRecordFiles
from agnoload.formats.records.reader import Records
from agnoload.formats.records.tf_example import decode_example
from agnoload.formats.records.tfrecord import TFRecordFiles
from agnoload.formats.splits import only_split
from agnoload.sources.cache import digest, entry, fingerprint, local_folder
from agnoload.sources.examples import as_example
from agnoload.sources.selection import Names, is_wanted

INFO, FEATURES = "dataset_info.json", "features.json"
_DESCRIPTION = re.compile(r".*\.(json|txt|subwords|tokens)")


def is_tfds_folder(path: Location) -> bool:
    return (path / INFO).is_file() and (path / FEATURES).is_file()


def folder_behind(source: Any) -> Location | None:
    """The prepared folder of a data source, if reading that gives just what the source gives."""
    info = source.dataset_info
    method = getattr(source, "deserialize_method", None)
    plain = not source.decoders and (method is None or method.name == "DESERIALIZE_AND_DECODE")
    formats = info.file_format is not None and info.file_format.value == "array_record"
    folder = locate(str(info.data_dir))
    return folder if plain and formats and is_tfds_folder(folder) else None


def _described_locally(folder: Location, cache: Location) -> Path:
    """A local folder with the files that describe a data set, so that TFDS makes no request."""
    if isinstance(folder, Path):
        return folder
    files = [folder / INFO, folder / FEATURES]
    if folder.is_dir():  # Labels and vocabularies too, where the server can list them.
        files = [file for file in folder.iterdir() if _DESCRIPTION.fullmatch(file.name)]
    copy = entry(local_folder(cache), "tfds", fingerprint(files))
    for file in files:
        if not (copy / file.name).exists():
            with write_atomically(copy / file.name, replace=False) as draft:
                draft.write(file.read_bytes())
    return copy


def _builder(folder: Location, cache: Location) -> Any:
    described = _described_locally(folder, cache)
    with needs_extra("tfds"):
        from tensorflow_datasets.core.read_only_builder import builder_from_directory
    try:
        return builder_from_directory(described)
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(
            f"TFDS cannot read the description of the data set in {folder}: {error}. "
            "Copy or prepare it again."
        ) from error


def _plain_texts(feature: Any, prefix: str = "") -> list[str]:
    """The flat names of these features if all are text, stored as it is. Else none."""
    from tensorflow_datasets.core.features.features_dict import FeaturesDict
    from tensorflow_datasets.core.features.text_feature import Text
    from tensorflow_datasets.core.features.translation_feature import Translation

    if type(feature) is Text:
        optional = feature.get_tensor_info().optional
        return [prefix[:-1]] if prefix and not feature.encoder and not optional else []
    if type(feature) not in (FeaturesDict, Translation):
        return []
    parts = [_plain_texts(part, f"{prefix}{name}/") for name, part in feature.items()]
    return [name for part in parts for name in part] if all(parts) else []


def _plain_shapes(feature: Any, prefix: str = "") -> dict[str, tuple[int | None, ...]]:
    """By flat name, the shapes of the scalars and vectors that TFDS would only cast and reshape."""
    from tensorflow_datasets.core import features

    if type(feature) is features.FeaturesDict:
        parts = (_plain_shapes(part, f"{prefix}{name}/") for name, part in feature.items())
        return {name: shape for part in parts for name, shape in part.items()}
    inner = feature.feature if type(feature) is features.Sequence else feature
    if type(inner) not in (features.Tensor, features.Scalar, features.ClassLabel):
        return {}
    shape = tuple(feature.get_tensor_info().shape)
    return {prefix[:-1]: shape} if len(shape) < 2 else {}


def _decode_texts(names: list[str], record: bytes) -> Example:
    """Faster than TFDS, which would keep a tokeniser waiting."""
    example = decode_example(record)
    return {name: example[name] for name in names}


class _Decoder:
    """Pickles as the folder, since TFDS features are not made to be pickled."""

    def __init__(self, folder: Location, names: Names | None, cache: Location) -> None:
        self._folder, self._names, self._cache = folder, names, cache
        self._decode: Callable[[bytes], Any] | None = None
        self.plain_shapes: dict[str, tuple[int | None, ...]] = {}  # Known once a record is decoded.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Decoder, (self._folder, self._names, self._cache)

    def _load(self) -> Callable[[bytes], Any]:
        features = _builder(self._folder, self._cache).info.features
        from tensorflow_datasets.core.example_parser import ExampleParserNp
        from tensorflow_datasets.core.features.features_dict import FeaturesDict

        self.plain_shapes = _plain_shapes(features)
        keys = features.keys() if self._names and type(features) is FeaturesDict else []
        wanted = {key: features[key] for key in keys if is_wanted(key, self._names or {})}
        if texts := _plain_texts(FeaturesDict(wanted) if wanted else features):
            return partial(_decode_texts, texts)
        if not wanted:
            return lambda record: features.deserialize_example_np(record)
        # The images or the audio beside a chosen text would take longest, and may need TensorFlow.
        parser, chosen = ExampleParserNp(features.get_serialized_info()), FeaturesDict(wanted)

        def decode(record: bytes) -> Any:
            parsed = parser.parse_example(record)
            return chosen.decode_example_np({key: parsed[key] for key in wanted})

        return decode

    def __call__(self, record: bytes) -> Example:
        if self._decode is None:
            self._decode = self._load()
        try:
            return as_example(self._decode(record))
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # TFDS raises whatever its features and protobuf do.
            raise ValueError(f"{type(error).__name__}: {error}") from error


def open_folder(files: Files, options: Options) -> Opened:
    folder, *others = files
    if others:
        raise ValueError(
            f"{folder} and {others[0]} are separate TFDS data sets. Name one, or open each by "
            "itself and pass a list of the sources."
        )
    return open_tfds(folder, options.split, options.names, options.cache)


def open_tfds(folder: Location, split: Any, names: Names | None, cache: Location) -> Opened:
    """The examples of a split, such as "train[:5%]"."""
    folder = locate(folder)
    if not is_tfds_folder(folder):
        raise ValueError(
            f"There is no prepared TFDS data set in {folder}. Call download_and_prepare() on the "
            "builder first."
        )
    info = _builder(folder, cache).info
    split = split or only_split(list(info.splits), str(folder))
    try:
        instructions = info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        raise ValueError(
            f"split={split!r} does not fit {folder}, whose splits are {list(info.splits)}: {error}"
        ) from None
    if not instructions:
        raise ValueError(f"split={split!r} holds no example of {folder}. Take a wider slice.")

    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in ("tfrecord", "array_record"):
        raise ValueError(
            f"{folder} is in the {file_format} format. Pass its tfds.data_source(...) instead, or "
            "prepare it with file_format='array_record'."
        )
    expected = {folder / Path(part.filename).name: part.examples_in_shard for part in instructions}
    for path in expected:
        if not path.is_file():
            raise FileNotFoundError(f"The shard {path} is missing. Copy or prepare it again.")
    kind = TFRecordFiles if file_format == "tfrecord" else ArrayRecordFiles
    files = kind(list(expected), cache)
    for (path, count), found in zip(expected.items(), files.counts, strict=True):
        if found != count:
            raise ValueError(
                f"{path} has {found:,} records, but {INFO} says {count:,}. It is truncated or from "
                "another build: copy or prepare it again."
            )
    numbers = {path: number for number, path in enumerate(expected)}
    slices = [
        (numbers[folder / Path(part.filename).name], int(part.skip), int(part.take))
        for part in instructions
    ]
    records = Records(files, slices, _Decoder(folder, names, cache))
    name = digest(records.fingerprint, fingerprint([folder / FEATURES]))
    return Opened(records, lambda: name)
