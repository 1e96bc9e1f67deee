"""Runs the tests on the oldest versions that pyproject.toml allows: `make test-oldest`.

The oldest versions of all libraries cannot be installed together, so there is a *round* for each
family. A round makes an environment that sees this one's packages, installs the family's lower
bounds over them, and runs the tests that use the family.

Old wheels of torch for Linux bring gigabytes of CUDA with them, so torch is never installed here.
Pass `--torch` a folder that holds a CPU build of its oldest version.
"""

import argparse
import os
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
SUITE = "tests/adapters/test_suite.py"


class Round(NamedTuple):
    extras: str  # "core" stands for the dependencies that every install has
    tests: str  # arguments of pytest
    helpers: str = ""  # what the tests also import, in any version that goes with the old ones


ROUNDS = {
    "core": Round(
        "core plot",
        "tests/planning/test_golden.py tests/planning/test_saved_plan.py tests/batching tests/cli "
        "tests/sources/test_store.py tests/sources/test_cache.py tests/sources/test_workers.py "
        "tests/sources/test_json_lines.py tests/preparing/test_files.py "
        "tests/preparing/test_command.py tests/preparing/test_urls.py",
        "jax<0.5 ml-dtypes<0.6 pandas<3 pyarrow<20",
    ),
    "jax": Round(
        "jax orbax grain",
        "tests/adapters/test_jax.py tests/adapters/test_jax_hosts.py tests/adapters/test_grain.py "
        f"tests/adapters/test_jax_loops.py tests/memory/test_jax_memory.py {SUITE} "
        "-k 'not tf and not torch'",
        "flax optax",
    ),
    "torch": Round(
        "torch torchdata",
        "tests/adapters/test_torch_loader.py tests/adapters/test_torch_sampler.py "
        "tests/adapters/test_torch_changes.py tests/memory/test_torch_memory.py "
        "tests/trainers/test_ranks.py",
    ),
    # These two need a later torch than our own bound, and run on the installed one.
    "trainers": Round(
        "accelerate transformers",
        "tests/trainers/test_accelerate.py tests/trainers/test_transformers.py "
        "tests/trainers/test_mixin.py tests/trainers/test_results.py tests/trainers/test_trial.py",
    ),
    # The tests of formats write their records with TensorFlow, which must go with the old protobuf.
    "tf": Round(
        "tf tfds records arrow",
        "tests/adapters/test_tf.py tests/adapters/test_tf_distribute.py "
        "tests/sources/test_arrow.py tests/sources/test_records.py tests/sources/test_tfds.py "
        "tests/sources/test_every_format.py tests/sources/test_loss_masks.py",
        "datasets jax<0.5 pandas<3",
    ),
    "cloud": Round("cloud", "tests/buckets"),
    "text": Round("text", "tests/preparing/test_tokens.py tests/preparing/test_show.py"),
    "beam": Round("beam", "tests/preparing/test_beam.py", "tensorflow<2.19 jax<0.5"),
}


def lower_bounds() -> dict[str, dict[str, str]]:
    """`{extra: {package: its oldest version}}`, for the packages that this platform needs."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = {"core": project["dependencies"], **project["optional-dependencies"]}
    return {
        extra: {
            needed.name: bound.version
            for needed in map(Requirement, requirements)
            for bound in needed.specifier
            if bound.operator == ">=" and (needed.marker is None or needed.marker.evaluate())
        }
        for extra, requirements in listed.items()
    }


def passes(round_: Round, folder: Path, torch: Path | None) -> bool:
    bounds = lower_bounds()
    pins = {name: old for extra in round_.extras.split() for name, old in bounds[extra].items()}
    seen, held_torch = [sysconfig.get_path("purelib")], metadata.version("torch")
    if (oldest_torch := pins.pop("torch", None)) and torch:
        found = [d.version for d in metadata.distributions(name="torch", path=[str(torch)])]
        if not (held_torch := "".join(found)).startswith(f"{oldest_torch}."):
            sys.exit(f"{torch} does not hold torch {oldest_torch}, the oldest that is allowed.")
        seen.insert(0, str(torch.resolve()))
    elif oldest_torch:
        print(f"Without --torch, the bound torch>={oldest_torch} is not tested.", flush=True)
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in seen]
    (packages / "development.pth").write_text("".join(lines))
    # With this constraint, pip fails where it would otherwise replace torch.
    (folder / "constraints.txt").write_text(f"torch==={held_torch}")
    wanted = [f"{name}=={old}" for name, old in pins.items()] + round_.helpers.split()
    print("Installing", *wanted, flush=True)
    install = ["pip", "install", "-q", "--no-warn-conflicts", "--no-compile", *wanted]
    install += ["--constraint", str(folder / "constraints.txt")]
    test = ["pytest", "-q", "--tb=short", "--disable-warnings", *shlex.split(round_.tests)]
    python = folder / "bin" / "python"
    # Plugins that come with the development versions may not import beside the old ones.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return all(subprocess.call([python, "-m", *step], cwd=ROOT) == 0 for step in (install, test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the environments are kept")
    parser.add_argument("--rounds", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--torch", type=Path, help="a folder that holds the oldest torch")
    args = parser.parse_args()
    covered = {extra for round_ in ROUNDS.values() for extra in round_.extras.split()}
    if missing := [name for name, pins in lower_bounds().items() if pins and name not in covered]:
        sys.exit(f"No round tests the extras {missing}. Add them to ROUNDS in {__file__}.")
    folder = args.folder.resolve()
    failed = [name for name in args.rounds if not passes(ROUNDS[name], folder / name, args.torch)]
    sys.exit(f"These rounds failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
