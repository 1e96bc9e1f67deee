"""`open_source`: from whatever the user has to a source."""

import os
from collections.abc import Callable
from typing import Any

from agnoload.sources.features import Features, checked_names, resolve
from agnoload.sources.open_files import PathLike
from agnoload.sources.scanned import ScannedSource
from agnoload.sources.selection import select
from agnoload.sources.source import Source


def open_source(
    data: Any,
    *,
    features: Features | None = None,
    transform: Callable[[Any], Any] | None = None,
    split: str | None = None,
    cache_dir: PathLike | None = None,
    cache_key: str | None = None,
) -> Source:
    """Open a store or a sequence of examples."""
    names = checked_names(features)
    if isinstance(data, str | os.PathLike):
        from agnoload.sources.store import Store

        data = Store(data)
    if isinstance(data, Source) and transform is None:
        return select([(data, resolve(names, data[0], "The source"))]) if names else data
    return ScannedSource(data, names=names, transform=transform)
