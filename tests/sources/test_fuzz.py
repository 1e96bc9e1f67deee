import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from agnoload.sources.cache import cached_arrays
from tests.sources import writers
from tests.sources.fuzz import END, PLAN

PAIRS = writers.pairs(6)
TOKENS = writers.sequences(6, dtype=np.uint16)
ARRAYS = {"a": np.arange(5, dtype=np.int32), "b": np.arange(3)}
IDS = np.concatenate([np.append(tokens, END) for tokens in TOKENS]).astype(np.uint16)
RECORDS = writers.plain(PAIRS)
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
CASES = {
    "legacy": ("legacy", lambda path: writers.write_legacy_indexed(path.with_suffix(""), TOKENS)),
    "flat": ("flat", lambda path: writers.write_flat(path, IDS)),
    "npy": ("headed", lambda path: writers.write_flat(path, IDS, "npy")),
    "llm.c": ("headed", lambda path: writers.write_flat(path, IDS, "llm.c")),
    "json lines": ("json", lambda path: path.write_bytes(LINES)),
    "json array": ("json", lambda path: path.write_text(json.dumps(RECORDS))),
    "json gzip": ("compressed", lambda path: path.write_bytes(gzip.compress(LINES))),
    "arrow ranges": ("arrow ranges", lambda path: writers.write_arrow(path, PAIRS, stream=True)),
    "parquet": ("parquet", lambda path: writers.write_parquet(path, PAIRS, compression=None)),
    "megatron": ("indexed", lambda path: writers.write_indexed(path.with_suffix(""), TOKENS)),
    "fairseq": ("indexed", lambda p: writers.write_indexed(p.with_suffix(""), TOKENS, "fairseq")),
    "tfrecord": ("tfrecord", lambda path: writers.write_tfrecord(path, PAIRS)),
    "gzip": ("stream", lambda path: writers.write_tfrecord(path, PAIRS, "GZIP")),
    "zlib": ("stream", lambda path: writers.write_tfrecord(path, PAIRS, "ZLIB")),
    "array_record": ("array_record", lambda path: writers.write_array_record(path, PAIRS)),
    "cache": ("cache", lambda path: cached_arrays(path, lambda: ARRAYS)),
    "plan": ("plan", PLAN.save),
    "state": ("state", lambda path: path.write_text(json.dumps(PLAN.state(3)))),
}
ROUNDS = 600


@pytest.mark.parametrize("case", CASES)
def test_a_damaged_file_gives_what_its_bytes_say_or_an_error_that_names_it(tmp_path, case):
    kind, write = CASES[case]
    write(path := tmp_path / "data.idx")
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), kind, path, str(ROUNDS)]
    # Damage within a flat file only changes its ids, so few of those can be refused.
    assert int(subprocess.check_output(command, timeout=600)) > ROUNDS / (
        10 if case == "flat" else 4
    )
