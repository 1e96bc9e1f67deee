from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.plans import build, sentence_pairs


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_a_step_does_not_depend_on_which_were_read_before(planner):
    def fresh():
        return build(planner, sentence_pairs(600), 16, num_epochs=3)

    plan = fresh()
    backwards = [plan[number] for number in reversed(range(len(plan)))][::-1]
    assert list(fresh()) == backwards
    jumps = np.random.default_rng(0).integers(0, len(plan) - 3, 40)
    numbers = (jumps[:, None] + np.arange(3)).ravel().tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fresh().__getitem__, numbers)) == [backwards[n] for n in numbers]
