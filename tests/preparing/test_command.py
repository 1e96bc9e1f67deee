import shlex

import pytest

import agnoload as ag
from tests.commands import main
from tests.preparing.texts import command, write


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "t.en", "one\nthree\n"), write(tmp_path / "t.de", "eins\ndrei\n")
    write(tmp_path / "t.tsv", "q\ta\nab\tc\n")

    def run(line):
        output = [] if " -o " in line else ["-o", "store"]
        status = main(["prepare", *output, "--tokenizer", "bytes", *shlex.split(line)])
        return status, *capsys.readouterr()

    return run


def test_parallel_text_becomes_a_store_that_feeds_a_plan(run, tmp_path):
    summary = (
        f"Wrote 2 examples to {tmp_path / 'store'}\n"
        "  inputs: 10 tokens, from 4 to 6 an example\n"
        "  targets: 10 tokens, from 5 to 5 an example\n"
    )
    assert run("--parallel t.en t.de --eos") == (0, summary, "")
    plan = ag.bucket(ag.open_source("store").lengths, max_tokens=64)
    assert sum(step.num_tokens["inputs"] for step in plan) == 10


@pytest.mark.parametrize(
    ("line", "first"),
    [
        ("t.en --eos-token '!' --bos", {"tokens": [256, *b"one!"]}),
        ("t.en t.de --parallel --text de=2 --text en=1", {"de": [*b"eins"], "en": [*b"one"]}),
        ("t.tsv --no-header --text 2", {"tokens": [*b"a"]}),
        (
            r"t.tsv --prompt q --answer a --separator '\n' --delimiter '\t' --no-eos",
            {"tokens": [*b"ab\nc"], "loss_mask": [0, 0, 0, 1]},
        ),
    ],
)
def test_options_choose_the_features(run, line, first):
    assert run(f"{line} --quiet") == (0, "", "")
    assert {name: v.tolist() for name, v in ag.open_source("store")[0].items()} == first


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("none.txt", "No file or folder matches 'none.txt'"),
        ("\x1b[2J.txt", r"No file or folder matches '\x1b[2J.txt'"),
        ("/dev/null", "a pipe or a device"),
        ("t.en --parallel", "two or more plain text files"),
        ("t.en t.tsv --parallel", "t.tsv seems to be tsv"),
        ("t.en t.de t.en --parallel", "Name each"),
        ("t.tsv --prompt q", "go together"),
        ("t.en --no-eos --eos-token x", "--no-eos cannot go with --eos-token"),
        ("t.en --ignore weight", "--ignore goes with --chat or --answer"),
        ("t.tsv --prompt q --answer a --text q", "not both"),
        ("t.tsv --text x=q --text x=a", "a feature name of its own"),
        ("t.en --separator x", "between --prompt and --answer"),
        ("t.tsv --delimiter ab", "one character"),
        ("t.en --no-header", "--no-header cannot apply to"),
        ("t.en --no-quoting", "--no-quoting cannot apply to"),
        ("t.en t.de --parallel --delimiter ,", "--delimiter cannot apply to"),
        ("t.tsv --format json --quoting", "--quoting cannot apply to"),
        ("t.tsv --chat q --text a", "--chat cannot go with"),
        ("t.tsv --chat q --separator x", "only joins several --prompt"),
        ("t.en --last-turn", "go with --chat"),
        ("t.en --chat-template t.de", "go with --chat"),
        ("t.tsv --prompt q --answer a --answer a", "Name each once"),
        ("t.tsv --chat q", "no chat template"),
        ("t.en --split train", "--split='train' was given, but the file"),
        ("t.en --max-record-bytes 0", "1 or more"),
        ("t.en --shard 0/2 --beam", "cannot go with --beam"),
        ("t.en --beam t.de", "not a pipeline option"),
        ("t.en -o t.de", "is a file"),
        ("t.en -o t.de/store", "t.de/store/.unfinished-prepare: Not a directory."),
        ("t.en -o .", "holds other files"),
    ],
)
def test_a_mistake_gets_one_paragraph_and_no_traceback(run, tmp_path, line, message):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("agnoload prepare: error: ") and message in err
    assert not (tmp_path / "store").exists()


def test_help_and_misuse_return_a_status(run):
    assert run("--help")[0] == 0
    assert run("t.en --no-such-option")[0] == main([]) == 2


@pytest.mark.parametrize(
    "line",
    [
        "prepare t.en -o a -o b --tokenizer bytes",
        "prepare t.en -o a --tokenizer bytes --tokeniser other",
        "prepare t.en -o a --tokenizer bytes --parallel --no-parallel",
        "prepare t.en -o a --tokenizer bytes --beam=--a=1 --beam=--b=2",
        "plan store --max-tokens 64 --max-tokens 128",
        "plan store --max-tokens 64 --shuffle --no-shuffle",
    ],
)
def test_a_repeated_flag_is_refused_in_every_command(run, capsys, line):
    assert main(line.split()) == 2
    assert "given twice" in capsys.readouterr().err


def test_a_flag_may_be_repeated_with_the_same_value(run):
    assert run("t.en --tokenizer bytes --eos --eos -q") == (0, "", "")


def test_a_missing_extra_is_named_and_bytes_need_none(tmp_path, tokenizer_json):
    hidden = "import sys; sys.modules.update(tokenizers=None, apache_beam=None)"
    job = [write(tmp_path / "t.txt", "a"), "-o", tmp_path / "store", "--overwrite", "--tokenizer"]
    for more, expected in [
        ([tokenizer_json], "agnoload[text]"),
        (["bytes", "--beam"], "agnoload[beam]"),
        (["bytes"], "Wrote 1 example"),
    ]:
        output = "".join(command(*job, *more, setup=hidden).communicate())
        assert expected in output and "Traceback" not in output


def test_progress_counts_the_bytes_of_the_files_and_the_examples(run, monkeypatch):
    monkeypatch.setattr("agnoload.sources.workers.BAR_DELAY", 0)
    monkeypatch.setattr("agnoload.sources.workers.LOG_PAUSE", 0)
    shown = run("--parallel t.en t.de")[2]
    assert "100%" in shown and "20.0/20.0" in shown and "tokens]" in shown


def test_no_parallel_gets_a_warning_where_no_file_is_plain_text(run, tmp_path):
    write(tmp_path / "t.jsonl", '{"text": "a"}\n')
    status, _, said = run("t.jsonl --no-parallel")
    assert status == 0 and "--no-parallel has no effect" in said and "read as jsonl" in said
    assert [example["tokens"].tolist() for example in ag.open_source("store")] == [[*b"a"]]
    assert run("t.en t.de --no-parallel --overwrite -q") == (0, "", "")


@pytest.mark.parametrize("name", ["prepare", "show"])
def test_commands_describe_the_tokeniser_alike_and_list_their_examples(capsys, name):
    assert main([name, "--help"]) == 0
    said = capsys.readouterr().out
    assert "--tokeniser NAME" in said and "a Hugging Face name" in said
    assert f"examples:\n  agnoload {name} " in said
