"""Which tokens a text becomes. These run on `tokenizers` 0.x and 1.0 alike."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from functools import cache

import pytest
import sentencepiece
import tokenizers

from agnoload.preparing import Corpus, prepare
from agnoload.preparing.texts import MaskedText
from agnoload.preparing.tokenisers import MARK, Tokeniser, load_tokeniser
from tests.preparing.texts import command, marked, write, write_lines

TEXTS = ["the cat sat", "", "a 9"]
IDS = [[40, 42, 21, 41], [], [3, 38]]
ONE_THREAD = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "true"}


def tokens(tmp_path, bos=False, eos=False, **options):
    path = write(tmp_path / "t.txt", "\n".join(TEXTS))
    store = prepare(path, tmp_path / "store", overwrite=True, bos=bos, eos=eos, **options)
    return [example["tokens"].tolist() for example in store]


def test_a_worker_s_tokeniser_keeps_to_its_share_of_the_cores(tokenizer_json):
    code = f"""
import os
from agnoload.preparing.tokenisers import load_tokeniser
tokeniser, before = load_tokeniser({str(tokenizer_json)!r}), os.listdir("/proc/self/task")
tokeniser.encode(["the cat sat " * 300] * 100)
import tokenizers
assert len(os.listdir("/proc/self/task")) - len(before) == (tokenizers.__version__ < "1")
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | ONE_THREAD, check=True)


def test_a_tokenizer_json_adds_cuts_and_pads_nothing(tmp_path, tokenizer_json):
    assert tokens(tmp_path, tokenizer=tokenizer_json) == IDS
    assert tokens(tmp_path, tokenizer=tokenizer_json.parent) == IDS
    sent = pickle.loads(pickle.dumps(load_tokeniser(tokenizer_json)))
    assert sent.encode(TEXTS * 50).values.tolist() == [n for ids in IDS * 50 for n in ids]


def metaspace(scheme):
    return {"type": "Metaspace", "replacement": "_", "prepend_scheme": scheme, "split": True}


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}


@pytest.mark.parametrize(
    ("changes", "added"),
    [
        ({}, {"single_word": True}),
        ({"pre_tokenizer": metaspace("always")}, {"lstrip": True, "rstrip": True}),
        ({"pre_tokenizer": metaspace("first")}, {}),
        ({"pre_tokenizer": BYTE_LEVEL}, {"normalized": True}),
        ({"pre_tokenizer": None, "normalizer": {"type": "Prepend", "prepend": "_"}}, {}),
        ({}, {"content": f"a{MARK[0]}"}),
    ],
)
def test_a_text_has_the_same_ids_whatever_stands_beside_it(
    tmp_path, tokenizer_json, changes, added
):
    spec = json.loads(tokenizer_json.read_text()) | {"truncation": None, "padding": None} | changes
    spec["model"]["dropout"] = None
    spec["model"]["vocab"]["_"] = 43
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 44, "content": "dog"} | added)
    path = write(tmp_path / "tokenizer.json", json.dumps(spec))
    own = tokenizers.Tokenizer.from_file(str(path))
    own = own.compile() if hasattr(own, "compile") else own
    dice, ours = random.Random(0), load_tokeniser(path)
    parts = ["the", "a", "dog", " ", "\n", "é", "</s>", MARK[0], MARK[-1]]
    texts = ["".join(dice.choices(parts, k=dice.randrange(4))) for _ in range(2000)]
    long = ["".join(texts), ""]
    for some in (texts, [*texts[:300], f"a{MARK}a"], long, [*long, f"a{MARK}a"], [""], []):
        expected = [own.encode(text, add_special_tokens=False).ids for text in some]
        found = ours.encode(some)
        assert found.lengths.tolist() == list(map(len, expected))
        assert found.values.tolist() == [n for ids in expected for n in ids]


def test_bos_and_eos_are_found_or_named(tmp_path, tokenizer_json):
    def ends(**options):
        return tokens(tmp_path, **options)[1]

    assert tokens(tmp_path, tokenizer=tokenizer_json, bos=True, eos=True) == [
        [1, *ids, 2] for ids in IDS
    ]
    assert ends(tokenizer=tokenizer_json, eos="cat") == [42]
    assert ends(tokenizer="bytes", bos=True, eos=True) == [256, 257]
    folder = shutil.copytree(tokenizer_json.parent, tmp_path / "model")
    write(folder / "tokenizer_config.json", json.dumps({"eos_token": {"content": "<unk>"}}))
    write(folder / "config.json", json.dumps({"bos_token_id": 7, "eos_token_id": 8}))
    assert ends(tokenizer=folder, bos=True, eos=True) == [7, 0]


def test_the_tokens_that_a_tokeniser_would_add_must_be_chosen(
    tmp_path, tokenizer_json, byte_level, sentencepiece_model
):
    with pytest.raises(ValueError, match=r"would itself add BOS.*--no-bos.* add EOS.*--no-eos"):
        tokens(tmp_path, None, None, tokenizer=tokenizer_json)
    with pytest.raises(ValueError, match=r"^The tokeniser does not say whether .* expects EOS"):
        tokens(tmp_path, None, None, tokenizer=sentencepiece_model)
    assert tokens(tmp_path, None, None, tokenizer=byte_level)[1] == []
    spec = json.loads(tokenizer_json.read_text())
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"id": "</s>", "type_id": 0}
    like_t5 = {"type": "TemplateProcessing", "single": [text, {"SpecialToken": end}]}
    spec["post_processor"] = {"type": "Sequence", "processors": [like_t5]}
    path = write(tmp_path / "t5.json", json.dumps(spec))
    with pytest.raises(ValueError, match=r"^The tokeniser would itself add EOS"):
        tokens(tmp_path, None, None, tokenizer=path)
    assert tokens(tmp_path, None, True, tokenizer=path) == [[*ids, 2] for ids in IDS]


def test_an_answer_gets_an_end_token_or_a_choice_and_never_two(tmp_path, byte_level):
    def answer(text, eos):
        store = joined(
            tmp_path, byte_level, [{"q": "1+1=", "a": text}], eos, prompt="q", answer="a"
        )
        return marked(store[0], byte_level)

    with pytest.raises(ValueError, match=r"would not learn to stop. Pass --eos .* or --no-eos"):
        answer("2", None)
    assert answer("2", False) == "1+1=«2»"
    assert answer("2", True) == answer("2</s>", True) == answer("2</s>", None) == "1+1=«2</s>»"
    assert answer("2</s>\n", None) == "1+1=«2</s>\n»"
    with pytest.raises(ValueError, match="--eos adds a second"):
        answer("2</s>\n", True)


@pytest.mark.parametrize(
    ("prompts", "seam"), [(["i", "x"], "Add:1 2"), (["x"], "1 23"), (["none", "x"], "1 23")]
)
def test_texts_that_run_together_need_a_separator_even_an_empty_one(tmp_path, prompts, seam):
    records, options = [{"i": "Add:", "x": "1 2", "none": None, "o": "3"}], {"answer": "o"}
    with pytest.raises(ValueError, match=f"line 1: nothing stands after a prompt, as in '{seam}'"):
        joined(tmp_path, "bytes", records, prompt=prompts, **options)
    store = joined(tmp_path, "bytes", records, prompt=prompts, separator="", **options)
    assert marked(store[0], "bytes").endswith("1 2«3»")
    assert (
        marked(joined(tmp_path, "bytes", records, prompt="i", **options)[0], "bytes") == "Add:«3»"
    )


def test_sentencepiece_gives_its_own_ids(tmp_path, sentencepiece_model):
    own = sentencepiece.SentencePieceProcessor(str(sentencepiece_model))
    assert tokens(tmp_path, tokenizer=sentencepiece_model, eos=True) == own.encode(
        TEXTS, add_eos=True
    )
    with pytest.raises(ValueError, match=r"which token is BOS.*--bos-token"):
        tokens(tmp_path, tokenizer=sentencepiece_model, bos=True)
    with pytest.raises(ValueError, match="has no token '<end>'"):
        tokens(tmp_path, tokenizer=sentencepiece_model, eos="<end>")


def test_a_hub_name_is_resolved_by_the_hub_s_own_client(tmp_path, tokenizer_json, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--small", "a" * 40
    write(repository / "refs/main", commit)
    write(repository / f"snapshots/{commit}/tokenizer.json", tokenizer_json.read_bytes())
    write(repository / f"snapshots/{commit}/config.json", '{"eos_token_id": 5}')
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    job = [write(tmp_path / "t.txt", "the cat"), "-o", tmp_path / "store", "--eos", "--no-bos"]
    job += ["--overwrite"]
    assert "tokens: 3 tokens" in command(*job, "--tokenizer", "someone/small").communicate()[0]
    message = command(*job, "--tokenizer", "someone/else").communicate()[1]
    assert "'someone/else' is not a file here, and could not be fetched" in message


@pytest.mark.parametrize("content", [b"", b"no model", b'{"model": 1}', b'{"a": '])
def test_a_file_that_is_no_tokeniser_is_named(tmp_path, content):
    with pytest.raises(ValueError, match=r"broken\.model cannot be loaded"):
        tokens(tmp_path, tokenizer=write(tmp_path / "broken.model", content))
    with pytest.raises(FileNotFoundError, match=r"no tokeniser at .*tokenizer\.json"):
        tokens(tmp_path, tokenizer="tokenizer.json")


@pytest.mark.parametrize("ends", [False, True])
def test_the_loss_mask_is_1_on_the_answer_and_its_eos(tmp_path, ends):
    chats = [("ab", "c"), ("", "de"), ("f", "")]
    path = write(tmp_path / "t.json", json.dumps([{"q": q, "a": a} for q, a in chats]))
    corpus = Corpus(path, prompt="q", answer="a", separator="\n")
    store = prepare(corpus, tmp_path / "store", tokenizer="bytes", bos=ends, eos=ends)
    for example, (question, answer) in zip(store, chats, strict=True):
        prompt, reply = [256] * ends + [*question.encode(), 10], [*answer.encode()] + [257] * ends
        assert example["tokens"].tolist() == prompt + reply
        assert example["loss_mask"].tolist() == [0] * len(prompt) + [1] * len(reply)
    assert (list(store.lengths), store.aligned) == (["tokens"], {"loss_mask": "tokens"})


def joined(tmp_path, tokenizer, records, eos=False, **options):
    corpus = Corpus(write_lines(tmp_path / "t.jsonl", records), **options)
    return prepare(corpus, tmp_path / "store", tokenizer=tokenizer, eos=eos, overwrite=True)


def test_a_prompt_and_its_answer_are_tokenised_as_one_text(tmp_path, byte_level):
    options = {"prompt": "q", "answer": "a", "separator": " "}
    store = joined(tmp_path, byte_level, [{"q": "Colour:", "a": "Blue sky"}], **options)
    whole = load_tokeniser(byte_level).encode(["Colour: Blue sky"])
    assert store[0]["tokens"].tolist() == whole.values.tolist()
    assert marked(store[0], byte_level) == "Colour:« Blue sky»"


def test_sentencepiece_puts_no_space_before_an_answer(tmp_path, sentencepiece_model):
    own = sentencepiece.SentencePieceProcessor(str(sentencepiece_model))
    for separator, prompt_ids in [("\n", own.encode("the cat")), ("=", own.encode("the cat="))]:
        options = {"prompt": "q", "answer": "a", "separator": separator}
        example = joined(tmp_path, sentencepiece_model, [{"q": "the cat", "a": "sat"}], **options)[
            0
        ]
        assert example["tokens"].tolist() == own.encode(f"the cat{separator}sat")
        assert own.decode(example["tokens"][example["loss_mask"] == 1].tolist()) == "sat"
        assert example["tokens"][: len(prompt_ids)].tolist() == prompt_ids
        assert not example["loss_mask"][: len(prompt_ids)].any()


def test_spans_are_the_same_with_and_without_the_library_s_offsets(byte_level):
    tokeniser, dice = load_tokeniser(byte_level), random.Random(0)
    parts = [" ", "\n", "Blue", "Hi", ".", ":", "é", "中", "<|end|>"]
    texts, expected = [], []
    for _ in range(500):
        pieces = ["".join(dice.choices(parts, k=dice.randrange(4))) for _ in range(5)]
        cuts = [len("".join(pieces[:n])) for n in range(1, 5)]
        texts.append(MaskedText.of("".join(pieces), [(cuts[0], cuts[1]), (cuts[2], cuts[3])]))
        # In this vocabulary, each character of a token's name stands for one byte.
        ids = tokeniser.encode([texts[-1]]).values.tolist()
        owners = [n for n, token in enumerate(ids) for _ in names_of(byte_level)[token]]
        cuts = [len(texts[-1][:cut].encode()) for cut in cuts]
        spans = [(a, b) for a, b in (cuts[:2], cuts[2:]) if a < b]
        expected.append([(owners[start], owners[stop - 1] + 1) for start, stop in spans])
    assert tokeniser.encode_spans(texts)[1] == expected
    assert Tokeniser.encode_spans(tokeniser, texts)[1] == expected


@cache
def names_of(folder):
    return list(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])


def test_several_prompts_are_joined_without_the_empty_ones(tmp_path):
    records = [{"i": "Add", "x": given, "o": "3"} for given in ("1 2", "", " ", None)]
    store = joined(tmp_path, "bytes", records, prompt=["i", "x"], answer="o", separator="\n")
    assert [marked(example, "bytes") for example in store] == ["Add\n1 2\n«3»", *["Add\n«3»"] * 3]
    with pytest.raises(ValueError, match="line 1: there is no field 'y'"):
        joined(tmp_path, "bytes", records, prompt=["i", "y"], answer="o")


def test_several_answers_give_a_feature_and_a_mask_each(tmp_path):
    records = [{"prompt": "1+1=", "chosen": "2", "rejected": "11"}]
    with pytest.raises(ValueError, match="--answer chosen --answer rejected"):
        joined(tmp_path, "bytes", records)
    store = joined(tmp_path, "bytes", records, True, prompt="prompt", answer=["chosen", "rejected"])
    assert store.aligned == {"chosen_loss_mask": "chosen", "rejected_loss_mask": "rejected"}
    assert marked(store[0], "bytes", "chosen", "chosen_loss_mask") == "1+1=«2<eos>»"
    assert marked(store[0], "bytes", "rejected", "rejected_loss_mask") == "1+1=«11<eos>»"


def test_empty_answers_are_counted_and_none_at_all_is_an_error(tmp_path, caplog):
    records = [{"q": "a", "a": ""}, {"q": "b", "a": " "}, {"q": "c", "a": "d"}]
    assert len(joined(tmp_path, "bytes", records, prompt="q", answer="a", separator="")) == 3
    assert "no answer or assistant turn" in caplog.text and "there are 2" in caplog.text
    with pytest.raises(ValueError, match="None of the 2 examples has an answer"):
        joined(tmp_path, "bytes", records[:2], prompt="q", answer="a")


@pytest.mark.parametrize(
    ("bos", "eos", "expected"),
    [
        (True, True, ["<s>a</s>"] * 4 + ["<s></s>"] * 2),
        ("<s>", "<s>", ["<s>a<s>", "<s>a<s>", "<s>a</s><s>", "<s>a</s><s>", "<s><s>", "<s><s>"]),
        (False, "a", ["aa", "<s>aa", "a</s>a", "<s>a</s>a", "<s>a", "a"]),
    ],
)
def test_a_special_token_that_the_text_has_is_not_added_again(
    tmp_path, byte_level, bos, eos, expected
):
    path = write(tmp_path / "t.txt", "a\n<s>a\na</s>\n<s>a</s>\n<s>\n\n")
    store = prepare(path, tmp_path / "store", tokenizer=byte_level, bos=bos, eos=eos)
    decode = load_tokeniser(byte_level).decode
    assert [decode(example["tokens"].tolist()) for example in store] == expected


def test_sentencepiece_refuses_ends_that_most_texts_spell(tmp_path, sentencepiece_model, caplog):
    path = write(tmp_path / "all.txt", "the cat</s>\na cat</s>\na")
    with pytest.raises(ValueError, match=r"'the cat</s>' start or end with.*tokenizer.json"):
        prepare(path, tmp_path / "store", tokenizer=sentencepiece_model, bos=False, eos=False)
    path = write(tmp_path / "t.txt", "the cat</s>\na cat\na")
    prepare(path, tmp_path / "store", tokenizer=sentencepiece_model, eos=True)
    assert "'the cat</s>' start or end with </s>" in caplog.text
