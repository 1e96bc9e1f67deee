"""What `agnoload plan` takes its paths for, and the flags that say so."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import agnoload as ag
from tests.commands import main

SIZES = np.random.default_rng(0).integers(1, 30, (2, 100))
DOCUMENTS = [[*range(5, 4 + n), 0] for n in SIZES[0]]
SECONDS = [1.1, 0.07, 2.345, 4.0]
SQUAD = {"context": "A long passage. " * 20, "answers": {"text": ["long"], "answer_start": [2]}}


def write_lines(path, records):
    with open(path, "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = np.concatenate(DOCUMENTS).astype(np.uint16)
    np.save("ids.npy", ids)
    ids.tofile("flat.bin")
    ids.tofile("olmo.npy")
    for name, sizes in zip(("en", "de"), SIZES, strict=True):
        ag.write_store(name, ({"tokens": [7] * n} for n in sizes))
        np.save(f"{name}_lengths.npy", sizes)
    speech = [{"path": "a.wav", "duration": time, "frames": 7, "ids": [3, 4]} for time in SECONDS]
    write_lines("speech.jsonl", speech)
    table = pa.Table.from_pylist(speech).set_column(1, "duration", pa.array(SECONDS, pa.float32()))
    pq.write_table(table, "speech.parquet")
    pq.write_table(pa.Table.from_pylist([SQUAD] * 5), "squad.parquet")


@pytest.fixture
def plan(capsys):
    def run(line, status=0):
        assert main(["plan", *line.split(), "--max-tokens=4096", "--json"]) == status
        out, err = capsys.readouterr()
        return (json.loads(out)["fingerprint"] if out else None), err

    return run


def fingerprint(lengths):
    return ag.bucket(lengths, max_tokens=4096).fingerprint


PAIRS = {"inputs": SIZES[0], "targets": SIZES[1]}
FRAMES = [110, 7, 235, 400]


@pytest.mark.parametrize(
    ("line", "lengths"),
    [
        ("ids.npy --split-at 0", SIZES[0]),
        ("ids.npy --tokens", [SIZES[0].sum()]),
        ("flat.bin --dtype uint16 --split-at 0", SIZES[0]),
        ("olmo.npy --dtype uint16 --split-at 0 --bos 1", SIZES[0] + 1),
        ("id*.npy --split-at 0", SIZES[0]),
        ("en --bos 1 --eos 2", SIZES[0] + 2),
        ("en_lengths.npy --eos 2", SIZES[0] + 1),
        ("en --features text=tokens", {"text": SIZES[0]}),
        ("inputs=en targets=de --pair", PAIRS),
        ("inputs=en_lengths.npy targets=de_lengths.npy --pair", PAIRS),
        ("inputs=en targets=de --pair --eos targets=2", {**PAIRS, "targets": SIZES[1] + 1}),
        ("speech.jsonl --length-field frames", {"frames": [7] * 4}),
        ("speech.jsonl --length-field audio=duration --length-scale 100", {"audio": FRAMES}),
        (
            "speech.parquet --length-field audio=duration --length-field frames --features ids "
            "--length-scale audio=100 --eos 2",
            {"audio": FRAMES, "frames": [7] * 4, "ids": [3] * 4},
        ),
        ("squad.parquet --features answers/answer_start", {"answers/answer_start": [1] * 5}),
        (
            "a=flat.bin b=de --dtype a=uint16 --split-at a=0 --eos b=0",
            ag.mix({"a": SIZES[0], "b": SIZES[1] + 1}),
        ),
        (
            "x:inputs=en x:targets=de y:inputs=de y:targets=en --pair --weights x=1 --weights y=2",
            ag.mix({"x": PAIRS, "y": {"inputs": SIZES[1], "targets": SIZES[0]}}, weights=[1, 2]),
        ),
    ],
)
def test_the_flags_give_the_lengths_that_were_meant(plan, line, lengths):
    assert plan(line)[0] == fingerprint(lengths)


def test_it_says_that_it_took_a_npy_for_lengths_and_how_to_ask_for_ids(plan, capsys):
    found, said = plan("ids.npy")
    assert found == fingerprint(np.concatenate(DOCUMENTS))
    assert f"{SIZES[0].sum():,} examples" in said and "lengths" in said and "--tokens" in said
    assert main(["plan", "ids.npy", "--max-tokens=64"]) == 0
    assert capsys.readouterr().out.startswith(said)


def test_it_says_that_it_took_sides_for_a_mixture_and_how_to_ask_for_pairs(plan):
    found, said = plan("inputs=en targets=de")
    assert found == fingerprint(ag.mix(PAIRS))
    assert "A mixture of 2 sources" in said and "pass --pair" in said
    assert "--pair" not in plan("en=en de=de --weights 1,2")[1]


@pytest.mark.parametrize(
    "record",
    [
        SQUAD,
        {"text": "Rather a long comment about nothing at all, really. " * 2, "labels": [3, 9]},
        {"text": "Hi", "embedding": [0.5] * 8},
    ],
)
def test_it_asks_before_planning_numbers_that_annotate_a_text(plan, record):
    pq.write_table(pa.Table.from_pylist([record] * 5), "table.parquet")
    _, said = plan("table.parquet", status=1)
    assert "agnoload prepare" in said
    advice = said[said.index("--features") :].strip(".\n")
    assert plan(f"table.parquet {advice}")[0]


def test_it_warns_of_such_numbers_beside_real_tokens(plan):
    pq.write_table(pa.Table.from_pylist([{**SQUAD, "ids": [4] * 80}] * 5), "table.parquet")
    assert "--features ids" in plan("table.parquet")[1]
    assert "leave that out" not in plan("speech.parquet")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("flat.bin", "--dtype"),
        ("olmo.npy", "--dtype"),
        ("id*.npy", "--tokens"),
        ("en --tokens", "no path is one"),
        ("en --dtype uint16", "--dtype"),
        ("en --split-at 0", "--split-at"),
        ("a=flat.bin b=en --dtype c=uint16", "the sources are"),
        ("en de --pair", "inputs=PATH"),
        ("inputs=en --pair", "two or more sides"),
        ("inputs=en inputs=de --pair", "a feature of its own"),
        ("inputs=en targets=de_lengths.npy --pair", "only with each other"),
        ("en_lengths.npy --length-field n", "no fields"),
        ("speech.parquet --features path,duration", "--length-field duration"),
        ("speech.jsonl --length-field duration", "--length-scale"),
        ("speech.jsonl --length-field path", "needs a number"),
        ("speech.parquet --length-field ids", "--features"),
        ("speech.jsonl --length-field frames --length-scale -1", "gives no length"),
        ("speech.jsonl --length-field frames --length-scale audio=2", "Name some of"),
        ("speech.jsonl --length-field frames --eos 2", "needs a sequence"),
        ("speech.jsonl --length-scale 100", "--length-field"),
        ("en --storage-option region=x", "for a URL"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(plan, line, message):
    found, said = plan(line, status=1)
    assert found is None and message in said


@pytest.mark.parametrize(
    "flags",
    [
        "--seed 1 --seed 2",
        "--max-tokens 9",
        "--features a=tokens --features a=other",
        "--plot a.png --plot b.png",
        "--storage-option key=secret --storage-option key=secret2",
    ],
)
def test_a_repeated_flag_is_never_dropped(plan, flags):
    said = plan(f"en {flags}", status=2)[1]
    assert "given twice" in said and "secret" not in said


@pytest.mark.parametrize("flags", ["--schedule-unit tokens", "--no-shuffle --seed 3"])
def test_a_flag_that_has_no_effect_gets_a_warning(plan, flags):
    assert "has no effect" in plan(f"en {flags}")[1]


@pytest.mark.parametrize(
    ("text", "name", "numbers"), [("yes", "audio", [0.5] * 16), ("x" * 90, "input_ids", [3, 4])]
)
def test_numbers_that_may_be_the_data_are_planned_with_a_warning(plan, text, name, numbers):
    pq.write_table(pa.Table.from_pylist([{"text": text, name: numbers}] * 5), "table.parquet")
    found, said = plan("table.parquet")
    assert found == fingerprint({name: [len(numbers)] * 5})
    assert f"say so with --features {name}." in said
    for features in (name, f"{name},{name}"):
        again, said = plan(f"table.parquet --features {features}")
        assert again == found and "say so" not in said
