"""Rules for the source that import-linter's contracts in pyproject.toml cannot state."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODULES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for folder in ("agnoload", "adapters")
    for path in (ROOT / folder).rglob("*.py")
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def test_no_module_reads_the_private_members_of_another():
    defined = {path: set(filter(is_private, names_defined(tree))) for path, tree in MODULES.items()}
    found = []
    for path, tree in MODULES.items():
        # A private name that none of our modules defines belongs to a framework.
        others = set().union(*defined.values()) - defined[path]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("agnoload"):
                found += [(path, each.name) for each in node.names if is_private(each.name)]
            elif isinstance(node, ast.Attribute) and node.attr in others:
                is_inherited = ast.unparse(node.value) in ("self", "cls", "super()")
                found += [(path, node.attr)] * (not is_inherited)
    assert found == []


@pytest.mark.parametrize("package", ["planning", "batching"])
def test_the_core_imports_no_library_but_numpy(package):
    imported = set()
    for path, tree in MODULES.items():
        for node in ast.walk(tree) if path.parts[:2] == ("agnoload", package) else ():
            if isinstance(node, ast.Import):
                imported |= {each.name.split(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names == {"agnoload", "numpy"}


def test_importing_agnoload_loads_no_library_but_numpy():
    code = (
        "import sys; before = set(sys.modules); import agnoload;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    libraries = {name for name in loaded if not name.startswith("_")} - sys.stdlib_module_names
    assert libraries == {"agnoload", "numpy"}
