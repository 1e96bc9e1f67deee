import numpy as np
import pytest

from agnoload.copying import copy_runs, joined_runs
from agnoload.ragged import offsets_of, ranges


@pytest.mark.parametrize("dtype", ["u1", "<u2", "<i8", "<f4", "?"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 9), (20, 24), (0, 60), (1, 3000)])
def test_runs_are_copied_and_nothing_beside_them_is_touched(dtype, low, high):
    random = np.random.default_rng(high)
    values = random.integers(0, 3, 5000).astype(dtype)
    lengths = random.integers(low, high, 300)
    starts = random.integers(0, len(values) - lengths + 1)
    starts[:2] = 0, len(values) - lengths[1]
    places = offsets_of(lengths + random.integers(0, 3, 300))
    out, expected = np.full((2, places[-1]), 9).astype(dtype)
    expected[ranges(places[:-1], lengths)] = values[ranges(starts, lengths)]
    copy_runs(out, places[:-1], values, starts, lengths)
    assert np.array_equal(out, expected)
    assert np.array_equal(joined_runs(values, starts, lengths), values[ranges(starts, lengths)])
