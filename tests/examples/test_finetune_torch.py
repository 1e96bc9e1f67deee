import json
import re
import sys

import pytest

from tests.examples.scripts import import_example

TEMPLATE = (
    "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def test_conversations_have_one_loss_packed_and_unpacked(tmp_path, monkeypatch, capsys):
    with open(tmp_path / "chats.jsonl", "w") as file:
        for n in range(12):
            turns = [{"role": "user", "content": "?" * n}, {"role": "assistant", "content": "yes"}]
            print(json.dumps({"messages": turns * (1 + n % 2)}), file=file)
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    sizes = ["--max-tokens=256", "--row-length=128", "--microbatches=2", "--width=16"]
    command = [
        "finetune_torch.py",
        "chats.jsonl",
        "--model=bytes",
        "--chat-template=template.jinja",
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command + sizes)
    import_example("finetune_torch").main()
    packed, unpacked, before, after = map(
        float, re.findall(r"loss (?:before|after).*: (\S+)", capsys.readouterr().out)
    )
    assert packed == pytest.approx(unpacked, abs=2e-5)
    assert after < 0.95 * before
