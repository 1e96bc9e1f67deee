"""The whole way: text in S3, `agnoload prepare` into S3, and two JAX processes that train on it."""

import re

import boto3
import numpy as np

from agnoload import views
from tests.commands import main
from tests.examples.scripts import import_example, run
from tests.preparing.conftest import tokenizer_json  # noqa: F401


def test_two_processes_pretrain_from_a_store_that_prepare_wrote(
    s3,
    moto_port,
    tokenizer_json,  # noqa: F811
    tmp_path,
):
    words = np.random.default_rng(0).choice(["the", "cat", "sat", "on", "a", "mat"], (80, 9))
    text = "".join(" ".join(line[: 2 + n % 8]) + "\n" for n, line in enumerate(words))
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{moto_port}")
    client.put_object(Bucket=s3.removeprefix("s3://"), Key="text/web.txt", Body=text.encode())
    for store in (f"{s3}/web", tmp_path / "web"):
        options = [f"--tokenizer={tokenizer_json}", f"--output={store}", "--no-bos", "--no-eos"]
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
