"""Every `python` block of the manual runs. A `py` block needs a cluster or real data."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import agnoload

ROOT = Path(__file__).parent.parent
PAGES = {str(p.relative_to(ROOT)): p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if code_of(page)])
def test_the_code_on_a_page_runs(name, tmp_path):
    # With -c there is no main module for spawned workers to run again.
    result = subprocess.run(
        [sys.executable, "-c", code_of(PAGES[name])],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[name].read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_headings(name):
    missing = []
    for target, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", PAGES[name].read_text()):
        page = PAGES[name].parent / target if target else PAGES[name]
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        if anchor not in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]:
            missing.append(f"{target}#{anchor}")
    assert missing == []


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    readme, api = PAGES["README.md"].read_text(), PAGES["docs/api.md"].read_text()
    assert [name for name in PAGES if name != "README.md" and f"({name})" not in readme] == []
    assert [name for name in agnoload.__all__ if f"`{name}" not in api] == []
