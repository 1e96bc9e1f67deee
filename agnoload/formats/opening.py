"""`open_source`: from whatever the user has to a source."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import DTypeLike

from agnoload.core.checks import PerFeature
from agnoload.core.source import Source
from agnoload.files.access import Access
from agnoload.files.locations import PathLike
from agnoload.formats.dispatch import Opener
from agnoload.formats.flat_layout import FlatOptions
from agnoload.sources.cache import cache_folder
from agnoload.sources.selection import Features, checked_names
from agnoload.sources.separators import checked_ids, with_separators


def open_source(
    data: Any,
    *,
    features: Features | None = None,
    transform: Callable[[Any], Any] | None = None,
    split: str | None = None,
    cache_dir: PathLike | None = None,
    cache_key: str | None = None,
    bos: PerFeature | None = None,
    eos: PerFeature | None = None,
    dtype: DTypeLike | None = None,
    split_at: int | None = None,
    cache_limit: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    """Open data where they are, as a source with `len()`, `[i]` and `lengths`.

    >>> source = open_source([{"ids": [7, 8, 9]}, {"ids": [5]}], features={"tokens": "ids"})
    >>> source[1], source.lengths
    ({'tokens': array([5])}, {'tokens': array([3, 1], dtype=int32)})

    Args:
        data: A path, a URL, a glob or a list of them: stores, TFDS or Hugging Face folders,
            TFRecord, ArrayRecord, Parquet, Arrow, JSON lines, Megatron, fairseq or flat token
            files. Or a TFDS builder or data source, a Hugging Face `Dataset`, an Arrow table, or
            any sequence of examples. A dict `{feature: data}` pairs data up, and a list of
            sources, `Dataset`s or tables joins them.
        features: The names to keep, or `{new name: old name}`. Nested ones are called "a/b".
        transform: Makes each example, after `features`, into the one to train on: a tokeniser,
            say. It runs at every read, and must give an example the same lengths each time.
        split: The split of a data set or a folder that has several. TFDS also takes slices.
        cache_dir: Where lengths, indexes and copies of Parquet files are kept. By default
            $AGNOLOAD_CACHE, or else the user's cache folder.
        cache_key: Your name for the transform, and for data that are not files. Lengths that
            depend on these are cached only if it is given. Change it whenever they change.
        bos: An id to put before each sequence of token ids as it is read, after `transform`, or
            `{feature: id}`. Masks and labels that run in step with the ids grow with them.
        eos: The same, to put after each sequence.
        dtype: The dtype of a flat file of token ids that has no header, such as "uint16".
        split_at: The id after which each document of a flat file ends. Without it, each file is
            one document.
        cache_limit: The bytes of local disk that data in a bucket may take, 20 GiB by default.
            Larger data are read by exact ranges. It also bounds copies of ArrayRecord files.
        storage_options: Credentials, endpoints and other settings for a bucket's client.
    """
    names = checked_names(features)
    if transform is not None and not callable(transform):
        raise ValueError(
            f"transform={transform!r} cannot be called. Pass a function of an example."
        )
    if cache_key is not None and not (isinstance(cache_key, str) and cache_key):
        raise ValueError(
            f"cache_key={cache_key!r} is not a name. Pass a string, such as 'gpt2-v1'."
        )
    bos, eos = checked_ids("bos", bos), checked_ids("eos", eos)
    cache = cache_folder(cache_dir, storage_options)
    opener = Opener(
        names=names,
        split=split,
        cache=cache,
        access=Access(cache, cache_limit, storage_options),
        cache_key=cache_key,
        flat=FlatOptions.of(dtype, split_at),
        has_transform=transform is not None,
    )
    opened = opener.open(data)
    is_open_already = getattr(opened.items, "is_remote", False) and not opener.access.data_bytes
    if is_open_already and (cache_limit is not None or storage_options is not None):
        raise ValueError(
            "cache_limit= and storage_options= cannot change a source that is open already. Pass "
            "them in the call that opens its URL."
        )
    source = with_separators(opener.finish(opened, transform), bos, eos)
    if len(opened.file_order.names) > 1:
        source.file_order = opened.file_order
    return source
