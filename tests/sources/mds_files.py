"""The examples in tests/sources/mds, and the script that had Mosaic's own writer save them.

The files are committed, since mosaicml-streaming pins old releases of NumPy and transformers.
Version 0.13.0 wrote them. To write them again, delete that folder and run:

    pip install --no-deps --target /tmp/mds mosaicml-streaming==0.13.0
    pip install --target /tmp/mds brotli python-snappy zstd
    PYTHONPATH=/tmp/mds python -m tests.sources.mds_files
"""

import importlib.util
import sys
import types
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("mds")
CODECS = ["zstd:7", "gz", "bz2", "br", "snappy"]
NUMBERS = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]
NUMBERS.remove("float8")

# The longest needs two bytes for its length, and the others one.
CHATS = [
    {
        "input_ids": ((np.arange(n) * 37 + k) % 1000 + 1).astype(np.uint16),
        "loss_mask": (np.arange(n) >= n // 2).astype(np.uint8),
        "text": "Grüß Gott" + "!" * k,
    }
    for k, n in enumerate([3, 1, 300, 7, 12, 5, 40, 2, 9, 21])
]
CHAT_COLUMNS = {"input_ids": "ndarray:uint16", "loss_mask": "ndarray", "text": "str"}

ARRAYS = [
    {
        "any_dtype": np.arange(k + 1).astype(["uint8", "int16", "int32"][k % 3]) + 100 * (k % 2),
        "fixed": np.full((2, 3), k, np.float16),
        "frames": np.arange(3.0 * (k + 2), dtype=np.float32).reshape(-1, 3),
        **{f"of_{name}": np.arange(k, 2 * k + 1).astype(name) for name in NUMBERS},
    }
    for k in range(4)
]
ARRAY_COLUMNS = {
    **dict.fromkeys(ARRAYS[0], "ndarray"),
    "fixed": "ndarray:float16:2,3",
    "frames": "ndarray:float32",
}

OTHERS = [
    {
        "raw": np.arange(k + 1, dtype="<i8").tobytes(),
        "count": -k,
        "image": np.full([(2, 3), (2, 4, 1), (5,)][k], k, np.uint8),
        "meta": {"ids": list(range(k + 2)), "url": f"{k}.org"},
        "big": 7 + k,
        "ratio": k / 4,
        **{name: np.dtype(name).type(k + 1) for name in NUMBERS},
    }
    for k in range(3)
]
OTHER_COLUMNS = {
    "raw": "bytes",
    "count": "int",
    "image": "ndarray:uint8",
    "meta": "json",
    "big": "str_int",
    "ratio": "str_float",
    **{name: name for name in NUMBERS},
}


def main():
    # These packages import torchvision, so only their modules are loaded.
    root = Path(importlib.util.find_spec("streaming").origin).parent
    for name, path in {"streaming": root, "streaming.base": root / "base"}.items():
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    from streaming.base.format.mds.writer import MDSWriter
    from streaming.base.util import merge_index

    def write(name, columns, examples, **options):
        with MDSWriter(out=str(FOLDER / name), columns=columns, **options) as writer:
            for example in examples:
                writer.write(example)

    write("chats", CHAT_COLUMNS, CHATS, size_limit=1300, hashes=["sha1"])
    write("arrays", ARRAY_COLUMNS, ARRAYS)
    write("others", OTHER_COLUMNS, OTHERS)
    write("pickled", {"input_ids": "ndarray:uint16", "text": "pkl"}, CHATS[:2])
    write("pickled_mask", {"input_ids": "ndarray:uint16", "loss_mask": "pkl"}, CHATS[:2])
    for k, codec in enumerate(CODECS):
        write(f"merged/{k}", CHAT_COLUMNS, CHATS[2 * k : 2 * k + 2], compression=codec)
    indexes = [str(FOLDER / f"merged/{k}/index.json") for k in range(len(CODECS))]
    merge_index(indexes, str(FOLDER / "merged"), keep_local=True)


if __name__ == "__main__":
    main()
