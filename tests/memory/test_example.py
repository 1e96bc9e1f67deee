import json
import subprocess
import sys

import pytest


@pytest.fixture
def example(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # compiles sooner
    lines = tmp_path / "lines.txt"
    lines.write_text("".join("a b c d " * (4 + n % 4) + "\n" for n in range(200)))

    def run(*options):
        script = request.config.rootpath / "examples" / "fit_memory.py"
        small = ["--limit=2MiB", "--width=8", "--vocab-size=16", "--max-shapes=2"]
        command = [sys.executable, script, lines, lines, *small, "--max-length=32", *options]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_the_example_fits_a_budget_and_trains_without_compiling(example, tmp_path):
    done = example("--length-step=8", f"--fit={tmp_path / 'fit.json'}")
    assert done.returncode == 0, done.stderr
    fit = json.loads((tmp_path / "fit.json").read_text())
    assert f"budget: max_tokens={fit['max_tokens']}" in done.stdout
    assert f"longest line: {fit['max_length']}" in done.stdout
    assert "steps with 0 further compilations" in done.stdout


def test_the_example_refuses_a_budget_over_the_limit_before_the_first_step(example):
    done = example("--max-tokens=8192")
    assert done.returncode == 1
    assert "over the limit of 2.00 MiB" in done.stderr
    assert "step 0" not in done.stdout
