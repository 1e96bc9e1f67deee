"""The order of every planner, a state of each kind and a saved plan, pinned.

Users hold states like these, so the files under golden/ never change. A planner that orders
differently needs a new ordering version, new files beside these, and the old rules kept.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import agnoload as ag
from agnoload.ports import MegatronPretrainingRandomSampler, tensor2tensor

GOLDEN = Path(__file__).parent / "golden"


def made_up(count, salt, longest):
    """Skewed lengths from SHAKE, since NumPy's random streams may change."""
    words = np.frombuffer(hashlib.shake_128(salt).digest(4 * count), "<u2").astype(np.int64)
    return words[:count] * words[count:] * longest >> 32


ONE = made_up(3000, b"one", 200)
PAIRS = {"inputs": ONE, "targets": ONE * 3 // 4 + made_up(3000, b"two", 40)}
DOCUMENTS = made_up(20_000, b"documents", 60_000)
MIXTURE = ag.mix({"a": ONE, "b": made_up(400, b"b", 30)}, temperature=3.3)
RAMP = ag.Schedule.ramp(start=1024, increment=1024, final=4096, over=900)
RUN = {"row_multiple": 4, "seed": 7, "num_epochs": 2}

PLANS = {
    "bucket": lambda: ag.bucket(ONE, max_tokens=2048, length_multiple=8, **RUN),
    "bucket pairs": lambda: ag.bucket(PAIRS, max_tokens=2048, **RUN),
    "bucket uncapped": lambda: ag.bucket(PAIRS, max_tokens=2048, max_shapes=None, **RUN),
    "bucket in order": lambda: ag.bucket(PAIRS, max_tokens=2048, shuffle=False, **RUN),
    "bucket dropping": lambda: ag.bucket(
        ONE, max_tokens=4096, remainder="drop", min_length=3, **RUN
    ),
    "bucket mixture": lambda: ag.bucket(MIXTURE, max_tokens=RAMP, quadratic_length=999, **RUN),
    "pack": lambda: ag.pack(ONE, max_tokens=3072, row_length=256, max_segments=8, **RUN),
    "pack pairs": lambda: ag.pack(PAIRS, max_tokens=RAMP, row_length=256, **RUN),
    "pack split": lambda: ag.pack(
        DOCUMENTS, max_tokens=2**23, row_length=2**15, too_long="split", **RUN
    ),
    "pack mixture": lambda: ag.pack(MIXTURE, max_tokens=4096, row_length=256, **RUN),
    "pack rebudgeted": lambda: ag.pack(ONE, max_tokens=4096, row_length=256, **RUN),
    "fixed": lambda: ag.fixed(1001, batch_size=64, **RUN),
    "fixed huge": lambda: ag.fixed(10**10, batch_size=64, num_steps=20),
    "fixed mixture": lambda: ag.fixed(
        ag.mix({"a": 900, "b": 31}, weights=[0.7, 0.3]), batch_size=64
    ),
    "tensor2tensor": lambda: tensor2tensor(PAIRS, batch_size=1024, max_length=128),
}


def order_of(plan):
    steps = [
        [
            step.shape,
            step.indices.tolist(),
            step.rows.tolist(),
            [s.tolist() for s in step.starts.values()],
        ]
        for step in plan
    ]
    return hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:24]


@pytest.mark.parametrize("name", PLANS)
def test_a_stored_state_resumes_onto_the_same_steps(name):
    golden = json.loads((GOLDEN / "states.json").read_text())[name]
    plan, step = PLANS[name]().resume(golden["state"])
    assert step == 9 and order_of(plan) == golden["order"]
    assert plan.state(step).items() >= golden["state"].items()


def test_a_stored_plan_opens_as_the_same_steps():
    golden = json.loads((GOLDEN / "states.json").read_text())["bucket mixture"]
    plan, _ = ag.Plan.load(GOLDEN / "mixture.plan", verify=True).resume(golden["state"])
    assert order_of(plan) == golden["order"]


def test_the_megatron_shuffle_stays():
    assert next(iter(MegatronPretrainingRandomSampler(1000, 1500, 4, 1, 2))) == [978, 459, 635, 883]
