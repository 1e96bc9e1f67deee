import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "tfds_to_jax.py"


def test_a_model_learns_from_tfds_through_a_tokeniser_a_plan_and_grain():
    output = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    steps = int(re.search(r"500 examples, (\d+) steps", output)[1])
    losses = {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (\S+)", output)}
    assert losses[steps - 1] < losses[0] / 10
