import json
import re
import sys

import pytest

from tests.examples.scripts import SMALL, STEPS, import_example, printed_losses, run


def test_keras_learns_from_batches_of_several_shapes(files):
    output = run("train_keras.py", *files, *SMALL)
    losses = printed_losses(output)
    assert "in 2 shapes" in output
    assert losses[STEPS - 1] < 0.9 * losses[0]


def test_keras_learns_from_packed_rows(files, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_keras.py", *map(str, files), *SMALL, "--pack"])
    import_example("train_keras").main()
    losses = printed_losses(capsys.readouterr().out)
    assert losses[STEPS - 1] < 0.9 * losses[0]


def test_fine_tuning_lowers_the_held_out_loss(files, tmp_path, monkeypatch, capsys):
    pairs = zip(*(file.read_text().splitlines() for file in files), strict=True)
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"ask": a, "answer": b}) + "\n" for a, b in pairs))
    options = ["--max-tokens=256", "--row-length=64", "--microbatches=2", "--width=16"]
    monkeypatch.setattr(sys, "argv", ["finetune_torch.py", str(path), "--prompt-key=ask", *options])
    import_example("finetune_torch").main()
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", capsys.readouterr().out))
    assert after < 0.9 * before


def test_a_line_without_a_prompt_is_named(tmp_path):
    (tmp_path / "chats").write_text('{"prompt": "a", "answer": "b"}\n{"answer": "b"}\n')
    with pytest.raises(SystemExit, match=r"Line 2 .* --prompt-key"):
        import_example("finetune_torch").read_pairs(tmp_path / "chats", ["prompt", "answer"])


def test_files_that_are_not_parallel_are_refused(files, tmp_path):
    read_pairs = import_example("parallel_text").read_pairs
    (tmp_path / "short").write_bytes(b"one\rline\n")
    with pytest.raises(SystemExit, match=r"has 70 lines, but .* has 1\."):
        read_pairs([files[0], tmp_path / "short"])
    with pytest.raises(SystemExit, match="two text files"):
        read_pairs(files[:1])


def test_one_failed_process_ends_the_others(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys, time, launching\n"
        "if sys.argv[1:]:\n"
        "    sys.exit(3) if sys.argv[1] == '--process-id=1' else time.sleep(3600)\n"
        "try:\n"
        "    launching.launch(2)\n"
        "except SystemExit as error:\n"
        "    print(error)\n"
    )
    # The sleeper holds the pipe open, so the output ends only if it does.
    assert "[None, 3]" in run(script)
