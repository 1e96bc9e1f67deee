import numpy as np
import pytest

import agnoload as ag

PLAN = ag.bucket([3, 4, 5, 6], max_tokens=24, row_multiple=4)


def bucket(lengths=(3, 4, 50), **options):
    return lambda: ag.bucket(lengths, **{"max_tokens": 100, **options})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (bucket([3, -2]), "Example 1 has length -2"),
        (bucket([3, 2.5]), "example 1 is 2.5"),
        (bucket([3.0, np.nan]), "example 1 is nan"),
        (bucket([True]), "bool, not integers"),
        (bucket([2**40]), "lengths run from 0 to"),
        (bucket([]), "no examples"),
        (bucket({}), "no features"),
        (bucket([[1, 2], [3, 4]]), r"shape \(2, 2\)"),
        (bucket([[1, 2], [3]]), "uneven"),
        (bucket(iter([1])), "list_iterator"),
        (bucket({"a": [1], "b": [1, 2]}), "'a': 1, 'b': 2"),
        (bucket(max_tokens=0), "max_tokens=0"),
        (bucket(max_tokens=1e4), "max_tokens=10000.0 is a float"),
        (bucket(max_tokens={"token": 9}), "unknown feature 'token'"),
        (bucket({"a": [1], "b": [1]}, max_tokens={"a": 9}), "no entry for 'b'"),
        (bucket(row_multiple=8), "max_tokens=100 holds row_multiple=8.*example 2, 50 tokens"),
        (bucket(row_multiple=8, max_length=50), "Raise max_tokens to 400"),
        (bucket(row_multiple=101), "too small for row_multiple=101"),
        (bucket(length_multiple=128), "even length 128"),
        (bucket(row_multiple=2, max_rows=1), "under row_multiple=2"),
        (bucket(max_length=10), "1 example is longer than max_length=10.*too_long='drop'"),
        (bucket(min_length=60), "No examples are left"),
        (bucket(max_shapes=0), "max_shapes=0"),
        (bucket(too_long="cut"), "too_long='cut'"),
        (bucket(keep_last=True), "too_long='truncate'"),
        (bucket(remainder="keep"), "remainder='keep'"),
        (bucket(seed=-1), "seed=-1"),
        (bucket(shuffle="no"), "shuffle='no'"),
        (bucket(num_epochs=0), "num_epochs=0"),
        (bucket(num_epochs=1, num_steps=5), "Pass one"),
        (bucket(max_tokens=ag.Schedule({0: 100, 10**6: 20}), max_length=50), "max_tokens=20"),
        (bucket(ag.mix({"a": 5})), "only a number of examples"),
        (bucket(ag.mix({"a": [5], "b": [0]}, weights=[1, 1])), "'b' has no tokens"),
        (lambda: ag.pack([9], max_tokens=16, row_length=8), "row_length=8"),
        (lambda: ag.pack([3], max_tokens=16, row_length=8, row_multiple=4), "max_tokens to 32"),
        (lambda: ag.fixed(0, batch_size=4), "num_examples=0"),
        (lambda: ag.fixed(9, batch_size=6, row_multiple=4), "such as 8"),
        (lambda: ag.fixed(3, batch_size=4, remainder="drop"), "leaves no steps"),
        (lambda: PLAN[0].shard(0, 3), "4 rows does not divide into 3"),
        (lambda: PLAN[0].shard(2, 2), "index 2 is out of range"),
        (lambda: PLAN[0].shard(-1, 2), "index -1 is out of range"),
        (lambda: PLAN.state(2), "step=2"),
        (lambda: PLAN.rebudget(at_step=0), "nothing to change"),
        (lambda: PLAN.rebudget(at_step=0, batch_size=4), "no batch_size"),
        (lambda: PLAN.rebudget(at_step=1, max_tokens=8), "Raise max_tokens to 24"),
        (lambda: ag.Schedule({5: 10}), "threshold 0"),
        (lambda: ag.Schedule("0:8 1X:16"), "'1X:16'"),
        (lambda: ag.Schedule({0: 8}, unit="epochs"), "unit='epochs'"),
        (lambda: ag.Schedule.ramp(start=8, increment=5, final=16, over=9), "divisor of 8"),
        (lambda: ag.mix({"a": [1]}, weights={"b": 1}), "does not match"),
        (lambda: ag.mix({"a": [1]}, weights=[-1]), "-1"),
        (lambda: ag.mix({"a": [1]}, weights=[1], temperature=2), "Pass one"),
        (lambda: ag.mix({"a": [1], "b": {"text": [1]}}), "different features"),
        (lambda: ag.mix({"a": [1], "b": [-1]}), "In the source 'b'"),
    ],
)
def test_bad_input_fails_at_once_with_the_value_and_the_way_out(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_steps_past_the_end_do_not_wrap():
    with pytest.raises(IndexError, match="has 1 steps"):
        PLAN[1]
