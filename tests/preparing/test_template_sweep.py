"""Every template that TRL ships takes each kind of conversation rightly, or cannot express it.

The judge shares no code with `prepare`. It renders with `transformers`, from messages that are
written out here, and knows the words of each turn and the tokens that stop a model.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path

import pytest

from agnoload.preparing import Corpus, prepare
from tests.preparing.templates import trained, turns
from tests.preparing.texts import write, write_lines

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
BAR = "\uff5c"
TOKEN = rf"<[|{BAR}][^\s<>]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{{3,}}\]|</?(?:think|tool_call)>"
STOPS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<|return|>", "<|call|>", "<|eot|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "</assistant>"),
    *("<|user|>", "<|observation|>", "<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>"),
    f"<{BAR}end▁of▁sentence{BAR}>",
)
REFUSAL = r"line 1: the chat template (leaves out the \w+|fails)"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": SCHEMA}}
    for name, about in [("rain", "Tool1"), ("wind", "Tool2")]
]
# Each turn is its role, its word, and any reasoning. Calls have their word as an argument.
CASES = {
    "plain": "user:Ask1 assistant:Say1",
    "multi-turn": "system:Rule1 user:Ask1 assistant:Say1 user:Ask2 assistant:Say2",
    "reasoning": "user:Ask1 assistant:Say1:Why1 user:Ask2 assistant:Say2:Why2",
    "tool": "user:Ask1 rain:City1 tool:Got1 assistant:Say1",
    "agent": "user:Ask1 rain:City1:Why1 tool:Got1 wind:City2:Why2 tool:Got2 assistant:Say1:Why3 "
    "user:Ask2 assistant:Say2",
}


def record_of(case):
    """The conversation as OpenAI's files hold it."""
    messages = []
    for role, word, *why in (turn.split(":") for turn in CASES[case].split()):
        turn, number = {"role": role, "content": word}, f"call0000{word[-1]}"
        if role in ("rain", "wind"):
            function = {"name": role, "arguments": json.dumps({"city": word})}
            call = {"id": number, "type": "function", "function": function}
            turn = {"role": "assistant", "content": None, "tool_calls": [call]}
        elif role == "tool":
            turn["tool_call_id"] = number
        messages.append(turn | ({"reasoning_content": why[0]} if why else {}))
    return {"messages": messages, "tools": TOOLS if "rain" in CASES[case] else None}


def ways_to_write(case, source):
    """The messages and the variables that a careful person might try on `apply_chat_template`."""
    record, thinks, calls = record_of(case), "Why" in CASES[case], "rain" in CASES[case]
    reasonings = ["key", "switch", "tags"][: 1 + thinks * (1 + ("</think>" in source))]
    for parts, reasoning, empty, decode in product(
        [False, True], reasonings, [None, ""][: 1 + calls], [json.loads, str][: 1 + calls]
    ):
        messages = json.loads(json.dumps(record["messages"]))
        for turn in messages:
            turn["content"] = turn["content"] or empty
            if (why := turn.pop("reasoning_content", None)) and reasoning == "tags":
                turn["content"] = f"<think>\n{why}\n</think>\n\n{turn['content'] or ''}"
            elif why:
                turn |= {"reasoning_content": why, "thinking": why, "reasoning": why}
            if parts and turn["content"] is not None:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            for call in turn.get("tool_calls", []):
                call["function"]["arguments"] = decode(call["function"]["arguments"])
        switch = {"enable_thinking": True, "thinking": True} if reasoning == "switch" else {}
        yield messages, {"tools": record["tools"], "chat_template": source, **switch}


def says_all(text, case):
    """Whether a text has each word once and no garbled JSON. Earlier reasoning may be gone."""
    counts = Counter(re.findall(r"[A-Z][a-z]+\d", text))
    last = CASES[case].split()[-1]
    needed = re.findall(r"(?:Ask|Say|Rule|City|Got)\d", CASES[case]) + re.findall(r"Why\d", last)
    needed += ["Tool1", "Tool2"] * ("rain" in CASES[case])
    is_garbled = re.search(r"""\\"city|'(city|type)':|None|</think>\s*<think>\s*Why""", text)
    return all(counts[word] == 1 for word in needed) and not is_garbled


def good_renderings(judge, case, source):
    for messages, options in ways_to_write(case, source):
        with suppress(Exception):
            text = judge.apply_chat_template(messages, tokenize=False, **options)
            if says_all(text, case):
                yield text, messages, options


def check(judge, example, case, name):
    tokens = judge.convert_ids_to_tokens(example["tokens"].tolist())
    tokens = [token.replace("Ġ", " ").replace("Ċ", "\n") for token in tokens]
    text = judge.decode(example["tokens"].tolist())
    same = (each for each in good_renderings(judge, case, SOURCES[name]) if each[0] == text)
    _, messages, options = next(same)
    runs = groupby(zip(example["loss_mask"], tokens, strict=True), lambda pair: pair[0])
    runs = [[token for _, token in run] for _, run in runs]
    words = [turn.split(":") for turn in CASES[case].split()]
    answers = [n for n, turn in enumerate(messages) if turn["role"] == "assistant"]
    for index, before, taught in zip(answers, runs[::2], runs[1::2], strict=False):
        said, own = "".join(taught), [word for word in words[index][1:] if word in text]
        assert sorted(re.findall(r"[A-Z][a-z]+\d", said)) == sorted(own)
        # GLM stops at the next speaker's token, so nothing ends its last answer.
        assert taught[-1] in STOPS or (name.startswith("glm") and text.endswith(said))
        assert not re.search("(user|system|tool)[\n:]", said)
        # The turn starts where the generation prompt ends, or where the text parts from that.
        asked = judge.apply_chat_template(
            messages[:index], tokenize=False, add_generation_prompt=True, **options
        )
        word = words[index - 1][1]
        prompt, header = asked.partition(word)[2], "".join(before).partition(word)[2]
        assert prompt.startswith(header) and not prompt.startswith(header + taught[0])
    assert len(runs) // 2 == len(answers)


@pytest.fixture(scope="module")
def model(tmp_path_factory, byte_level):
    """A tokeniser of single bytes, with the special tokens of all the templates."""
    spec = json.loads((byte_level / "tokenizer.json").read_text())
    special = sorted({"<s>", *STOPS, *re.findall(TOKEN, "".join(SOURCES.values()))})
    tokens = [*special, *(token for token in spec["model"]["vocab"] if len(token) == 1)]
    spec["model"] |= {"vocab": {token: n for n, token in enumerate(tokens)}, "merges": []}
    like = spec["added_tokens"][0]
    spec["added_tokens"] = [like | {"id": n, "content": token} for n, token in enumerate(special)]
    folder = tmp_path_factory.mktemp("model")
    write(folder / "tokenizer_config.json", json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return write(folder / "tokenizer.json", json.dumps(spec)).parent


def test_each_case_is_right_or_beyond_the_template(tmp_path, model, subtests):
    from transformers import PreTrainedTokenizerFast

    def run(name, cases):
        path = write_lines(tmp_path / "t.jsonl", map(record_of, cases))
        corpus = Corpus(path, chat="messages", chat_template=FOLDER / f"{name}.jinja")
        return prepare(corpus, tmp_path / name, tokenizer=model, eos=False, progress=False)

    judge, taken = PreTrainedTokenizerFast.from_pretrained(model), {}
    reasons = Counter()
    for name, source in SOURCES.items():
        with subtests.test(name):
            taken[name] = [c for c in CASES if next(good_renderings(judge, c, source), None)]
            for case in CASES.keys() - taken[name]:
                with pytest.raises(ValueError, match=REFUSAL) as error:
                    run(name, [case])
                reasons[case, re.search(REFUSAL, str(error.value))[1]] += 1
            for case, example in zip(taken[name], run(name, taken[name]), strict=True):
                check(judge, example, case, name)
    counts = Counter(case for cases in taken.values() for case in cases)
    print(f"Of {len(SOURCES)} templates, these many take each case: {dict(counts)}")
    print(f"The rest are refused since the template: {sorted(reasons.items())}")
    assert counts["plain"] == len(SOURCES) > 50
    assert all("agent" in taken[name] for name in ("qwen3", "llama3_1", "gptoss"))


def trained_under(name, messages, tmp_path, model, tools=None):
    path = write_lines(tmp_path / "t.jsonl", [{"messages": messages, "tools": tools}])
    corpus = Corpus(path, chat="messages", chat_template=FOLDER / f"{name}.jinja")
    return trained(prepare(corpus, tmp_path / "store", tokenizer=model, eos=False)[0], model)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseekv4_1_flash", f"</think>{STOPS[-1]}"),
        ("glm5_1", "</think><|user|>"),
        ("glm4moe", "\n<think></think><|user|>"),
        ("laguna", "\n</assistant>"),
    ],
)
def test_a_blank_answer_teaches_its_stop(tmp_path, model, name, expected):
    said = turns(*["u:Go", "a:"] * 4, "u:Go", "a:Done")
    assert trained_under(name, said, tmp_path, model)[:-1] == [expected] * 4


def test_a_template_that_compares_its_turns_takes_many_that_are_equal(tmp_path, model):
    said = turns(*["u:Go", "a:" + "Yes " * 20] * 50)
    found = trained_under("mistral_nemo", said, tmp_path, model, TOOLS)
    assert found == ["Yes " * 20 + "</s>"] * 50


def test_a_greeting_is_trained_on_as_any_answer_is(tmp_path, model):
    found = trained_under("gptoss", turns("a:Hi", "u:Go", "a:Hi", "u:Go"), tmp_path, model)
    assert found == ["<|channel|>final<|message|>Hi<|end|>"] * 2
