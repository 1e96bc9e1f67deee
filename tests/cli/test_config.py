import json

import numpy as np
import pytest
import yaml

import agnoload as ag
from tests.commands import main

RUN = """
sources:
  web: {path: web, weight: 3}
  rest: {weight: 1, sources: {code: {path: code, split: "[:50%]"}}}
plan: {planner: pack, max_tokens: 128, row_length: 32, num_steps: 20}
changes:
  - remix: {at_step: 10, weights: [0, 0, 1], add: {math: math}}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("web", "code", "math"):
        ag.write_store(name, [{"tokens": np.frombuffer(name.encode() * 2, np.uint8)}] * 40)
    (tmp_path / "data.yaml").write_text(RUN)
    (tmp_path / "data.json").write_text(json.dumps(yaml.safe_load(RUN), indent=1))
    return tmp_path


def facts(capsys, line):
    assert main(["plan", *line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["data.yaml", "data.json"])
def test_plan_takes_a_config(capsys, name):
    found = facts(capsys, f"{name} --row-multiple 2 --step 12 --hosts 2")
    assert found["fingerprint"] == ag.from_config(name, row_multiple=2).plan.fingerprint
    assert list(found["documents"][0]["sources"]) == ["math"]
    assert list(found["cost"]["sources"]) == ["web", "rest/code", "math"]


def test_flags_and_a_config_give_one_plan(capsys, folder):
    (folder / "flat.yaml").write_text(
        "sources: {web: web, code: code}\nmix: {temperature: 2, feature: tokens}\n"
        "plan: {planner: bucket, max_tokens: '0:64 3:128', seed: 5}"
    )
    line = "web code --temperature 2 --feature tokens --seed 5 --compare --max-tokens 0:64,3:128"
    assert facts(capsys, line) == facts(capsys, "flat.yaml --compare")
    assert main(["plan", *line.split(), "--num-epochs", "2", "--max-passes", "1"]) == 1
    assert "max_passes=1" in capsys.readouterr().err


def test_a_flag_may_give_what_the_config_leaves_out(capsys, folder):
    (folder / "open.yaml").write_text(RUN.replace("max_tokens: 128, ", ""))
    assert facts(capsys, "open.yaml --max-tokens 128") == facts(capsys, "data.yaml")


def test_the_lengths_say_which_sources_they_leave_out(capsys):
    assert main(["plan", "data.yaml"]) == 0
    assert "\nlengths, before the run adds math\n" in capsys.readouterr().out
    assert main(["plan", "web", "code", "--max-tokens", "64"]) == 0
    assert "\nlengths\n" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["skip:\n    at_step: 3\n    steps: 1", "{at_step: 3}"])
def test_options_outside_their_change_are_explained(capsys, folder, change):
    (folder / "data.yaml").write_text(f"{RUN}  - {change}")
    assert main(["plan", "data.yaml"]) == 1
    assert "Indent the options under the name" in capsys.readouterr().err


def test_a_planner_without_flags(capsys, folder):
    (folder / "fixed.yaml").write_text("source: web\nplan: {planner: fixed, batch_size: 8}")
    assert facts(capsys, "fixed.yaml --step 0")["steps"] == 5
    for flag in ("--compare", "--hosts=2"):
        assert main(["plan", "fixed.yaml", flag]) == 1
        assert "is for bucket, pack and chunk" in capsys.readouterr().err


def test_a_state_shows_whether_an_edited_config_would_resume(capsys, folder):
    (folder / "state.json").write_text(json.dumps(ag.from_config("data.yaml").state(15)))
    assert facts(capsys, "data.yaml --state state.json")["state_step"] == 15
    (folder / "data.yaml").write_text(RUN.replace("128", "256"))
    assert main(["plan", "data.yaml", "--state", "state.json"]) == 1
    assert "- rebudget: {at_step: 15, max_tokens: 256}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan data.yaml web", "Pass no other path"),
        ("plan data.yaml --eos 1", "--eos does not go with a config"),
        ("plan data.yaml --overlap 1", "--overlap does not go with a config"),
        ("show data.yaml --tokenizer bytes --examples 1", "Choose its rows by --step"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(capsys, line, message):
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err


def test_show_takes_a_config(capsys):
    assert main(["show", "data.yaml", "--tokenizer", "bytes"]) == 0
    assert "webweb" in capsys.readouterr().out
    assert main(["show", "data.yaml", "--tokenizer", "bytes", "--step", "12"]) == 0
    out = capsys.readouterr().out
    assert "mathmath" in out and "webweb" not in out


def test_concatenated_files_by_flags_and_by_config(capsys, folder):
    np.save("ids.npy", np.tile(np.arange(1, 10, dtype=np.uint16), 99))
    (folder / "ids.yaml").write_text(
        "source: {path: ids.npy, concatenate: true, split_at: 9, split: '[:50%]'}\n"
        "plan: {planner: chunk, max_tokens: 64, row_length: 16}"
    )
    flags = "--concatenate --split-at 9 --split [:50%] --chunk --max-tokens 64 --row-length 16"
    found = facts(capsys, f"ids.npy {flags} --hosts 2")
    assert found == facts(capsys, "ids.yaml --hosts 2") | {"cost": found["cost"]}
    assert found["tokens"] == {"tokens": 450}
    for line, message in {
        "ids.yaml --compare": "--compare needs the lengths of documents",
        "ids.npy " + flags.replace("--chunk", ""): "Plan it with --chunk",
    }.items():
        assert main(["plan", *line.split()]) == 1
        assert message in capsys.readouterr().err
    shown = []
    for line in ("ids.yaml", f"ids.npy {flags}"):
        assert main(["show", *line.split(), "--tokenizer", "bytes", "--step", "1"]) == 0
        shown.append(capsys.readouterr().out)
    assert shown[0] == shown[1] and r"\x08\t┃\x01" in shown[0]


@pytest.mark.parametrize("line", ["data.yaml", "web --chunk --max-tokens 64 --row-length 16"])
def test_a_plan_of_gigabytes_names_concatenate(capsys, monkeypatch, line):
    assert main(["plan", *line.split()]) == 0
    assert "concatenate" not in "".join(capsys.readouterr())
    monkeypatch.setattr("agnoload.planning.report._MANY_BYTES", 300)
    assert main(["plan", *line.split()]) == 0
    report, warnings = capsys.readouterr()
    assert "open_source(concatenate=True)" in report and "with 40 documents" in warnings
