"""Runs the code blocks of one page of the manual, in order: python tests/manual.py PAGE.

- `python` blocks share one namespace. `sh` blocks run in a shell.
- A block with `title="name.ext"` is saved as that file.
- A block with `title="Output"` is what the block before it prints. `...` stands for any text, and
  a decimal may be a little off.
- `py` and `bash` blocks need a cluster, a download or an install, and do not run.
"""

import contextlib
import io
import math
import re
import subprocess
import sys
from pathlib import Path

DECIMAL = r"(\d+\.\d+)"


def blocks_of(page):
    """The language, title and text of each."""
    fence = r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```$'
    return re.findall(fence, Path(page).read_text(), re.DOTALL | re.MULTILINE)


def is_like(printed, shown):
    printed, shown = (" ".join(text.split()) for text in (printed, shown))
    parts = re.split(DECIMAL, shown)
    pattern = DECIMAL.join(
        re.sub(r"(\\ )?(\\\.){3}(\\ )?", ".*?", re.escape(p)) for p in parts[::2]
    )
    match = re.fullmatch(pattern, printed)
    return bool(match) and all(
        math.isclose(float(found), float(wanted), rel_tol=0.02, abs_tol=0.02)
        for found, wanted in zip(match.groups(), parts[1::2], strict=True)
    )


def run(page):
    # There is no main module for spawned workers to run again, as under `python -c`.
    module = sys.modules["__main__"] = type(sys)("__main__")
    sys.path[0], printed = "", ""
    for language, title, text in blocks_of(page):
        if title == "Output":
            assert is_like(printed, text), f"The page shows:\n{text}\nBut it prints:\n{printed}"
        elif title:
            Path(title).write_text(text)
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(compile(text, f"<{text.splitlines()[0]}>", "exec"), vars(module))
            printed = stream.getvalue()
        elif language == "sh":
            printed = subprocess.check_output(["sh", "-e", "-c", text], text=True)


if __name__ == "__main__":
    run(sys.argv[1])
