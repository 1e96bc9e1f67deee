"""The whole way: text in S3, `agnoload prepare` into S3, and two JAX processes that train on it."""

import re

import numpy as np

from agnoload import views
from agnoload.cli.main import main
from agnoload.files.locations import locate
from tests.buckets.test_writing import moto_port, s3  # noqa: F401
from tests.examples.scripts import import_example, run
from tests.preparing.conftest import tokenizer_json  # noqa: F401


def test_two_processes_pretrain_from_a_store_that_prepare_wrote(s3, tokenizer_json, tmp_path):  # noqa: F811
    words = np.random.default_rng(0).choice(["the", "cat", "sat", "on", "a", "mat"], (80, 9))
    text = "".join(" ".join(line[: 2 + n % 8]) + "\n" for n, line in enumerate(words))
    locate(f"{s3}/text/web.txt").upload(text.encode())
    for store in (f"{s3}/web", tmp_path / "web"):
        options = [f"--tokenizer={tokenizer_json}", f"--output={store}"]
        assert main(["prepare", f"{s3}/text/*.txt", *options]) == 0
    small = ["--steps=6", "--tokens=128", "--length=8", "--long-length=8", "--width=16"]
    small += ["--vocab-size=64", "--log-every=1", "--cache-limit=0"]
    output = run("pretrain_flax.py", f"web={s3}/web", *small, "--processes=2")
    assert "2 processes" in output
    example = import_example("pretrain_flax")
    local = example.make_batches(example.parse([f"web={tmp_path / 'web'}", *small])[1])
    expected = [f"{example.checksum(views.shift_rows(batch).inputs):08x}" for batch in local]
    assert re.findall(r"step \d+: loss .* (\w+)", output) == expected
    assert len(expected) == 6
