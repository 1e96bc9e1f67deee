"""Hugging Face `datasets`: a `Dataset` in hand, or a folder from `save_to_disk`."""

from typing import Any

import numpy as np

from agnoload.core.ragged import Ints
from agnoload.formats.arrow.table import ArrowSource
from agnoload.sources.selection import Names, is_wanted


def holds_what_it_shows(dataset: Any, names: Names | None) -> bool:
    """Whether the table is the data, and not the input of `with_transform` or of a decoder."""
    shown = dataset.format["columns"]
    if names:
        shown = [column for column in shown if is_wanted(column, names)]
    decoded = dataset.features._column_requires_decoding
    return dataset.format["type"] != "custom" and not any(decoded[column] for column in shown)


class DatasetSource(ArrowSource):
    """Pickles as its `Dataset` does: by path, if that is memory-mapped."""

    def __init__(self, dataset: Any, names: Names | None) -> None:
        schema, shown = dataset.data.schema, dataset.format
        fields = [f for f in schema if shown["output_all_columns"] or f.name in shown["columns"]]
        super().__init__("the Hugging Face data set", fields, len(dataset), names)
        self._dataset = dataset
        self._order: Ints | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_order": None}

    def load(self) -> Any:
        return self._dataset.data.table

    def rows(self, indices: Ints) -> Ints:
        # `select`, `shuffle` and `filter` leave the table alone, and keep a list of its rows.
        if self._dataset._indices is None:
            return indices
        if self._order is None:
            self._order = self._dataset._indices.column(0).to_numpy().astype(np.int64)
        return self._order[indices]

    def reordered(self, by_row: Any) -> Any:
        return by_row if self._dataset._indices is None else by_row[self.rows(np.arange(len(self)))]
