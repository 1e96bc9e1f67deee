import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from agnoload.sources.cache import cached_arrays
from tests.sources import writers
from tests.sources.fuzz import PLAN

PAIRS = writers.pairs(6)
TOKENS = writers.sequences(6, dtype=np.uint16)
ARRAYS = {"a": np.arange(5, dtype=np.int32), "b": np.arange(3)}
CASES = {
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
def test_a_damaged_file_gives_a_result_or_an_error_that_names_it(tmp_path, case):
    kind, write = CASES[case]
    write(path := tmp_path / "data.idx")
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), kind, path, str(ROUNDS)]
    assert int(subprocess.check_output(command, timeout=600)) > ROUNDS / 4
