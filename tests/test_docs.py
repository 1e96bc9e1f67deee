"""The manual's code runs as `manual.py` says. `make docs` checks its links."""

import ast
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import agnoload.memory
import agnoload.ports
import agnoload.preparing
from tests import manual

ROOT = Path(__file__).parent.parent
PAGES = [str(page.relative_to(ROOT)) for page in sorted(ROOT.glob("docs/**/*.md"))]


def runs(page):
    return any(block[0] in ("python", "sh") for block in manual.blocks_of(ROOT / page))


@pytest.mark.parametrize("page", list(filter(runs, PAGES)))
def test_the_code_on_a_page_runs(page, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        [sys.executable, manual.__file__, ROOT / page],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT), "PATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-4000:]


def test_other_output_is_noticed():
    assert manual.is_like("a b\n 2 steps, loss 0.41 end", "...\n2 steps, loss 0.40 ...")
    assert not manual.is_like("3 steps, loss 0.40", "2 steps, loss 0.40")
    assert not manual.is_like("2 steps, loss 0.50", "2 steps, loss 0.40")


@pytest.mark.parametrize("page", PAGES)
def test_code_that_cannot_run_here_is_python(page):
    for language, _, text in manual.blocks_of(ROOT / page):
        assert language, f"This block names no language:\n{text}"
        assert language != "py" or ast.parse(text)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if f"({page})" not in readme] == []


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    found = re.findall(r"^::: (\S+)", text, re.MULTILINE)
    names = [f"agnoload.{name}" for name in agnoload.__all__ if name != "views"]
    for module in (agnoload.views, agnoload.ports, agnoload.preparing, agnoload.memory):
        names += [f"{module.__name__}.{name}" for name in module.__all__]
    assert sorted(set(names) - set(found)) == []


def test_the_common_errors_are_quoted_from_the_source():
    texts = "\n".join(
        node.value
        for folder in ("agnoload", "adapters")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/reference/errors.md").read_text(), re.M)
    parts = [part.strip() for message in quoted for part in message.split("…")]
    assert parts and [part for part in parts if part not in texts] == []


def test_the_pictures_show_the_plans_of_today():
    for name, draw in runpy.run_path(ROOT / "docs/pictures.py")["PICTURES"].items():
        assert (ROOT / "docs/pictures" / name).read_text() == draw()
