"""Small chat templates, each with one of the habits that real ones have, and conversations."""

from tests.preparing.texts import marked

PROMPT = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
CALLS = "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"


def each_turn(body, before="", after=PROMPT):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


PLAIN = each_turn("<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n")
TEMPLATES = {
    "plain": PLAIN,
    "tools": each_turn(
        "<|turn|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|end|>\n",
        before="{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}",
    ),
    "trims": each_turn("<|turn|>{{ m.role }}\n{{ m.content | trim }}<|end|>", "{{ bos_token }}"),
    "no generation prompt": each_turn(
        "<|turn|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|end|>\n", after=""
    ),
    "closes the text": each_turn(
        "<|turn|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|end|>\n",
        after="{% if add_generation_prompt %}<|turn|>assistant\n{% else %}</s>{% endif %}",
    ),
    "prompts for thought": each_turn(
        "<|turn|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|end|>",
        after="{% if add_generation_prompt %}<|turn|>assistant\n<think>{% endif %}",
    ),
    "another last token": each_turn(
        "<|turn|>{{ m.role }}\n{{ m.content }}"
        + CALLS
        + "{{ '<|last|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    ),
    "two closing tokens": each_turn("<|turn|>{{ m.role }}\n{{ m.content }}<|end|></s>\n"),
    "generation blocks": each_turn(
        "<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        + CALLS
        + "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|end|>\n"
    ),
    "no special tokens": each_turn("{{ m.role }}: {{ m.content }}\n", after=""),
    "system goes to the last question": each_turn(
        "{% if m.role == 'user' %}[{% if loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}]{% elif m.role == 'assistant' %} {{ m.content }}"
        + CALLS
        + " {{ eos_token }}{% endif %}",
        after="",
    ),
    "forgets old thoughts": each_turn(
        "<|turn|>{{ m.role }}\n{% if loop.last and m.reasoning_content %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>\n"
    ),
}


def turns(*pairs):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[pair[0]], "content": pair[2:]} for pair in pairs]


CHAT = turns("s:Be brief.", "u:Hi", "a:Hi", "u:Sky?", "a:Blue.")
CALL = {"type": "function", "function": {"name": "sky", "arguments": {"at": "é<"}}}
CALL_TEXT = '<call>{"name": "sky", "arguments": {"at": "é<"}}</call>'


def trained(example, tokenizer, *names):
    return [part.partition("»")[0] for part in marked(example, tokenizer, *names).split("«")[1:]]
