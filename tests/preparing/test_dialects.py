"""Calls, reasoning, weights and labels reach the store from any file, or are refused."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import agnoload as ag
from agnoload.preparing import Corpus, prepare
from agnoload.preparing.inputs import files
from tests.preparing.templates import (
    CALL,
    CALL_TEXT,
    CALLS,
    CHAT,
    PLAIN,
    TEMPLATES,
    each_turn,
    trained,
    turns,
)
from tests.preparing.texts import marked, write, write_lines

THOUGHT = "{% if m.thinking %}({{ m.thinking }}){% endif %}"
TOOLS = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
AGENT = each_turn(
    "<|turn|>{{ m.role }}\n" + THOUGHT + "{{ '' + m.content }}" + CALLS + "<|end|>\n", TOOLS
)
CUTS = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
ASK, FUNCTION = turns("u:Sky?")[0], CALL["function"]
AS_TEXT = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}


def bot(content=None, **keys):
    return {"role": "assistant", "content": content, **keys}


def text(words, **keys):
    return {"type": "text", "text": words, **keys}


def test_every_dialect_of_an_agent_s_trace_gives_the_same_example(chats, byte_level):
    result = {"role": "tool", "content": "blue"}
    use = {"type": "tool_use", "id": "a", "name": "sky", "input": FUNCTION["arguments"]}
    twice = AS_TEXT | {"arguments": json.dumps(AS_TEXT["arguments"])}
    steps = [
        [bot(tool_calls=[{"function": AS_TEXT}], reasoning_content="Look."), result],
        [bot(function_call=AS_TEXT, reasoning="Look."), {"role": "function", "content": "blue"}],
        [bot("<think>\nLook.\n</think>\n\n", tool_calls=json.dumps([FUNCTION])), result],
        [
            bot([{"type": "thinking", "thinking": "Look."}, use]),
            {"role": "user", "content": [{"type": "tool_result", "content": [text("blue")]}]},
        ],
        [
            bot(
                [
                    {"type": "reasoning", "value": "Look."},
                    {"type": "tool_call", "value": json.dumps(FUNCTION)},
                ]
            ),
            {"from": "observation", "value": "blue"},
        ],
        [bot("Look.</think>\n", tool_calls=[twice]), result | {"content": [text("blue", meta={})]}],
        [bot("<think>Look.</think>", thinking="Look.", tool_calls=[CALL]), result],
        [{"from": "function_call", "value": f"<think>Look.</think>{json.dumps(FUNCTION)}"}, result],
    ]
    sky = {"name": "sky"}
    tools = [{"tools": [{"function": sky}]}, {"functions": [sky]}, {"tools": json.dumps([sky])}] * 2
    tools += [{"tools": [sky | {"input_schema": {}}]}] * 2
    records = [
        {"messages": [ASK, *step, bot("Blue.")], **keys}
        for step, keys in zip(steps, tools, strict=False)
    ]
    assert [marked(example, byte_level) for example in chats(records, AGENT)] == [
        f"[sky]<|turn|>user\nSky?<|end|>\n<|turn|>assistant\n«(Look.){CALL_TEXT}<|end|>»\n"
        "<|turn|>tool\nblue<|end|>\n<|turn|>assistant\n«Blue.<|end|>»\n"
    ] * len(steps)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}", 0),
        (
            "{% for c in m.tool_calls %}{{ c.function.name ~ c.function.arguments }}{% endfor %}",
            0,
        ),
        ("{% if m.content is none %}" + CALLS + "{% endif %}", 1),
    ],
    ids=["needs text", "prints", "needs null"],
)
def test_a_call_is_handed_over_as_the_template_needs_it(chats, byte_level, body, expected):
    template = each_turn("<|turn|>{{ m.role }}\n{{ m.content or '' }}" + body + "<|end|>")
    [found] = trained(chats([[ASK, bot("", tool_calls=[CALL])]], template)[0], byte_level)
    assert found == ['sky{"at": "é<"}', CALL_TEXT][expected] + "<|end|>"


EACH_PART = "{% for p in m.content %}{{ p.text or '(' + p.thinking + ')' }}{% endfor %}"
SWITCHED = "{% if enable_thinking %}" + THOUGHT + "{% endif %}{{ m.content }}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (EACH_PART, "(Look.)Blue."),
        (SWITCHED, "(Look.)Blue."),
        ("{# </think> #}{{ m.content }}", "<think>\nLook.\n</think>\n\nBlue."),
    ],
    ids=["parts", "switch", "tags"],
)
def test_reasoning_is_handed_over_as_the_template_needs_it(chats, byte_level, body, expected):
    template = each_turn("<|turn|>{{ m.role }}\n" + body + "<|end|>")
    example = chats([[ASK, bot("Blue.", reasoning_content="Look.")]], template)[0]
    assert trained(example, byte_level) == [f"{expected}<|end|>"]


def test_reasoning_that_would_be_lost_is_refused_and_the_advice_works(chats, byte_level):
    thought = {"type": "reasoning", "text": "Look."}
    answers = [bot("A", thinking="Look."), bot("<think>Look.</think>A"), bot([thought, text("A")])]
    answers.append(bot("Look.</think>A"))
    for answer in answers:
        with pytest.raises(ValueError, match=r"reasoning of turn 2.*--ignore reasoning"):
            chats([[ASK, answer]], CUTS)
    store = chats([[ASK, answer] for answer in answers], CUTS, ignore="reasoning")
    assert [trained(example, byte_level) for example in store] == [["A<|end|>"]] * 4
    assert trained(chats([[ASK, answers[1]]])[0], byte_level) == ["<think>Look.</think>A<|end|>"]


def test_words_before_a_call_may_be_forgotten_only_as_reasoning_is(chats, byte_level):
    trace = [ASK, bot("Wait.", tool_calls=[CALL]), *turns("t:blue", "a:Blue.")]
    forgets = AGENT.replace("m.content", "m.content if loop.last or not m.tool_calls else ''")
    assert trained(chats([trace], forgets)[0], byte_level)[0] == f"{CALL_TEXT}<|end|>"
    with pytest.raises(ValueError, match="leaves out the content of turn 2"):
        chats([trace], forgets.replace("loop.last or", ""))


def calls_with(old, new):
    return TEMPLATES["tools"].replace(old, new)


NUMBERS = {"name": "add", "arguments": {"what": "x", "all": [1, 2]}}
ONLY_WHAT = "call.function.name ~ call.function.arguments.what"


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"messages": CHAT, "tools": [CALL]}, PLAIN, "leaves out the tools.*--ignore tools"),
        ({"messages": CHAT, "documents": [{"text": "a"}]}, PLAIN, "leaves out the documents"),
        (CHAT, PLAIN.replace("messages", "messages[1:]"), r"content of turn 1 \(system\)"),
        (CHAT, PLAIN.replace("m.content", "m.content[:12]"), "leaves out the content"),
        (CHAT, PLAIN.replace("m.content", "m.content * 2"), "repeats the content"),
        (
            [ASK, bot(tool_calls=[CALL, CALL])],
            calls_with("m.tool_calls", "(m.tool_calls or [])[:1]"),
            "leaves out the tool_calls of turn 2",
        ),
        (
            [ASK, bot(tool_calls=[NUMBERS])],
            calls_with("call.function | tojson", ONLY_WHAT),
            "leaves out the arguments of turn 2",
        ),
        ({"messages": CHAT, "system": "Be long."}, PLAIN, "not what the conversation's own"),
        ({"messages": CHAT, "lossMask": [1]}, PLAIN, "the record has the key 'lossMask'"),
        ({"messages": CHAT, "thinking": "Look."}, AGENT, "the record has the key 'thinking'"),
        ([ASK, bot("A", mask=True)], PLAIN + "the mask", "turn 2 .* 'mask'.*--ignore mask"),
        ([ASK, bot("A", thinking=["Look."])], AGENT, "turn 2 .* the key 'thinking'"),
        ([ASK, bot([text("A", loss=0)])], PLAIN, "a part of turn 2 .* the key 'loss'"),
        ([ASK, bot(tool_calls=[CALL | {"weight": 0}])], AGENT, "on one tool call"),
        ([ASK | {"train": True}, bot("A")], PLAIN, "only the assistant's turns can be trained"),
        ([ASK, bot("A", weight=-1)], PLAIN, "cannot be negative"),
        ([ASK, bot("A", weight=float("nan"))], PLAIN, "should be a number"),
        ({"messages": CHAT, "label": "maths"}, PLAIN, "should be a number.*--ignore label"),
        ([ASK, bot("A<|end|>\n")], PLAIN, r"turn 2 ends in <\|end\|>, and .* adds a second"),
        ([ASK, bot("<think>So far")], AGENT, "turn 2 .* was cut off"),
        ([ASK, bot("Use </think> here."), ASK, bot("A")], CUTS, "leaves out the content of turn 2"),
        ([ASK, bot("Look.", channel="analysis")], AGENT, "'channel' set to 'analysis'"),
        ([ASK, {"from": "function_call", "value": "sky(1)"}], AGENT, "no JSON object"),
        ([ASK, bot(tool_calls=[{"name": "a", "kwargs": {"b": 1}}])], AGENT, "under 'arguments'"),
        ([ASK, bot(tool_calls=[CALL | {"mask": True}])], AGENT, "a tool call .* the key 'mask'"),
        ([ASK, bot(tool_calls=[{"name": "a", "arguments": '{"b":'}])], AGENT, "JSON of turn 2"),
        (
            [ASK, {"role": "tool", "content": [{"type": "image", "source": "AA=="}]}, bot("A")],
            AGENT,
            "only text can be tokenised",
        ),
        (
            {"messages": CHAT, "tools": [{"name": "a", "parameters": {"b": {"description": "c"}}}]},
            AGENT,
            "leaves out the description .* JSON Schema",
        ),
    ],
    ids=range(28),
)
def test_what_would_be_lost_is_refused_with_its_line(chats, record, template, message):
    with pytest.raises(ValueError, match=f"t.jsonl, line 1: .*{message}"):
        chats([record], template)


def test_keys_that_are_ignored_or_that_the_template_uses_are_taken(chats, byte_level):
    template = "{{ reasoning_effort }}" + PLAIN.replace("<|end|>", "{{ m.tool_plan }}<|end|>")
    answer = bot("A", tool_plan="!", mask=True, weight=0)
    record = {"messages": [ASK, answer], "reasoning_effort": "low", "tools": [CALL], "id": 3}
    example = chats([record], template, ignore=["mask", "weight", "tools"])[0]
    assert marked(example, byte_level) == (
        "low<|turn|>user\nSky?<|end|>\n<|turn|>assistant\n«A!<|end|>»\n"
    )


def test_the_weights_of_record_turn_and_part_multiply_and_reach_a_batch(chats, monkeypatch):
    monkeypatch.setattr(files, "READ_BYTES", 300)
    parts = [text("a", weight=0), text("b", loss_weight=0.5), text("c")]
    said = [ASK | {"weight": 0}, bot("x", train=False), ASK, bot(parts, weight=0.5), ASK, bot("y")]
    store = chats([*[{"messages": CHAT}] * 9, {"messages": said, "weight": 2}])
    assert store[0]["loss_mask"].sum() == 7
    mask = store[9]["loss_mask"]
    assert mask[mask > 0].tolist() == [0.5, 1, 1, 2, 2]
    batches = ag.Batches(store, ag.bucket(store.lengths, max_tokens=1024))
    assert sum(batch["loss_mask"].sum() for batch in batches) == 9 * 7 + 6.5


def saved(path, records):
    if path.suffix == ".jsonl":
        write_lines(path, records)
    elif path.suffix == ".csv":
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([records[0], *(each.values() for each in records)])
    else:
        writer = pq.write_table if path.suffix == ".parquet" else feather.write_feather
        writer(pa.Table.from_pylist(records), path)
    return path


ALPACA = [
    {"instruction": "Hi", "output": "Hello", "history": [], "label": True, "weight": 0.25},
    {
        "instruction": "Sea?",
        "output": "Too",
        "history": [["Sky?", "Blue"]],
        "label": False,
        "weight": 1,
    },
]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrow"])
def test_history_labels_weights_and_unread_keys_are_seen_in_every_format(tmp_path, kind):
    def answers(records, **options):
        path = saved(tmp_path / f"t.{kind}", records)
        corpus = Corpus(path, prompt="instruction", answer="output", separator="\n", **options)
        return prepare(corpus, tmp_path / "store", tokenizer="bytes", eos=True, overwrite=True)

    store = answers(ALPACA)
    texts = ["Hi\n«Hello<eos>»", "Sky?\nBlue\nSea?\n«Too<eos>»"]
    assert [marked(example, "bytes") for example in store] == texts
    assert [example["loss_mask"].max() for example in store] == [0.25, 1]
    assert [example["label"] for example in store] == [True, False]
    assert store.fields["label"].dtype == np.bool_
    with pytest.raises(ValueError, match="the key 'train_detail'"):
        answers([record | {"train_detail": "x"} for record in ALPACA])
    with pytest.raises(ValueError, match=r"(line|row|record) \d: only some records have a 'label'"):
        answers([ALPACA[0], ALPACA[1] | {"label": None}])
    tagged = answers([record | {"kto_tag": record["label"], "label": None} for record in ALPACA])
    assert [example["label"] for example in tagged] == [True, False]
    plain = answers(ALPACA, ignore=["history", "label", "weight"])
    assert marked(plain[1], "bytes") == "Sea?\n«Too<eos>»"
    assert list(plain.fields) == ["tokens", "loss_mask"] and plain[0]["loss_mask"].max() == 1


def test_a_history_becomes_turns_under_a_template(chats, byte_level):
    options = {"prompt": "instruction", "chat": "output"}
    records = [ALPACA[1] | {"system": "Be brief.", "other": "No"}]
    assert marked(chats(records, **options)[0], byte_level) == (
        "<|turn|>system\nBe brief.<|end|>\n<|turn|>user\nSky?<|end|>\n<|turn|>assistant\n"
        "«Blue<|end|>»\n<|turn|>user\nSea?<|end|>\n<|turn|>assistant\n«Too<|end|>»\n"
    )
    assert trained(chats(records, last_turn=True, **options)[0], byte_level) == ["Too<|end|>"]
    pair = chats(records, prompt="instruction", chat=["output", "other"])[0]
    assert trained(pair, byte_level, "other", "other_loss_mask") == ["No<|end|>"]


def test_the_prompt_of_two_transcripts_is_what_they_share(chats, tmp_path, byte_level):
    start = "\n\nHuman: Hi\n\nAssistant: Hi\n\nHuman: Sky?\n\nAssistant:"
    records = [{"chosen": f"{start} Blue.", "rejected": f"{start} Black."}]
    names = "rejected", "rejected_loss_mask"
    assert marked(chats(records, chat=["chosen", "rejected"])[0], byte_level, *names) == (
        "<|turn|>user\nHi<|end|>\n<|turn|>assistant\nHi<|end|>\n"
        "<|turn|>user\nSky?<|end|>\n<|turn|>assistant\n«Black.<|end|>»\n"
    )
    corpus = Corpus(tmp_path / "t.jsonl", answer=["chosen", "rejected"])
    example = prepare(corpus, tmp_path / "texts", tokenizer="bytes", eos=True)[0]
    assert marked(example, "bytes", *names) == f"{start}« Black.<eos>»"


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_openai_s_preference_files_keep_their_tools(chats, tmp_path, byte_level, kind):
    asked = {"messages": [ASK], "tools": [{"function": {"name": "sky"}}]}
    record = {"input": asked, "good": [bot("Blue.")], "bad": [bot("Red.")]}
    path = saved(tmp_path / f"pairs.{kind}", [record])
    example = chats(path, AGENT, prompt="input.messages", chat=["good", "bad"])[0]
    assert marked(example, byte_level, "bad", "bad_loss_mask") == (
        "[sky]<|turn|>user\nSky?<|end|>\n<|turn|>assistant\n«Red.<|end|>»\n"
    )


@pytest.mark.parametrize("writer", [pq.write_table, feather.write_feather])
def test_columns_of_the_type_json_are_decoded_with_their_nulls(chats, tmp_path, byte_level, writer):
    def typed(*values):
        return pa.array(map(json.dumps, values), pa.json_())

    def listed(array):
        return pa.ListArray.from_arrays([0, len(array)], array)

    roles = pa.array(["user", "assistant"])
    said = pa.StructArray.from_arrays([roles, typed("Sky?", [text("Hi")])], ["role", "content"])
    table = pa.table({"messages": listed(said), "tools": listed(typed({"name": "a", "b": None}))})
    writer(table, tmp_path / "table")
    assert marked(chats(tmp_path / "table", TEMPLATES["tools"])[0], byte_level) == (
        '<|turn|>tools\n[{"name": "a", "b": null}]<|end|>\n'
        "<|turn|>user\nSky?<|end|>\n<|turn|>assistant\n«Hi<|end|>»\n"
    )


def test_a_template_that_leaves_an_answer_open_needs_a_choice(chats, byte_level):
    template = each_turn("<|turn|>{{ m.role }}\n{{ m.content }}")
    with pytest.raises(ValueError, match="no end token"):
        chats([CHAT], template, eos=None)
    assert trained(chats([CHAT], template, eos=True)[0], byte_level) == ["Hi<|turn|>", "Blue.</s>"]


def test_a_conversation_with_tools_gets_the_tokeniser_s_template_for_them(tmp_path, byte_level):
    write(tmp_path / "tokenizer.json", (byte_level / "tokenizer.json").read_bytes())
    write(tmp_path / "chat_template.jinja", PLAIN)
    write(tmp_path / "additional_chat_templates/tool_use.jinja", "!" + AGENT)
    records = [{"messages": CHAT}, {"messages": [ASK, bot(tool_calls=[CALL])], "tools": [CALL]}]
    corpus = Corpus(write_lines(tmp_path / "t.jsonl", records), chat="messages")
    plain, calling = prepare(corpus, tmp_path / "store", tokenizer=tmp_path / "tokenizer.json")
    assert marked(plain, byte_level).startswith("<|turn|>system")
    assert marked(calling, byte_level).startswith("![sky]")
    assert trained(calling, byte_level) == [f"{CALL_TEXT}<|end|>"]


def test_results_that_came_out_of_order_follow_their_calls(chats, byte_level):
    results = [{"role": "tool", "content": name, "tool_call_id": name} for name in "ba"]
    trace = [ASK, bot(tool_calls=[CALL | {"id": name} for name in "ab"]), *results, bot("A")]
    assert "tool\na<|end|>\n<|turn|>tool\nb<|end|>" in marked(chats([trace], AGENT)[0], byte_level)


def test_each_way_to_give_instructions_and_a_refusal_gives_the_same_example(chats, byte_level):
    template = each_turn("{% if m.role in ('system', 'user', 'assistant') %}{{ m.role }}:")
    template = template.replace(":{% endfor", ":{{ m.content }}<|end|>{% endif %}{% endfor")
    records = [
        {"messages": [{"role": "developer", "content": "Obey."}, ASK, bot(refusal="No.")]},
        {"messages": [ASK, bot([{"type": "refusal", "refusal": "No."}])], "system_prompt": "Obey."},
    ]
    store = chats(records, template.replace("<|turn|>assistant\n", "assistant:"))
    expected = "system:Obey.<|end|>user:Sky?<|end|>assistant:«No.<|end|>»"
    assert [marked(example, byte_level) for example in store] == [expected] * 2


def test_turns_in_a_cell_are_told_from_an_answer_that_is_json(chats, byte_level):
    asked, answer = [{"content": "{a}?", "role": "user"}], '[{"name": "Al", "role": "user"}]'
    records = [
        {"prompt": "{a}?", "completion": answer},
        {"prompt": json.dumps(asked), "completion": json.dumps(bot(answer))},
        {"prompt": repr(asked), "completion": repr([bot(answer)])},
        {"prompt": "\n\nHuman: {a}?\n\nAssistant:", "completion": f" {answer}"},
    ]
    store = chats(records, prompt="prompt", chat="completion")
    expected = f"<|turn|>user\n{{a}}?<|end|>\n<|turn|>assistant\n«{answer}<|end|>»\n"
    assert [marked(example, byte_level) for example in store] == [expected] * 4


def test_a_prompt_is_told_by_who_speaks_and_a_late_answer_needs_one_too(chats, byte_level):
    records = [
        {"prompt": CHAT[1:4], "completion": CHAT},
        {"prompt": turns("u:Go", "a:Go"), "completion": turns("u:Go", "a:Stop")},
    ]
    store = chats(records, prompt="prompt", chat="completion")
    assert trained(store[0], byte_level) == ["Blue.<|end|>"]
    assert marked(store[1], byte_level).count("Go") == 3
    with pytest.raises(ValueError, match="line 2: it has only the assistant's turns"):
        chats([CHAT, [bot("A")]])
