"""`agnoload show` prints what is trained on, and nothing that could steer a terminal."""

import shlex
import shutil

import pytest

import agnoload as ag
from agnoload.preparing import Corpus, prepare
from tests.commands import main
from tests.preparing.texts import write, write_lines

LEGEND = "Tokens ⟦within these marks⟧ carry loss."


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    records = [{"q": "1+1=", "a": "2"}, {"q": "é\n", "a": "yes"}, {"q": "Longer one? ", "a": "No"}]
    corpus = Corpus(write_lines(tmp_path / "t.jsonl", records), prompt="q", answer="a")
    prepare(corpus, "store", tokenizer="bytes", eos=True)

    def show(line, tokenizer="bytes"):
        status = main(["show", *shlex.split(line), "--tokenizer", str(tokenizer)])
        out, err = capsys.readouterr()
        return [line for line in (err if status else out).splitlines() if line]

    return show


def test_examples_are_shown_with_their_loss_tokens(show):
    assert show("store --examples 1,0") == [
        LEGEND,
        "example 1, tokens: 7 tokens, 4 with loss",
        r"é\n⟦yes<eos>⟧",
        "example 0, tokens: 6 tokens, 2 with loss",
        "1+1=⟦2<eos>⟧",
    ]
    assert show("store") == show("store --examples 0:99") == show("store --examples :2,2")


def test_a_store_is_shown_with_the_tokeniser_that_made_it(
    tmp_path, byte_level, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(byte_level, tmp_path / "model") / "tokenizer.json"
    store = prepare(write(tmp_path / "t.txt", "Hi Blue"), "store", tokenizer="model", eos=True)
    ag.write_store("copy", store)
    ag.write_store("bare", iter(store))
    assert store.identity == ag.open_source("bare").identity
    monkeypatch.chdir(tmp_path / "copy")
    assert main(["show", "."]) == 0
    assert "Hi Blue</s>" in capsys.readouterr().out
    assert main(["show", "../bare"]) == 1
    assert "Pass --tokenizer" in capsys.readouterr().err
    write(model, model.read_text().replace("<|last|>", "<|other|>"))
    assert main(["show", "."]) == 1
    assert "It has changed since. Pass --tokenizer." in capsys.readouterr().err


def test_a_step_shows_the_rows_of_its_batch(show):
    source = ag.open_source("store")
    plan = ag.pack(source.lengths, max_tokens=48, row_length=16, seed=1)
    plan.save("run.plan")
    lines = show("store --plan run.plan --step 0")
    assert lines == show("store --max-tokens 48 --row-length 16 --seed 1")
    texts = ["1+1=⟦2<eos>⟧", r"é\n⟦yes<eos>⟧", "Longer one? ⟦No<eos>⟧"]
    rows = [row[row >= 0] for row in ag.Batches(source, plan)[0]["example_ids"]]
    assert sorted(map(len, rows)) == [0, 1, 2]
    for ids, heading, text in zip(rows, lines[1::2], lines[2::2], strict=True):
        padding = 16 - source.lengths["tokens"][ids].sum()
        assert text == "┃".join([*(texts[n] for n in ids), f"⟨{padding} padding⟩"])
        assert f"{', '.join(map(str, ids)) or 'filler'}; {16 - padding} tokens" in heading


def test_a_mixture_s_step_is_shown_from_its_stores(show, tmp_path):
    stores = {
        name: prepare(write(tmp_path / "t.txt", name), name, tokenizer="bytes") for name in "ab"
    }
    mixture = ag.mix({name: store.lengths for name, store in stores.items()})
    ag.bucket(mixture, max_tokens=2).save("run.plan")
    lines = show("b=b a=a --plan run.plan")
    assert lines[0].startswith("The data have no loss mask.")
    assert {h.partition(": ")[2]: t for h, t in zip(lines[1::2], lines[2::2], strict=True)} == {
        "example 0; 1 tokens": "a",
        "example 1; 1 tokens": "b",
    }


def test_control_characters_and_the_marks_themselves_are_escaped(show):
    text = "\x1b[2J\x9b\r\u202e\\n⟦x⟧"
    ag.write_store("odd", [{"tokens": [*text.encode(), 0xFF, 300]}])
    assert show("odd")[-1] == r"\x1b[2J\x9b\r\u202e\\n\⟦x\⟧" + "\ufffd<300>"


def test_marks_are_ascii_where_the_output_is(show, capsys, monkeypatch, tmp_path):
    with open(tmp_path / "log", "w", encoding="ascii") as log, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", log)
        assert main(["show", "store", "--tokenizer", "bytes", "--examples", "1"]) == 0
    assert (tmp_path / "log").read_text().splitlines()[-1] == r"\xe9\n[yes<eos>]"


def test_labels_mark_the_loss_of_a_tokenised_data_set(show):
    ids = [*b"abc"]
    ag.write_store(
        "hf", [{"input_ids": ids, "attention_mask": [1] * 3, "labels": [-100, *ids[1:]]}]
    )
    assert show("hf") == [LEGEND, "example 0, input_ids: 3 tokens, 2 with loss", "a⟦bc⟧"]


def test_all_masks_are_shown_together_under_any_name(show):
    example = {
        "input_ids": [*b"abcde", 0],
        "attention_mask": [1, 1, 1, 1, 1, 0],
        "labels": [-100, *b"bcde", 0],
        "completion_mask": [1, 1, 0, 1, 1, 1],
        "loss_weights": [1, 1, 1, 0.5, 0, 1],
        "token_type_ids": [0] * 6,
    }
    names = {"keep" if name == "completion_mask" else name: name for name in example}
    ag.write_store("hf", ag.open_source([example], features=names))
    text = "a⟦b⟧c⟦d⟧e┃⟨1 padding⟩"
    assert show("hf")[1:] == ["example 0, input_ids: 5 tokens, 2 with loss", text]
    assert show("hf --features input_ids")[2:] == [text]
    assert show("hf --features input_ids --max-tokens 6")[2:] == [text]
    assert show("hf --max-tokens 6")[2:] == [text]


def test_the_space_before_an_answer_is_kept(show, tmp_path, sentencepiece_model):
    path = write_lines(tmp_path / "t.jsonl", [{"q": "the cat", "a": "sat"}])
    corpus = Corpus(path, prompt="q", answer="a", separator=" ")
    prepare(corpus, "pieces", tokenizer=sentencepiece_model, eos=True)
    assert show("pieces", sentencepiece_model)[-1] == "the cat⟦ sat</s>⟧"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("store --examples 3", "there are 3 examples"),
        ("store --examples x", "numbers or ranges"),
        ("store --examples 0 --step 0", "cannot go with"),
        ("store --step 1", "needs a plan"),
        ("store --row-length 16", "needs a plan"),
        ("store --plan p --seed 1", "not both"),
        ("store store", "need the --plan"),
        ("store --max-tokens 64 --step 99", "the plan has the steps 0 to"),
        ("store --split train", "has no splits"),
    ],
)
def test_a_mistake_is_explained(show, line, message):
    (error,) = show(line)
    assert error.startswith("agnoload show: error: ") and message in error


def test_a_flat_file_is_shown_by_following_the_advice(show, tmp_path, monkeypatch):
    write(tmp_path / "train.bin", "ab.cd.".encode("utf-16-le"))
    assert "pass --dtype, which is never guessed" in show("train.bin")[0]
    assert show("train.bin --dtype uint16 --split-at 46 --bos 256")[2::2] == [
        "<bos>ab.",
        "<bos>cd.",
    ]
    assert "--too-long=" in show("train.bin --dtype uint16 --max-tokens 4")[0]
    monkeypatch.setattr("agnoload.cli.show.MAX_TOKENS_SHOWN", 4)
    assert show("train.bin --dtype uint16")[2:] == ["ab.c", "Only its first 4 tokens are shown."]
