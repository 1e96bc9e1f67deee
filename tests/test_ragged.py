import numpy as np
import pytest

from agnoload.core.ragged import Ragged, concatenate, merge, offsets_of


def joined_runs(values, starts, lengths):
    return Ragged(values, starts, lengths).flatten()


def sliced(values, starts, lengths):
    runs = [values[start : start + n] for start, n in zip(starts, lengths, strict=True)]
    return np.concatenate([values[:0], *runs])


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i4", "<i8", "<f2", "<f4", "?"])
@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 9), (20, 24), (0, 60), (0, 3000)])
def test_runs_of_any_length_are_joined_into_a_new_array(dtype, count, low, high):
    random = np.random.default_rng(high)
    values = random.integers(0, 3, 5000).astype(dtype)
    values.flags.writeable = False
    lengths = random.integers(low, high, count)
    starts = random.integers(0, len(values) - lengths + 1)
    starts[:1], starts[-1:] = 0, len(values) - lengths[-1:]
    joined = joined_runs(values, starts, lengths)
    assert joined.dtype == values.dtype and joined.flags.writeable
    assert np.array_equal(joined, sliced(values, starts, lengths))


@pytest.mark.parametrize("breaks", [0, 3, 200])
def test_runs_that_follow_each_other_give_the_same_as_runs_apart(breaks):
    random = np.random.default_rng(breaks)
    values, lengths = np.arange(50_000), random.integers(0, 40, 500)
    gaps = np.bincount(random.integers(0, 500, breaks), minlength=500) * 7
    starts = offsets_of(lengths)[:-1] + gaps.cumsum()
    assert np.array_equal(joined_runs(values, starts, lengths), sliced(values, starts, lengths))


def test_an_empty_run_may_start_outside_the_values():
    values = np.arange(9000)
    for lengths in ([0, 5000, 0], [0, *[3] * 2000, 0]):
        starts = np.array([-(10**9), *range(len(lengths) - 2), 10**9])
        expected = sliced(values, starts, lengths)
        assert np.array_equal(joined_runs(values, starts, np.array(lengths)), expected)


@pytest.mark.parametrize("dtypes", [("u2", "u2", "u2"), ("u1", "i4", "u2")])
@pytest.mark.parametrize("longest", [3, 40, 900])
def test_runs_of_many_arrays_are_the_same_however_they_are_copied(dtypes, longest):
    random, columns = np.random.default_rng(longest), []
    for dtype, size in zip(dtypes, (2, 50, 4000), strict=True):
        lengths = random.integers(0, min(longest, size) + 1, 80)
        starts = random.integers(0, size - lengths + 1)
        columns.append(Ragged(random.integers(0, 99, size).astype(dtype), starts, lengths))
    order, dtype = random.permutation(240), np.result_type(*dtypes)
    each = [values.tolist() for column in columns for values in column.split()]
    merged = merge(columns, order, dtype)
    twice = concatenate([merged, merged], dtype).span(np.full(240, 2), np.full(240, 30))
    for column, expected in [
        (merged, [each[k] for k in order]),
        (twice, [(2 * each[k])[2:32] for k in order]),
    ]:
        for form in (column, column.compact()):
            assert [values.tolist() for values in form.split()] == expected
            assert form.flatten().tolist() == [token for own in expected for token in own]
