"""`agnoload plan` on data in a bucket. Its estimate is held against what a server really serves."""

import json

import numpy as np
import pytest

import agnoload as ag
from tests.buckets.conftest import bucket, server  # noqa: F401
from tests.commands import main

random = np.random.default_rng(0)
SIZES = random.integers(5, 60, 400)
EXAMPLES = [
    {"tokens": random.integers(1, 50_000, n).astype(np.uint16), "loss_mask": np.arange(n) > 2}
    for n in SIZES
]
URL = "s3://corpus/web"


@pytest.fixture(autouse=True)
def data(bucket, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    ag.write_store(bucket / "web", EXAMPLES)
    np.save(bucket / "lengths.npy", SIZES)
    lines = [json.dumps({"tokens": each["tokens"].tolist()}) + "\n" for each in EXAMPLES]
    (bucket / "web.jsonl").write_text("".join(lines))


def facts(capsys, line):
    assert main(["plan", *line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("url", "flags", "planner", "options"),
    [
        (URL, "", ag.bucket, {}),
        (URL, "--row-length 128", ag.pack, {"row_length": 128}),
        (URL, "--row-length 128 --chunk", ag.chunk, {"row_length": 128}),
        (f"{URL}.jsonl", "", ag.bucket, {}),
        (f"{URL}.jsonl", "--features tokens --eos 0", ag.bucket, {}),
    ],
)
def test_the_estimate_is_what_two_hosts_fetch(capsys, server, url, flags, planner, options):  # noqa: F811
    line = f"{url} --max-tokens 512 --row-multiple 2 --hosts 2 --cache-limit 0 {flags}"
    cost = facts(capsys, line)["cost"]
    opening = {"cache_limit": 0} | ({"features": ["tokens"], "eos": 0} if "eos" in flags else {})
    source = ag.open_source(url, **opening)
    plan = planner(source.lengths, max_tokens=512, row_multiple=2, **options)
    hosts = [ag.Batches(ag.open_source(url, **opening), plan, shard=(k, 2)) for k in (0, 1)]
    server.served.clear()
    assert all(len(list(batches)) == len(plan) for batches in hosts)
    word = "jsonl" if url.endswith("jsonl") else "values"
    assert cost["run"]["bytes"] == pytest.approx(server.bytes_of(word), rel=0.05)
    assert cost["run"]["requests"] == pytest.approx(len(server.gets(word)), rel=0.1)
    assert cost["step"]["requests"] == 2 * cost["host_step"]["requests"]
    assert cost["dollars"] == pytest.approx(cost["run"]["requests"] * 0.4e-6)


def test_data_that_fit_are_fetched_once_by_each_host(capsys):
    line = f"{URL} --max-tokens 512 --num-epochs 9 --hosts 4 --request-price 5"
    cost = facts(capsys, line)["cost"]
    assert cost["step"] == {"requests": 0, "bytes": 0} and not cost["notes"]
    assert cost["run"]["bytes"] == 4 * 3 * SIZES.sum()
    assert cost["dollars"] == pytest.approx(cost["run"]["requests"] * 5e-6)


def test_it_warns_when_short_examples_meet_the_limit_on_requests(capsys):
    line = f"{URL} --max-tokens 4096 --cache-limit 1KB"
    least = facts(capsys, line)["cost"]["least_step_time"]
    for flags, warns in [("", 1), (f"--step-time {least / 2}", 1), (f"--step-time {least * 2}", 0)]:
        assert main(["plan", *line.split(), *flags.split()]) == 0
        text = capsys.readouterr().out
        assert "at $0.40 a million" in text
        assert text.count("are so short") == text.count("Raise cache_limit") == warns


def test_local_data_get_a_cost_only_on_request_and_then_the_same(capsys, bucket):  # noqa: F811
    assert "cost" not in facts(capsys, f"{bucket}/web --max-tokens 512")
    flags = "--max-tokens 512 --cache-limit 0"
    assert facts(capsys, f"{bucket}/web {flags}") == facts(capsys, f"{URL} {flags}")
    assert main(["plan", f"{bucket}/lengths.npy", *flags.split()]) == 1
    assert "only a file of lengths" in capsys.readouterr().err


def test_lengths_plans_states_and_plots_can_be_in_a_bucket(capsys, bucket):  # noqa: F811
    plan = ag.bucket(SIZES, max_tokens=512)
    plan.save(bucket / "run.plan")
    changed = plan.skip(at_step=2, steps=1)
    (bucket / "state.json").write_text(json.dumps(changed.state(5)))
    found = facts(capsys, "s3://corpus/lengths.npy --max-tokens 512")
    assert found["fingerprint"] == plan.fingerprint and "cost" not in found
    line = "--load s3://corpus/run.plan --state s3://corpus/state.json --plot s3://corpus/run.svg"
    assert facts(capsys, line)["fingerprint"] == changed.fingerprint
    assert "<svg" in (bucket / "run.svg").read_text()


def test_no_password_or_signature_is_printed(capsys, server):  # noqa: F811
    url = f"http://me:hidden@127.0.0.1:{server.port}/corpus/lengths.npy?signature=hidden"
    assert main(["plan", url, f"other={url}", "--max-tokens=512", "--step=0"]) == 0
    assert main(["plan", url, "--max-tokens=512", "--split=train"]) == 1
    assert "hidden" not in "".join(capsys.readouterr())
