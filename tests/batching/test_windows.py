"""Steps are found many at a time, which changes no batch in whatever order they are asked for."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import agnoload as ag

RANDOM = np.random.default_rng(0)
ROWS = [
    {"tokens": (ids := RANDOM.integers(3, 999, n)), "loss_mask": ids % 3 > 0, "label": n}
    for n in RANDOM.integers(0, 150, 300)
]
LENGTHS = [len(row["tokens"]) for row in ROWS]
RUN = {"max_tokens": 600, "row_multiple": 2, "num_steps": 200}
PLANS = {
    "bucket": ag.bucket(LENGTHS, **RUN),
    "truncated": ag.bucket(LENGTHS, max_length=20, too_long="truncate", keep_last=True, **RUN),
    "pack": ag.pack(LENGTHS, row_length=100, too_long="split", **RUN),
    "chunk": ag.chunk(LENGTHS, row_length=50, **RUN).rebudget(at_step=30, row_length=150),
}
ORDERS = {
    "forwards": range(200),
    "by a stride": range(3, 200, 7),
    "backwards": range(40, 0, -1),
    "at random": RANDOM.integers(0, 200, 40).tolist(),
    "again": [*range(20), 5, 5, *range(20)],
}

pytestmark = pytest.mark.filterwarnings("ignore:.*have no target")


@pytest.fixture(scope="module", params=[1, 6])
def source(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("stores"), len(ROWS) // request.param
    for first in range(0, len(ROWS), size):
        ag.write_store(folder / f"{first:03}", ROWS[first : first + size])
    return ag.open_source(folder / "*")


@pytest.mark.parametrize("planner", PLANS)
def test_any_order_gives_the_batches_of_a_list(source, planner):
    expected = list(ag.Batches(ROWS, PLANS[planner], shard=(1, 2)))
    for order in ORDERS.values():
        batches = ag.Batches(source, PLANS[planner], shard=(1, 2))
        for number in order:
            batch = batches[number]
            np.testing.assert_equal(batch, expected[number])
            for array in batch.values():  # The caller may change a batch.
                array[...] = 0
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(batches.__getitem__, range(200))), expected)


def test_a_wrong_example_is_refused_at_its_own_step(source):
    lengths = np.array(LENGTHS)
    plan = ag.bucket(lengths + (np.arange(300) == 7), max_tokens=600)
    batches, (wrong,) = ag.Batches(source, plan, loss_mask=False), plan.find(7)
    for number in range(wrong):
        batches[number]
    with pytest.raises(ValueError, match="Example 7 has length"):
        batches[wrong]


@pytest.mark.parametrize("options", [{}, {"eos": 2}, {"features": {"tokens": "tokens"}, "bos": 1}])
def test_no_whole_document_is_read_for_a_piece_of_it(tmp_path, options):
    np.tile(np.arange(3, 5003, dtype=np.uint16), 2000).tofile(tmp_path / "a.bin")
    web = ag.open_source(tmp_path / "a.bin", dtype="uint16", **options)
    rows = [{"tokens": [5, 6], "loss_mask": [0, 1]}] * 99
    chats = ag.write_store(tmp_path / "chats", rows, aligned={"loss_mask": "tokens"})
    mixture = ag.mix({"web": web.lengths, "chats": chats.lengths}, weights=[9, 1])
    plan = ag.chunk(mixture, max_tokens=4096, row_length=1024, num_steps=9)
    assert len(list(plan)) == 9  # The plan draws its rows now, and not while memory is traced.
    tracemalloc.start()
    assert all(batch["loss_mask"].any() for batch in ag.Batches([web, chats], plan))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000  # The document has five times that.
