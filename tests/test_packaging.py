"""The package as users get it: a wheel built from the sdist, with no extra."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import agnoload as ag

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging")
    tree, site = folder / "tree", folder / "site"
    for name in ("agnoload", "adapters"):
        shutil.copytree(ROOT / name, tree / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tree)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", tree], check=True, capture_output=True
    )
    with zipfile.ZipFile(next((tree / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(site)
    link_libraries(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], site
    )
    return site


def link_libraries(requirements, site):
    """Make the installed copies of these requirements, and of theirs, importable from `site`."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            library = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in library.files} - {".."}:
                if not (site / top).exists():
                    (site / top).symlink_to(library.locate_file(top))
            link_libraries(library.requires or [], site)


def python(site, *arguments):
    # -S leaves out site-packages, and with it every framework and the editable install.
    return subprocess.run(
        [sys.executable, "-S", *arguments],
        cwd=site.parent,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )


def test_the_wheel_holds_every_module(site):
    wanted = {path.relative_to(ROOT) for path in (ROOT / "agnoload").rglob("*.py")}
    wanted |= {"agnoload" / path.relative_to(ROOT) for path in (ROOT / "adapters").rglob("*.py")}
    assert {path.relative_to(site) for path in (site / "agnoload").rglob("*.py")} == wanted
    assert (site / "agnoload/py.typed").exists() and not (site / "adapters").exists()


def test_it_plans_and_batches_with_no_extra(site):
    code = (
        "import agnoload as ag;"
        "store = ag.write_store('store', [{'tokens': [4, 5]}] * 3);"
        "print(ag.Batches(store, ag.bucket(store.lengths, max_tokens=6))[0]['tokens'].tolist())"
    )
    assert python(site, "-c", code).stdout == "[[4, 5], [4, 5], [4, 5]]\n"
    assert "density" in python(site, "-m", "agnoload", "plan", "store", "--max-tokens", "6").stdout


def test_the_readmes_example_runs_again_and_again(site):
    for _ in range(2):
        result = python(site, ROOT / "tests/manual.py", ROOT / "README.md")
        assert result.returncode == 0, result.stderr


def test_the_wheel_the_package_and_the_command_have_one_version(site):
    (wheel,) = metadata.distributions(name="agnoload", path=[str(site)])
    assert wheel.version == ag.__version__
    assert python(site, "-m", "agnoload", "--version").stdout == f"agnoload {wheel.version}\n"


def test_importing_it_gives_the_views_and_loads_no_library_but_numpy(site):
    code = (
        "import sys; before = set(sys.modules); import agnoload as ag;"
        "loaded = {name.partition('.')[0] for name in sys.modules.keys() - before};"
        "print(ag.views.__name__, *sorted(loaded - sys.stdlib_module_names))"
    )
    assert python(site, "-c", code).stdout == "agnoload.views agnoload numpy\n"


@pytest.mark.parametrize("extra", ["jax", "grain", "tf", "torch"])
def test_a_missing_framework_names_its_extra(site, extra):
    assert f"agnoload[{extra}]" in python(site, "-c", f"import agnoload.adapters.{extra}").stderr
