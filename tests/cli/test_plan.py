import json
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.image import imread

import agnoload as ag
from agnoload.ports import tensor2tensor
from tests.commands import main

PAIRS = np.random.default_rng(0).lognormal(3, 0.5, (600, 2)).astype(np.int32) + 1
LENGTHS = PAIRS[:, 0]
BY_FEATURE = {"inputs": PAIRS[:, 0], "targets": PAIRS[:, 1]}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("one.npy", LENGTHS)
    np.save("other.npy", PAIRS[:200, 1])
    np.save("pairs.npy", PAIRS)


@pytest.fixture
def facts(capsys):
    def run(line):
        assert main(["plan", *line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("line", "make"),
    [
        ("one.npy --max-tokens 512", lambda: ag.bucket(LENGTHS, max_tokens=512)),
        (
            "pairs.npy --max-tokens inputs=512 --max-tokens targets=900 --max-shapes none "
            "--row-multiple 2 "
            "--length-multiple 8 --max-length targets=40 --too-long truncate --keep-last --seed 3 "
            "--min-length 8 --quadratic-length 200 --max-rows 20 --remainder drop --num-epochs 2",
            lambda: ag.bucket(
                BY_FEATURE,
                max_tokens={"inputs": 512, "targets": 900},
                max_shapes=None,
                row_multiple=2,
                length_multiple=8,
                seed=3,
                max_length={"targets": 40},
                too_long="truncate",
                keep_last=True,
                min_length=8,
                quadratic_length=200,
                max_rows=20,
                remainder="drop",
                num_epochs=2,
            ),
        ),
        (
            "one.npy --max-tokens 0:128,1K:512 --schedule-unit tokens --row-length 64 "
            "--too-long split --max-segments 3 --no-shuffle --num-steps 70",
            lambda: ag.pack(
                LENGTHS,
                max_tokens=ag.Schedule({0: 128, 1000: 512}, unit="tokens"),
                row_length=64,
                too_long="split",
                max_segments=3,
                shuffle=False,
                num_steps=70,
            ),
        ),
        (
            "web=one.npy other.npy --weights other=1,web=3 --by examples --max-tokens 512",
            lambda: ag.bucket(
                ag.mix({"web": LENGTHS, "other": PAIRS[:200, 1]}, weights=[3, 1], by="examples"),
                max_tokens=512,
            ),
        ),
    ],
)
def test_the_command_makes_the_plan_that_python_makes(facts, line, make):
    found, plan = facts(f"{line} --compare"), make()
    assert (found["fingerprint"], found["steps"]) == (plan.fingerprint, len(plan))
    assert found["density"] == plan.report().density
    shapes = [{k: tuple(v) for k, v in entry["shape"].items()} for entry in found["shapes"]]
    assert sorted(map(str, shapes)) == sorted(map(str, plan.shapes))
    assert [scheme["error"] for scheme in found["compare"]] == [None] * 9


def test_a_source_gives_the_plan_of_its_lengths(facts):
    ag.write_store("store", ({"inputs": [1] * a, "targets": [2] * b} for a, b in PAIRS.tolist()))
    assert facts("store --max-tokens 512") == facts("pairs.npy --max-tokens 512")
    chosen = facts("store --features inputs --max-tokens 512")
    assert chosen == facts("one.npy --features inputs --max-tokens 512")


def test_percentiles_and_cuts_agree_with_the_lengths_and_the_planner(facts):
    found = facts("pairs.npy --max-tokens 512 --max-length 30 --too-long drop")
    for share in (50, 90, 99, 99.9):
        expected = np.percentile(LENGTHS, share, method="inverted_cdf")
        assert found["lengths"]["inputs"][f"p{share}"] == expected
    assert [cut["max_length"]["inputs"] for cut in found["cuts"] if cut["given"]] == [30]
    for cut in found["cuts"][1:]:  # the first leaves nothing to plan
        for rule in ("drop", "truncate"):
            plan = ag.bucket(
                BY_FEATURE, max_tokens=512, max_length=cut["max_length"], too_long=rule
            )
            report = plan.report()
            assert cut["examples"] == report.dropped + report.truncated
            lost = sum(report.tokens_lost.values()) / PAIRS.sum()
            assert cut[f"tokens_lost_by_{rule}"] == pytest.approx(lost)


def test_balance_is_that_of_the_real_shards(facts):
    line = "one.npy --max-tokens 1024 --row-multiple 4"
    assert [entry["shards"] for entry in facts(line)["balance"]] == [2, 4]
    (found,) = facts(f"{line} --shards 2")["balance"]
    plan = ag.bucket(LENGTHS, max_tokens=1024, row_multiple=4)
    tokens = np.array([[s.shard(k, 2).lengths["tokens"].sum() for k in (0, 1)] for s in plan])
    assert found["tokens_per_step"] == pytest.approx(tokens.mean(axis=0))
    assert found["tokens_excess_worst"] == pytest.approx(max(tokens.max(1) / tokens.mean(1)) - 1)


def test_each_compared_scheme_is_a_real_plan_under_the_same_budget(facts):
    found = facts("one.npy --max-tokens 1024 --row-multiple 2 --compare")["compare"]
    found = {scheme["name"]: scheme["density"] for scheme in found}
    longest, budget = int(LENGTHS.max()), {"max_tokens": 1024, "row_multiple": 2}
    plans = {
        "pad to longest in data": ag.bucket(LENGTHS, max_shapes=1, **budget),
        "8 fitted shapes": ag.bucket(LENGTHS, max_shapes=8, **budget),
        "packed": ag.pack(LENGTHS, row_length=longest, **budget),
        "Tensor2Tensor": tensor2tensor(
            LENGTHS, batch_size=512, shard_multiplier=2, max_length=longest
        ),
    }
    for name, plan in plans.items():
        assert found[name] == plan.report().density
    assert found["pad to longest in data"] < found["pad to longest in batch"]


def test_a_long_run_is_sampled_and_says_so(facts):
    found = facts("one.npy --max-tokens 512 --row-multiple 2 --num-steps 1000000000")
    assert found["steps"] == 10**9
    assert found["balance"][0]["sampled"]


def test_the_text_has_every_section(capsys):
    assert main(["plan", "one.npy", "--max-tokens=512", "--row-multiple=2", "--compare"]) == 0
    text = capsys.readouterr().out
    assert repr(ag.bucket(LENGTHS, max_tokens=512, row_multiple=2).report()) in text
    assert all(word in text for word in ("p99", "would cut", "shard balance", "Tensor2Tensor"))


def test_long_examples_are_refused_after_the_tables_that_help_to_choose(capsys):
    assert main(["plan", "one.npy", "--max-tokens", "32"]) == 1
    printed = capsys.readouterr()
    assert "would cut" in printed.out
    assert "longer than" in printed.err


@pytest.mark.parametrize("paths", ["pairs.npy", "one.npy other.npy", "tiny.npy"])
def test_a_plot_is_written_beside_clean_json(facts, paths):
    np.save("tiny.npy", [0])
    assert facts(f"{paths} --max-tokens 512 --plot plan.png")["steps"]
    assert imread("plan.png").std() > 0.05


def test_the_plot_shows_the_first_epoch_in_order_and_the_sources(panels):
    plan = ag.bucket(ag.mix({"a": LENGTHS, "b": PAIRS[:200, 1]}), max_tokens=512, num_epochs=2)
    panels = panels("a=one.npy b=other.npy --max-tokens 512 --num-epochs 2")
    expected = [[step.number, step.shape["tokens"][1]] for step in plan if step.epoch == 0]
    assert panels["shapes"].collections[0].get_offsets().tolist() == expected
    assert [text.get_text() for text in panels["sources"].get_legend().get_texts()] == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.npy", "missing.npy"),
        ("text.npy", "numpy.save"),
        ("empty.npy", "numpy.save"),
        ("floats.npy", "not integers"),
        ("wide.npy", "--features"),
        ("one.npy one.npy", "NAME=PATH"),
        ("one.npy pairs.npy", "different features"),
        ("one.npy --weights 1", "mixture"),
        ("one.npy --split train", "split"),
        ("one.npy --max-segments 2", "--row-length"),
        ("one.npy --row-length 128 --max-shapes 2", "--max-shapes"),
        ("one.npy --row-multiple 2 --shards 7", "row_multiple=7"),
        ("one.npy --max-length other=3", "unknown feature"),
        ("one.npy --max-length 1,2", "not one whole number"),
        ("one.npy --max-shapes many", "whole number"),
        ("one.npy --plot plan.txt", "image format"),
        ("one.npy --plot nowhere/plan.png", "folder"),
    ],
)
def test_bad_input_gets_a_message_and_no_json(tmp_path, capsys, line, message):
    (tmp_path / "text.npy").write_text("1 2 3 4 5 6 7 8")
    (tmp_path / "empty.npy").touch()
    np.save("floats.npy", [1.5])
    np.save("wide.npy", np.ones((4, 3), int))
    assert main(["plan", *line.split(), "--max-tokens", "512", "--json"]) in (1, 2)
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


def test_planning_loads_no_optional_library(request, tmp_path):
    code = (
        "import sys; from agnoload.cli.main import main; "
        "assert main(['plan', sys.argv[1], '--max-tokens', '512', '--compare']) == 0; "
        "assert not {'matplotlib', 'jax', 'torch', 'tqdm'} & set(sys.modules)"
    )
    path = tmp_path / "one.npy"
    subprocess.run([sys.executable, "-c", code, path], check=True, cwd=request.config.rootpath)
