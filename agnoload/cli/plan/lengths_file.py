"""A .npy file that holds the lengths of examples, and not the examples."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from agnoload.core.checks import per_feature
from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.formats.splits import refuse_split

_COLUMN_NAMES = {1: ["tokens"], 2: ["inputs", "targets"]}


def is_npy(path: str) -> bool:
    return path.lower().endswith(".npy")


def read_lengths(path: str | dict[str, str], options: Mapping[str, Any]) -> dict[str, Any]:
    """The columns of one file, or of one file for each side. `options` are the given flags."""
    names = options.get("features", {})
    access = Access(storage_options=options.get("storage_options"))
    if "length_field" in options or list(names) != list(names.values()):
        raise ValueError(
            "A .npy file of lengths has no fields. Name its columns, as --features A,B."
        )
    if isinstance(path, str):
        refuse_split(options.get("split"), str(locate(path)))
        columns = _columns(path, list(names), access)
    elif names or "split" in options or not all(is_npy(str(locate(p))) for p in path.values()):
        raise ValueError(
            "Sides that are .npy files of lengths pair only with each other, and take neither "
            "--features nor --split. If they hold token ids, pass --tokens."
        )
    else:
        columns = {name: _columns(side, [name], access)[name] for name, side in path.items()}
    for separator in ("bos", "eos"):
        if (ids := options.get(separator)) is not None:
            added = dict.fromkeys(ids, 1) if isinstance(ids, dict) else 1
            more = per_feature(separator, added, list(columns), default=[0] * len(columns))
            pairs = zip(columns.items(), more, strict=True)
            columns = {name: column + np.int64(n) for (name, column), n in pairs}
    return columns


def _columns(text: str, features: list[str], access: Access) -> dict[str, Any]:
    path = locate(text, access)
    array: Any
    if glob.has_magic(str(path)) and not path.exists():
        raise ValueError(
            f"{path} is a glob of .npy files. If they hold token ids, pass --tokens. If they hold "
            "lengths, join them into one file, or name each as a source of its own."
        )
    try:
        if isinstance(path, Path):
            array = np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call, unused-ignore]
        else:
            with path.open("rb") as file:
                array = np.lib.format.read_array(file)  # type: ignore[no-untyped-call, unused-ignore]
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers ({error}). Write lengths with numpy.save. "
            "If it holds token ids and has no header, pass --dtype, such as --dtype uint16."
        ) from None
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{path} has shape {array.shape}, but lengths are [examples] or [examples, features]."
        )
    count = 1 if array.ndim == 1 else array.shape[1]
    names = features or _COLUMN_NAMES.get(count, [])
    if len(names) != count:
        raise ValueError(
            f"{path} has shape {array.shape}, so it is taken for the lengths of {count} "
            f"feature{'s' * (count != 1)}. Give each a name of its own with --features. If it "
            "holds token ids, pass --tokens."
        )
    return dict(zip(names, [array] if array.ndim == 1 else array.T, strict=True))
