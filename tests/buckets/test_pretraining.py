"""The whole way in one command: from gzip shards in S3 to two JAX processes that train on them."""

import gzip
import json
import time

import numpy as np

from agnoload import views
from tests.examples.scripts import import_example, run, started
from tests.examples.test_pretrain_flax import KILLED_AFTER, SAVED_AT, killed_in_training, printed

STEPS = KILLED_AFTER + 3
SMALL = [
    *(f"--steps={STEPS}", "--tokens=128", "--length=8", "--long-length=8", "--width=16"),
    *("--tokenizer=bytes", "--vocab-size=258", "--log-every=1", f"--save-every={SAVED_AT}"),
]


def test_a_run_that_is_killed_twice_has_the_batches_of_an_unbroken_one(server, bucket, tmp_path):
    random, words = np.random.default_rng(0), ["the", "cat", "sat", "on", "a", "mat"]
    (bucket / "text").mkdir()
    for number in range(6):
        texts = [" ".join(random.choice(words, size)) for size in random.integers(1, 9, 20)]
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        (bucket / f"text/{number}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    command = ["web=s3://corpus/text/*.jsonl.gz", "--prepared=s3://corpus/stores", *SMALL]
    command += ["--processes=2", "--cache-limit=0", f"--checkpoints={tmp_path / 'saved'}"]

    # Two files never arrive, so the first run is killed with the other four finished.
    held = {"corpus/text/4.jsonl.gz", "corpus/text/5.jsonl.gz"}
    server.fault = lambda method, key: "stall" if method == "GET" and key in held else None
    with started("pretrain_flax.py", *command) as process:
        deadline = time.monotonic() + 600
        while len(list(bucket.glob("stores/web/.*/*.done"))) < 4:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
    assert not (bucket / "stores/web/manifest.json").exists()

    server.fault, server.served = lambda method, key: None, []
    killed = killed_in_training(command, tmp_path)
    # The start of the first file tells every process what the fields are.
    assert {got.key for got in server.gets("text/")} == {"corpus/text/0.jsonl.gz", *held}

    server.served = []
    resumed = run("pretrain_flax.py", *command)
    assert {got.method for got in server.served} <= {"GET", "HEAD", "LIST"}
    assert "2 processes" in resumed and f"resuming at step {SAVED_AT}" in resumed

    example = import_example("pretrain_flax")
    unbroken = [f"web={bucket}/text", f"--prepared={tmp_path / 'stores'}", *SMALL]
    batches = example.make_batches(example.parse(unbroken)[1])
    expected = [f"{example.checksum(views.shift_rows(batch).inputs):08x}" for batch in batches]
    assert len(set(expected)) == STEPS
    assert [mark for *_, mark in printed(killed).values()] == expected[: KILLED_AFTER + 1]
    assert [mark for *_, mark in printed(resumed).values()] == expected[SAVED_AT:]
