import pickle
import tracemalloc

import numpy as np

import agnoload as ag
from tests.plans import ids


def test_ten_billion_examples_take_no_memory():
    tracemalloc.start()
    plan = ag.fixed(10**10, batch_size=1024, num_epochs=3)
    step, report = plan[len(plan) // 2], plan.report()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and len(pickle.dumps(plan)) < 8192
    assert len(plan) == 3 * 9_765_625 and report.tokens == {"examples": 3 * 10**10}
    assert len(set(step.indices.tolist())) == 1024 and 2**33 < step.indices.max() < 10**10


def test_without_shuffling_the_order_is_the_data_sets():
    plan = ag.fixed(103, batch_size=10, shuffle=False, num_epochs=2)
    assert ids(plan).tolist() == list(range(103)) * 2
    assert [step.num_examples for step in plan[:11]] == [10] * 9 + [7, 6]


def test_the_shuffle_is_global_and_not_within_a_rank():
    plan = ag.fixed(4000, batch_size=40, row_multiple=4, num_epochs=2)
    first, second = (ids(s.shard(0, 4) for s in plan if s.epoch == epoch) for epoch in (0, 1))
    assert 200 < len(np.intersect1d(first, second)) < 300
    assert np.histogram(first, 4, (0, 4000))[0].min() > 200
