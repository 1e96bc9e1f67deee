"""Running the example scripts as real processes, and importing them."""

import contextlib
import importlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"
RECORDER = Path(__file__).with_name("recorder.py")
STEPS = 12
SMALL = [
    *(f"--steps={STEPS}", "--max-tokens=128", "--max-length=16", "--max-shapes=2"),
    *("--vocab-size=24", "--width=16"),
]


def import_example(name):
    sys.path.insert(0, str(EXAMPLES))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(EXAMPLES))


@contextlib.contextmanager
def started(script, *arguments, **variables):
    """A script in a process group of its own, of which nothing outlives the block."""
    path = os.pathsep.join([str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])])
    # Optimising such small programs takes far longer than running them.
    environment = {**os.environ, "PYTHONPATH": path, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, EXAMPLES / script, *arguments]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(script, *arguments, **variables):
    with started(script, *arguments, **variables) as process:
        output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    return output


def printed_losses(output):
    return {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def recorded(folder, process=0):
    """What the recorder saw in one process, by step."""
    files = sorted(folder.glob(f"{process}-*.npz"))
    return {int(file.stem.split("-")[1]): dict(np.load(file)) for file in files}


def assert_same_training(processes, reference):
    """The processes' rows join to the reference's batches, and each has its loss and gradient."""
    for step in processes[0]:
        records, expected = [process[step] for process in processes], reference[step]
        for key in (key for key in expected if key.startswith("batch.")):
            parts = [record[key] for record in records]
            for found in [np.concatenate(parts)] if expected[key].ndim else parts:
                np.testing.assert_array_equal(found, expected[key], strict=True)
        assert np.abs(expected["gradient"]).max() > 1e-2
        for record in records:
            np.testing.assert_allclose(record["loss"], expected["loss"], rtol=1e-5)
            np.testing.assert_allclose(record["gradient"], expected["gradient"], atol=1e-5)
