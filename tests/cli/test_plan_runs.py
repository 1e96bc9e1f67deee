"""`agnoload plan` on pre-training runs: chunks, changes, and the documents of a step."""

import json
from pathlib import Path

import numpy as np
import pytest

import agnoload as ag
from tests.commands import main

random = np.random.default_rng(0)
LENGTHS = {
    name: random.integers(1, 90, n) for name, n in [("web", 300), ("code", 99), ("maths", 50)]
}
FIRST = {name: LENGTHS[name] for name in ("web", "code")}
LINE = (
    "web.npy code.npy --weights 9,1 --chunk --row-length 33 --overlap 1 --max-tokens 528 "
    "--row-multiple 4 --num-steps 400"
)


def unchanged():
    mixture, rows = ag.mix(FIRST, weights=[9, 1]), {"row_length": 33, "overlap": 1}
    return ag.chunk(mixture, max_tokens=528, row_multiple=4, num_steps=400, **rows)


def changed():
    plan = unchanged().skip(at_step=50, steps=7)
    plan = plan.remix(at_step=203, weights=[1, 1, 2], add={"maths": LENGTHS["maths"]})
    return plan.rebudget(at_step=300, row_length=65, row_multiple=2, max_tokens=390)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lengths in LENGTHS.items():
        np.save(name, lengths)
    state = changed().state(310)
    Path("state.json").write_text(json.dumps(state))
    Path("trainer.json").write_text(json.dumps({"stateful_callbacks": {"agnoload": state}}))
    unchanged().save("first.plan")


def facts(capsys, line):
    assert main(["plan", *line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_chunk_is_planned_as_in_python_and_compared_with_schemes_that_lose_nothing(capsys):
    found = facts(capsys, f"{LINE} --compare")
    assert found["fingerprint"] == unchanged().fingerprint and found["cuts"] == []
    assert [(each["error"], each["dropped"]) for each in found["compare"]] == [(None, 0)] * 9


def test_the_first_ordering_can_be_asked_for(capsys):
    plans = [ag.bucket(ag.mix(FIRST), max_tokens=512, ordering=k) for k in (1, 2)]
    found = [facts(capsys, f"web.npy code.npy --max-tokens 512 {f}") for f in ("--ordering 1", "")]
    assert [each["fingerprint"] for each in found] == [plan.fingerprint for plan in plans]
    assert plans[0].fingerprint != plans[1].fingerprint


@pytest.mark.parametrize(
    "line",
    [
        f"maths.npy {LINE} --state state.json",
        f"maths.npy {LINE} --state trainer.json --compare",
        "maths.npy --load first.plan --state state.json",
    ],
)
def test_a_state_gives_the_run_with_its_changes(capsys, line):
    found = facts(capsys, f"{line} --plot run.svg")
    assert (found["fingerprint"], found["state_step"]) == (changed().fingerprint, 310)
    assert [change["at_step"] for change in found["changes"]] == [50, 203, 300]
    assert "Shares of the sources" in Path("run.svg").read_text()


def test_a_step_is_listed_by_source(capsys):
    line = f"maths.npy {LINE} --state state.json --step 3 --step 250"
    plan, firsts = changed(), {"web": 0, "code": 300, "maths": 399}
    for listed in facts(capsys, line)["documents"]:
        step, found = plan[listed["step"]], []
        for name, entries in listed["sources"].items():
            for entry in entries:
                start, stop, whole = entry["ranges"]["tokens"]
                assert whole == LENGTHS[name][entry["example"]]
                assert entry["id"] == firsts[name] + entry["example"]
                found.append((entry["id"], entry["row"], entry["pass"], start, stop - start))
        columns = (
            step.indices,
            step.rows,
            step.passes,
            step.starts["tokens"],
            step.lengths["tokens"],
        )
        assert sorted(found) == sorted(zip(*columns, strict=True))
    assert list(listed["sources"]) == ["web", "code", "maths"]
    assert main(["plan", *line.split()]) == 0
    text = capsys.readouterr().out
    assert "step 250: epoch" in text and f"{start}:{stop} of {whole}" in text


def test_a_step_of_concatenated_sources_names_their_files(capsys):
    for name in ("a0", "a1", "b0", "b1"):
        np.save(f"{name}.npy", np.arange(32, dtype=np.uint16) % 8)
    line = "a=a?.npy b=b?.npy --concatenate --split-at 7 --chunk --row-length 16 --max-tokens 128"
    (listed,) = facts(capsys, f"{line} --step 0")["documents"]
    for name in "ab":
        found = {(entry["example"], Path(entry["file"]).name) for entry in listed["sources"][name]}
        assert found == {(0, f"{name}0.npy"), (1, f"{name}1.npy")}
    assert main(["plan", *line.split(), "--step", "0"]) == 0
    assert "b1.npy" in capsys.readouterr().out.partition("b: 64 tokens from 2 files")[2]


def test_a_step_of_one_source_or_of_a_fixed_plan_is_listed(capsys):
    (listed,) = facts(capsys, "web.npy --max-tokens 512 --step 0")["documents"]
    step = ag.bucket(LENGTHS["web"], max_tokens=512)[0]
    assert [entry["id"] for entry in listed["sources"]["web"]] == sorted(step.indices)
    ag.fixed(10, batch_size=4, shuffle=False).save("fixed.plan")
    (listed,) = facts(capsys, "--load fixed.plan --step 0 --plot fixed.png")["documents"]
    assert [entry["id"] for entry in listed["sources"]["data"]] == [0, 1, 2, 3]


def test_the_plot_shows_the_shares_of_the_whole_run_with_an_edge_at_each_change(panels):
    panels = panels("maths.npy --load first.plan --state state.json")
    areas = [patch.get_data() for patch in panels["sources"].patches]
    edges = areas[0].edges + 0.5
    assert (edges[0], edges[-1]) == (0, 400) and {50, 203, 300} <= set(edges)
    shares = np.array([area.values - area.baseline for area in areas])
    assert shares[:, edges[1:] <= 203].mean(axis=1) == pytest.approx([0.9, 0.1, 0], abs=0.02)
    assert shares[:, edges[1:] > 203].mean(axis=1) == pytest.approx([0.25, 0.25, 0.5], abs=0.02)
    assert len(panels["shapes"].texts) == 3


def test_the_plot_joins_the_smallest_of_many_sources(panels):
    ag.fixed(ag.mix({f"_${k}$": 10 + k for k in range(30)}), batch_size=64).save("many.plan")
    legend = panels("--load many.plan")["sources"].get_legend()
    assert [text.get_text() for text in legend.get_texts()][-2:] == [r"_\$29\$", "21 others"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{LINE} --state state.json", "maths=PATH"),
        (f"maths=web.npy {LINE} --state state.json", "maths"),
        (f"maths.npy {LINE} --seed 4 --state state.json", "seed was 0"),
        (f"{LINE} --state web.npy", "not the state of a plan"),
        (f"{LINE} --step 400", "0 to 399"),
        (f"{LINE} --too-long drop", "--too-long does not apply"),
        ("web.npy --max-tokens 512 --chunk", "Pass --row-length"),
        (
            "web.npy --max-tokens 512 --row-length 128 --overlap 1",
            "--overlap does not apply to pack",
        ),
        ("--load first.plan --max-tokens 512", "--max-tokens does not apply"),
        ("--load first.plan --compare", "--compare does not apply"),
        ("--load first.plan --eos 2", "--eos does not apply"),
        ("--load first.plan web.npy", "a source that --state adds"),
        ("web.npy", "--max-tokens"),
    ],
)
def test_bad_input_gets_the_way_out(capsys, line, message):
    assert main(["plan", *line.split(), "--json"]) in (1, 2)
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
