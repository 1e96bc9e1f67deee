"""MkDocs hooks that bring the README, the examples and the commands' help into the site."""

import contextlib
import io
import os
import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

from agnoload.cli.main import main

ROOT = Path(__file__).parent.parent
EXAMPLES = [f"examples/{path.name}" for path in (ROOT / "examples").glob("*.*")]
# The page of each file that lies outside docs/.
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
PAGES |= {"CONTRIBUTING.md": "contributing.md"} | {name: f"{name}.md" for name in EXAMPLES}
SOURCES = {page: name for name, page in PAGES.items()}


class FenceDoctests(griffe.Extension):
    """Shows the `>>>` lines of a docstring as code. Markdown would take them for a quotation."""

    def on_instance(self, *, obj, **_):
        if text := obj.docstring:
            text.value = re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text.value, flags=re.M)


def on_files(files, config):
    for name, page in PAGES.items():
        text = (ROOT / name).read_text()
        if name in EXAMPLES:
            text = f"# {name}\n\n```{Path(name).suffix[1:]}\n{text}```\n"
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown, page, config, files):
    """Links are written for the repository. `<!-- agnoload plan --help -->` becomes that help."""
    here = page.file.src_uri
    folder = posixpath.dirname(SOURCES.get(here, f"docs/{here}"))

    def link(match):
        name = posixpath.normpath(posixpath.join(folder, match[1]))
        target = PAGES.get(name, name.removeprefix("docs/"))
        return f"]({posixpath.relpath(target, posixpath.dirname(here))}"

    markdown = re.sub(r"\]\(([\w./-]+\.(?:md|py|yaml|png|svg))(?=[)#])", link, markdown)
    return re.sub(r"<!-- agnoload (\w+) --help -->", help_of, markdown)


def help_of(match):
    os.environ["COLUMNS"] = "100"
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main([match[1], "--help"])
    return f"```text\n{text.getvalue()}```"
