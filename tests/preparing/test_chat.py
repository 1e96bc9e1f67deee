"""Conversations get the tokens of `apply_chat_template`, and loss on the assistant's turns."""

import csv
import json
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agnoload import open_source
from agnoload.preparing import Corpus, prepare, prepare_on_beam
from tests.commands import main
from tests.preparing.templates import CALL, CALL_TEXT, CHAT, PLAIN, TEMPLATES, trained, turns
from tests.preparing.texts import marked, write, write_lines
from tests.sources.writers import plain

CHAT_TEXT = (
    "<|turn|>system\nBe brief.<|end|>\n<|turn|>user\nHi<|end|>\n<|turn|>assistant\n«Hi<|end|>»\n"
    "<|turn|>user\nSky?<|end|>\n<|turn|>assistant\n«Blue.<|end|>»\n"
)
WITH_CALL = [
    *turns("u:Sky?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    *turns("t:blue", "a:Blue."),
]


@pytest.fixture(scope="module")
def reference(byte_level):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(byte_level)


@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_are_those_of_apply_chat_template(chats, reference, name):
    odd = turns("s:", "u: a <|end|> {{ 1 }}\r\n", "a:  Blue 中\n\n", "u:\ufdd0", "a:")
    records = [{"messages": CHAT}, {"messages": odd[:3]}, {"messages": CHAT[:2]}]
    if "tool_calls" in TEMPLATES[name] and "system" not in name:
        tools = [CALL] if name == "tools" else None
        records += [{"messages": WITH_CALL, "tools": tools}, {"messages": odd}]
    for example, record in zip(chats(records, TEMPLATES[name]), records, strict=True):
        expected = reference.apply_chat_template(
            record["messages"], tools=record.get("tools"), chat_template=TEMPLATES[name]
        )
        assert example["tokens"].tolist() == expected["input_ids"]


ENDINGS = {
    "another last token": ["Hi<|end|>", "Blue.<|last|>"],
    "two closing tokens": ["Hi<|end|></s>", "Blue.<|end|></s>"],
    "no special tokens": [" Hi\n", " Blue.\n"],
    "system goes to the last question": [" Hi </s>", " Blue. </s>"],
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_mask_covers_each_answer_and_its_end(chats, byte_level, name):
    expected = ENDINGS.get(name, ["Hi<|end|>", "Blue.<|end|>"])
    assert trained(chats([{"messages": CHAT}], TEMPLATES[name])[0], byte_level) == expected
    last = chats([{"messages": CHAT}], TEMPLATES[name], last_turn=True)[0]
    assert trained(last, byte_level) == expected[1:]


@pytest.mark.parametrize(
    "name",
    [
        "tools",
        "no generation prompt",
        "closes the text",
        "prompts for thought",
        "generation blocks",
        "another last token",
    ],
)
def test_tool_calls_are_trained_on_and_their_results_are_not(chats, byte_level, name):
    example = chats([{"messages": WITH_CALL}], TEMPLATES[name])[0]
    last = ENDINGS.get(name, ["Blue.<|end|>"])[-1]
    assert trained(example, byte_level) == [f"{CALL_TEXT}<|end|>", last]


def test_a_template_that_rewrites_earlier_turns_is_followed(chats, byte_level):
    inline = turns("u:Hi", "a:<think>greet</think>Hi", "u:Sky?", "a:<think>look</think>Blue.")
    apart = [
        {**turn, "reasoning": "look"} if turn["role"] == "assistant" else turn for turn in CHAT
    ]
    store = chats([{"messages": inline}, {"messages": apart}], TEMPLATES["forgets old thoughts"])
    for example in store:
        assert trained(example, byte_level) == ["Hi<|end|>", "<think>look</think>Blue.<|end|>"]


def test_any_number_of_turns_takes_few_renderings(chats, byte_level):
    example = chats([{"messages": turns("u:a", "a:b") * 2000}])[0]
    assert trained(example, byte_level) == ["b<|end|>"] * 2000


def test_a_long_trace_is_masked_though_its_template_sorts_the_arguments(chats, byte_level):
    each = "{% for k, v in call.function.arguments | dictsort %}{{ k }}={{ v }};{% endfor %}"
    template = TEMPLATES["tools"].replace(
        "call.function | tojson }}", "call.function.name }}" + each
    )
    said = turns("u:Go")
    for n in range(300):
        call = {"name": "f", "arguments": {"a-b": "x", "a": n}}
        said += [{"role": "assistant", "tool_calls": [call]}, *turns(f"t:The result is {n}.")]
    expected = [f"<call>fa={n};a-b=x;</call><|end|>" for n in range(300)]
    assert trained(chats([said], template)[0], byte_level) == expected


def test_every_way_to_save_a_conversation_gives_the_same_example(chats, tmp_path, byte_level):
    speakers = {"system": "system", "user": "Human", "assistant": "gpt"}
    share_gpt = [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in CHAT]
    parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]
    records = [
        {"messages": CHAT},
        {"messages": share_gpt},
        {"messages": share_gpt[1:], "system": "Be brief."},
        {"messages": parts},
        {"messages": json.dumps(CHAT)},
        {"messages": {key: [turn[key] for turn in CHAT] for key in ("role", "content")}},
    ]
    assert [marked(example, byte_level) for example in chats(records)] == [CHAT_TEXT] * 6
    with open(tmp_path / "t.csv", "w", newline="") as file:
        csv.writer(file).writerows([["System", "messages"], ["Be brief.", json.dumps(CHAT[1:])]])
    assert marked(chats(tmp_path / "t.csv")[0], byte_level) == CHAT_TEXT


def test_parquet_and_saved_data_sets_give_what_json_gives(chats, tmp_path):
    from datasets import Dataset

    other = {"type": "function", "function": {"name": "sea", "arguments": {"depth": 3}}}
    second = [WITH_CALL[0], {**WITH_CALL[1], "tool_calls": [other]}]
    records = [{"messages": WITH_CALL, "tools": json.dumps([CALL])}, {"messages": second}]
    expected = plain(chats(records, TEMPLATES["tools"]))
    table = pa.Table.from_pylist(records)
    pq.write_table(table, tmp_path / "t.parquet")
    Dataset(table).save_to_disk(tmp_path / "saved")
    for path in (tmp_path / "t.parquet", tmp_path / "saved"):
        assert plain(chats(path, TEMPLATES["tools"])) == expected


def test_share_gpt_s_function_calls_and_weights_are_understood(chats, byte_level):
    said = [("human", "Sky?"), ("function_call", json.dumps(CALL["function"]))]
    said += [("observation", "blue"), ("gpt", "Blue.")]
    unwanted = [*CHAT[:2], {**CHAT[2], "weight": 0}, *CHAT[3:]]
    records = [{"messages": [{"from": a, "value": b} for a, b in said]}, {"messages": unwanted}]
    first, second = chats(records, TEMPLATES["tools"])
    assert trained(first, byte_level) == [f"{CALL_TEXT}<|end|>", "Blue.<|end|>"]
    assert trained(second, byte_level) == ["Blue.<|end|>"]


GOOD, BAD = turns("a:Blue."), turns("a:Red.")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": CHAT[:4], "chosen": GOOD, "rejected": BAD},
        {"prompt": CHAT[:4], "chosen": "Blue.", "rejected": "Red."},
        {"chosen": CHAT[:4] + GOOD, "rejected": CHAT[:4] + BAD},
        {"prompt": "Sky?", "chosen": CHAT[:4] + GOOD, "rejected": CHAT[:4] + BAD},
        {"conversations": CHAT[:4], "chosen": GOOD[0], "rejected": BAD[0]},
    ],
    ids=["turns", "texts", "no prompt", "repeated prompt", "lone turns"],
)
def test_the_advice_for_a_preference_file_gives_two_masked_features(
    tmp_path, byte_level, capsys, record
):
    job = ["prepare", str(write_lines(tmp_path / "t.jsonl", [record])), "-o", str(tmp_path / "s")]
    job += ["--tokenizer", str(byte_level)]
    assert main(job) == 1
    flags = shlex.split(capsys.readouterr().err.partition("Prepare them with")[2].rstrip(".\n"))
    assert main([*job, *flags, "--chat-template", str(write(tmp_path / "t.jinja", PLAIN))]) == 0
    store = open_source(tmp_path / "s")
    assert store.loss_masks == {"chosen_loss_mask": "chosen", "rejected_loss_mask": "rejected"}
    start = CHAT_TEXT.replace("«Hi<|end|>»", "Hi<|end|>").partition("«")[0]
    for name, answer in [("chosen", "Blue."), ("rejected", "Red.")]:
        text = marked(store[0], byte_level, name, f"{name}_loss_mask")
        assert text == f"{start}«{answer}<|end|>»\n"


def test_plain_fields_can_go_through_a_template(chats, byte_level):
    records = [{"system": "Be brief.", "task": "Name", "about": "the sky", "output": "Blue."}]
    example = chats(records, chat="output", prompt=["task", "about"], separator=" ")[0]
    assert marked(example, byte_level) == (
        "<|turn|>system\nBe brief.<|end|>\n<|turn|>user\nName the sky<|end|>\n"
        "<|turn|>assistant\n«Blue.<|end|>»\n"
    )
    completion = [{"prompt": CHAT[:4], "completion": GOOD}]
    assert trained(chats(completion, chat="completion")[0], byte_level) == ["Blue.<|end|>"]


def test_an_added_eos_carries_loss_only_straight_after_an_answer(chats, byte_level):
    for name, end in [("plain", "«Blue.<|end|>»\n</s>"), ("trims", "«Blue.<|end|></s>»")]:
        example = chats([{"messages": CHAT}], TEMPLATES[name], eos=True)[0]
        assert marked(example, byte_level).endswith(end)


def test_conversations_with_no_assistant_turn_are_kept_and_counted(chats, caplog):
    store = chats([{"messages": CHAT[:2]}, {"messages": []}, {"messages": CHAT}])
    assert [bool(example["loss_mask"].any()) for example in store] == [False, False, True]
    assert "assistant turn to train on are kept" in caplog.text and "there are 2" in caplog.text
    with pytest.raises(ValueError, match="None of the 1 examples"):
        chats([{"messages": CHAT[:2]}])


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ([{"role": "narrator", "content": "a"}], PLAIN, "turn 1 .*unknown role 'narrator'"),
        ([*CHAT, {"role": "assistant"}], PLAIN, "turn 6 .*should have a 'role' and a 'content'"),
        ([{"role": "user", "content": [{"type": "image"}]}], PLAIN, "only text can be tokenised"),
        (["Hi", "Hello"], PLAIN, "turn 1 of 'messages' is 'Hi'"),
        (None, PLAIN, "'messages' is null, not a list of turns"),
        (turns("u:a", "a:\ud83d"), PLAIN, "surrogates not allowed"),
        (WITH_CALL, PLAIN, "leaves out the tool_calls of turn 2"),
        (
            CHAT[2:],
            "{{ raise_exception('Ask') if messages[0].role == 'assistant' }}" + PLAIN,
            "Ask",
        ),
    ],
    ids=range(8),
)
def test_a_bad_conversation_is_named_with_its_line(chats, tmp_path, messages, template, message):
    with pytest.raises(ValueError, match=f"t.jsonl, line 2: .*{message}"):
        chats([{"messages": CHAT}, {"messages": messages}], template)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{% for m in messages %}", "not valid Jinja, at its line 2"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("", "holds no template"),
        ("Just words", "leaves out the content of turn 1"),
    ],
)
def test_a_bad_template_is_refused(chats, template, message):
    with pytest.raises(ValueError, match=message):
        chats([{"messages": CHAT}], template)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", PLAIN),
        ("chat_template.json", json.dumps({"chat_template": PLAIN})),
        ("tokenizer_config.json", json.dumps({"chat_template": PLAIN})),
        (
            "tokenizer_config.json",
            json.dumps({"chat_template": [{"name": "default", "template": PLAIN}]}),
        ),
    ],
    ids=range(4),
)
def test_the_tokeniser_s_own_template_is_found(tmp_path, byte_level, name, content):
    folder = shutil.copytree(byte_level, tmp_path / "model")
    write(folder / name, content)
    corpus = Corpus(write_lines(tmp_path / "t.jsonl", [{"messages": CHAT}]), chat="messages")
    store = prepare(corpus, tmp_path / "store", tokenizer=folder)
    assert marked(store[0], byte_level) == CHAT_TEXT
    assert store.loss_masks == {"loss_mask": "tokens"}


def test_a_tokeniser_that_cannot_render_the_template_is_refused(tmp_path, sentencepiece_model):
    path = write_lines(tmp_path / "t.jsonl", [{"messages": CHAT}])
    template = write(tmp_path / "t.jinja", TEMPLATES["trims"])
    corpus = Corpus(path, chat="messages", chat_template=template)
    for tokenizer, message in [
        (sentencepiece_model, "tokenizer.json"),
        ("bytes", "uses bos_token"),
    ]:
        with pytest.raises(ValueError, match=message):
            prepare(corpus, tmp_path / "store", tokenizer=tokenizer)


def test_the_advice_for_a_token_that_only_the_config_has_works(tmp_path, byte_level, reference):
    folder = shutil.copytree(byte_level, tmp_path / "model")
    config = {"bos_token": "<new>", "chat_template": TEMPLATES["trims"]}
    write(folder / "tokenizer_config.json", json.dumps(config))
    corpus = Corpus(write_lines(tmp_path / "t.jsonl", [{"messages": CHAT}]), chat="messages")
    with pytest.raises(ValueError, match=r"uses '<new>'.*save_pretrained"):
        prepare(corpus, tmp_path / "store", tokenizer=folder)
    loaded = type(reference).from_pretrained(folder)
    loaded.save_pretrained(folder)
    example = prepare(corpus, tmp_path / "store", tokenizer=folder)[0]
    assert example["tokens"].tolist() == loaded.apply_chat_template(CHAT)["input_ids"]


def test_other_ways_to_read_a_conversation_point_to_chat(tmp_path):
    path = write_lines(tmp_path / "t.jsonl", [{"messages": CHAT, "id": "a"}])
    for options in ({}, {"text": "messages"}):
        with pytest.raises(ValueError, match="--chat messages") as caught:
            prepare(Corpus(path, **options), tmp_path / "store", tokenizer="bytes")
        assert "--answer" not in str(caught.value)


def test_beam_gives_the_local_store_and_the_same_count(chats, tmp_path, byte_level, caplog):
    records = [{"messages": CHAT}, {"messages": WITH_CALL}, {"messages": CHAT[:2]}] * 5
    here = chats(records, TEMPLATES["tools"])
    caplog.clear()
    corpus = Corpus(tmp_path / "t.jsonl", chat="messages", chat_template=tmp_path / "t.jinja")
    prepare_on_beam(corpus, tmp_path / "beam", tokenizer=byte_level, shard_bytes=200)
    assert plain(open_source(tmp_path / "beam")) == plain(here)
    assert open_source(tmp_path / "beam").loss_masks == {"loss_mask": "tokens"}
    assert "there are 5" in caplog.text


def test_answers_without_their_question_are_refused_and_the_advice_works(chats, byte_level):
    record = {"conversations": CHAT[1:2], "chosen": CHAT[2], "rejected": CHAT[4]}
    with pytest.raises(ValueError, match=r"only the assistant's turns.*--prompt conversations"):
        chats([record], chat=["chosen", "rejected"])
    example = chats([record], chat=["chosen", "rejected"], prompt="conversations")[0]
    assert marked(example, byte_level, "rejected", "rejected_loss_mask") == (
        "<|turn|>user\nHi<|end|>\n<|turn|>assistant\n«Blue.<|end|>»\n"
    )


def test_turns_named_as_prompt_and_answer_lead_to_the_field_of_the_answer(tmp_path):
    path = write_lines(tmp_path / "t.jsonl", [{"prompt": CHAT[:2], "completion": CHAT[2:3]}])
    with pytest.raises(ValueError, match="with --chat completion instead"):
        prepare(
            Corpus(path, prompt="prompt", answer="completion"), tmp_path / "s", tokenizer="bytes"
        )


def test_a_line_may_be_the_list_of_turns_itself(chats, tmp_path, byte_level):
    path = write_lines(tmp_path / "bare.jsonl", [CHAT, CHAT])
    assert [marked(example, byte_level) for example in chats(path)] == [CHAT_TEXT] * 2


def test_a_second_eos_is_refused(chats):
    with pytest.raises(ValueError, match="--eos adds a second"):
        chats([{"messages": CHAT}], eos="<|end|>")


def test_prompts_that_run_together_are_refused(chats):
    records = [{"task": "Add", "input": "1 2", "output": "3"}]
    with pytest.raises(ValueError, match="nothing stands after a prompt, as in 'Add1 2'"):
        chats(records, chat="output", prompt=["task", "input"])
