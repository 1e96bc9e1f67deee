"""Where a slice of token files falls, so that `concatenate=True` does not change its documents.

A run often trains on "[:99%]" concatenated and is evaluated on "[99%:]" by documents, and the two
must not overlap. So stores and Megatron files are always sliced by their documents. Flat files have
no index, so their percentages are always of tokens, and move on to the next separator.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from agnoload.core.fields import separator_in
from agnoload.core.ragged import Ints, offsets_of
from agnoload.core.source import Source, Span, sequences
from agnoload.files.locations import Location
from agnoload.files.open_files import DataFile
from agnoload.files.remote.url import Url
from agnoload.formats import flat, megatron
from agnoload.formats.format import Files, Options, Reader
from agnoload.formats.store.manifest import Shard
from agnoload.formats.store.reader import StoreFiles, open_stores
from agnoload.sources.slices import Bounds, Slice
from agnoload.sources.workers import map_files

_BLOCK_TOKENS, _SEARCHED_TOKENS = 2**15, 2**24


def bounds_for(reader: Reader, files: Files, options: Options, concatenate: bool) -> Bounds | None:
    """How the source that `reader` makes of these files is sliced, unless just by its examples."""
    if reader is flat.open_flat and concatenate:
        return _in_flat_tokens
    if reader is flat.open_flat and options.split_at is not None:
        return partial(_in_flat_documents, options.split_side == "before")
    if concatenate:
        return partial(_in_stores if reader is open_stores else _in_indexed, list(files))
    return None


def _in_flat_documents(begins: bool, source: Source, part: Slice) -> range:
    starts = offsets_of(next(iter(source.lengths.values())))
    total = int(starts[-1])

    def document(token: int) -> int:
        return int(starts.searchsorted(token - (begins and token < total)))

    return part.within(len(source), at_share=lambda share: document(round(share * total)))


def _in_flat_tokens(source: Source, part: Slice) -> range:
    if any(edge and not edge.endswith("%") for edge in (part.start, part.stop)):
        raise ValueError(
            f"split='{part}' counts documents, but concatenate=True does not look for those of "
            "flat files. Write percentages, as in '[:99.9%]'."
        )
    ((name, sizes),), separator = source.lengths.items(), separator_in(source.fields)
    edges = offsets_of(sizes)
    total = int(edges[-1])

    def document_edge(token: int) -> int:
        if not (separator and separator.id is not None and 0 < token < total):
            return token
        file = int(edges.searchsorted(token)) - 1
        first, begins = int(edges[file]), separator.begins
        if begins and token - 1 == first:
            return first
        for at in range(token - 1 - first, int(sizes[file]), _BLOCK_TOKENS):
            if first + at > token + _SEARCHED_TOKENS:
                raise ValueError(
                    f"split='{part}' falls in {source.locate(file)}, which has no separator among "
                    f"the {_SEARCHED_TOKENS:,} ids after that. Check split_at=."
                )
            span = Span(np.array([at]), np.array([min(_BLOCK_TOKENS, int(sizes[file]) - at)]))
            ids = sequences(source.read(np.array([file]), {name: span})[name]).flatten()
            if len(found := np.flatnonzero(ids == separator.id)):
                return first + at + int(found[0]) + (not begins)
        return int(edges[file + 1])

    return part.within(total, "tokens", lambda share: document_edge(round(share * total)))


def _in_stores(paths: Sequence[Location], source: Source, part: Slice) -> range:
    stores = map_files(StoreFiles, paths, remote=isinstance(paths[0], Url))
    shards: list[tuple[StoreFiles, Shard]] = [(s, k) for s in stores for k in s.manifest.shards]

    def start(number: int, document: int) -> int:
        (store, shard), path = shards[number], source.locate(number)
        name = next(name for name, array in shard.values.items() if path.endswith(array.file))
        offsets = store.open(shard.offsets[name])
        return int.from_bytes(offsets.file.read(offsets.offset + 8 * document, 8), "little")

    return _in_tokens(source, part, [shard.num_examples for _, shard in shards], start)


def _in_indexed(paths: Sequence[Location], source: Source, part: Slice) -> range:
    indexes = [DataFile(path, is_index=True) for path in paths]
    counts = map_files(megatron.count_sequences, indexes, remote=indexes[0].is_remote)
    return _in_tokens(
        source, part, counts, lambda file, n: megatron.IndexedTokens(indexes[file]).start_of(n)
    )


def _in_tokens(
    source: Source, part: Slice, counts: Sequence[int], start: Callable[[int, int], int]
) -> range:
    """The tokens of a slice of documents. `start(file, n)` is where a file's n-th one begins."""
    documents: Ints = offsets_of(np.array(counts))
    tokens = offsets_of(next(iter(source.lengths.values())))

    def token(document: int) -> int:
        file = int(documents.searchsorted(document, "right")) - 1
        inside = document - int(documents[file])
        return int(tokens[file]) + (inside and start(file, inside))

    chosen = part.within(int(documents[-1]))
    return range(token(chosen.start), token(chosen.stop))
