"""Other loaders on local files, each set up for speed, in one process and with shuffling on.

Each function writes the tokens in the peer's own format. It returns, by label, functions that start
a pass of batches. Rows are stacked directly, since a `DataLoader` would add to the peer's time.
"""

import itertools
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np

ROWS, ROW = 32, 2048
VOCABULARY, END = 32_000, 0  # Every example ends with `END`, by which some peers find boundaries.


def stacked(rows, stack):
    rows = itertools.chain(rows)  # LitData would start again whenever `iter` is called on it.
    while len(batch := list(itertools.islice(rows, ROWS))) == ROWS:
        yield stack(batch)


def shuffled(data, stack):
    """A pass of batches from a data set of rows that has random access."""
    order = np.random.default_rng(0).permutation(len(data)).tolist()
    return stacked(map(data.__getitem__, order), stack)


def litdata(folder, tokens, lengths):
    from litdata.streaming import Cache, StreamingDataLoader, StreamingDataset, TokensLoader

    # It joins its items and keeps no boundaries, so large items give the same rows.
    writer = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
    for number, start in enumerate(range(0, len(tokens), 2**20)):
        writer[number] = tokens[start : start + 2**20]
    writer.done()
    writer.merge()

    def rows():
        return StreamingDataset(str(folder), item_loader=TokensLoader(ROW), shuffle=True)

    return {
        "LitData, tokens only": lambda: stacked(rows(), np.array),
        "LitData's own loader, tokens only": lambda: StreamingDataLoader(rows(), batch_size=ROWS),
    }


def megatron(folder, tokens, lengths):
    import torch

    with warnings.catch_warnings(action="ignore"):  # It misses its GPU libraries.
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
        from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
        from megatron.core.datasets.utils import Split

    prefix = str(folder / "tokens")
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    builder.add_document(tokens, lengths.tolist())
    builder.finalize(f"{prefix}.idx")

    def rows(positions):
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=ROW,
            blend=([prefix], None),
            split="1,0,0",
            path_to_cache=str(folder),
            tokenizer=SimpleNamespace(vocab_size=VOCABULARY, eod=END, unique_identifiers="none"),
            reset_position_ids=positions,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        every = np.arange(len(lengths), dtype=np.int32)
        return GPTDataset(IndexedDataset(prefix), prefix, every, None, Split.train, config)

    def stack(keys, batch):
        return {key: torch.stack([row[key] for row in batch]) for key in keys}

    return {
        "Megatron, tokens only": partial(shuffled, rows(False), partial(stack, ["tokens"])),
        "Megatron, with positions": partial(
            shuffled, rows(True), partial(stack, ["tokens", "position_ids"])
        ),
    }


def olmo_core(folder, tokens, lengths):
    from olmo_core.data import DataCollator, NumpyFSLDataset

    tokens.tofile(folder / "tokens.npy")
    rows = partial(
        NumpyFSLDataset,
        folder / "tokens.npy",
        sequence_length=ROW,
        pad_token_id=VOCABULARY,
        eos_token_id=END,
        vocab_size=VOCABULARY + 1,
        include_instance_metadata=False,
    )

    def stack(batch):
        return np.array([row["input_ids"].numpy() for row in batch])

    collate = DataCollator(pad_token_id=VOCABULARY)
    return {
        "OLMo-core, tokens only": partial(shuffled, rows(), stack),
        "OLMo-core, with document lengths": partial(
            shuffled, rows(generate_doc_lengths=True), collate
        ),
    }


def grain(folder, tokens, lengths):
    """Grain gets its examples in memory, so it pays nothing for reading."""
    import grain

    examples = [{"tokens": part} for part in np.split(tokens, np.cumsum(lengths)[:-1])]
    source = grain.MapDataset.source(examples).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
    rows = grain.experimental.ConcatThenSplitIterDataset(source, length_struct={"tokens": ROW})
    return {"Grain, with segment ids and positions": partial(rows.batch, ROWS)}


PEERS = [litdata, megatron, olmo_core, grain]
