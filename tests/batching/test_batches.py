import pickle

import numpy as np
import pytest

import agnoload as ag
from tests.plans import build, sentence_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*have no target")

LENGTHS = sentence_pairs(90, longest=40)
LENGTHS["inputs"][:3] = LENGTHS["targets"][2:5] = 0


def make_examples():
    rng = np.random.default_rng(0)
    return [
        {
            "inputs": rng.normal(size=(frames, 3)).astype(np.float32),
            "targets": rng.integers(1, 60_000, tokens),
            "mask": rng.integers(0, 2, tokens),
            "label": number % 5,
        }
        for number, (frames, tokens) in enumerate(zip(*LENGTHS.values(), strict=True))
    ]


EXAMPLES = make_examples()


@pytest.fixture(params=["arrays", "lists", "store"])
def source(request, tmp_path):
    if request.param == "store":
        return ag.write_store(tmp_path / "store", EXAMPLES, aligned={"mask": "targets"})
    if request.param == "lists":
        return [{k: np.asarray(v).tolist() for k, v in e.items()} for e in EXAMPLES]
    return EXAMPLES


class Spy:
    def __init__(self, examples):
        self.examples, self.read = examples, []

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.read.append(index)
        return self.examples[index]


def entries(batch, feature):
    """Each entry's example, its place in per-example arrays, and its tokens' place."""
    for place in np.argwhere(batch["example_ids"] >= 0):
        segment = place[1] + 1 if len(place) > 1 else 1
        columns = np.flatnonzero(batch[f"{feature}_segment_ids"][place[0]] == segment)
        yield batch["example_ids"][tuple(place)], tuple(place), (place[0], columns)


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_batches_hold_the_examples_and_padding_elsewhere(source, planner):
    plan = build(planner, LENGTHS, 8, row_multiple=4)
    seen = []
    for number, batch in enumerate(
        ag.Batches(source, plan, pad_value={"targets": -100, "label": -1})
    ):
        assert batch["step"] == number and batch["targets"].dtype == np.int32
        assert batch["num_examples"] == (batch["example_ids"] >= 0).sum()
        assert (batch["label"][batch["example_ids"] < 0] == -1).all()
        assert (batch["targets"][batch["targets_segment_ids"] == 0] == -100).all()
        for name, planned in [("inputs", "inputs"), ("targets", "targets"), ("mask", "targets")]:
            real = batch[f"{planned}_segment_ids"] > 0
            assert batch[f"{planned}_num_tokens"] == real.sum()
            assert batch[f"{planned}_num_next_tokens"] == (batch[f"{planned}_positions"] > 0).sum()
            for example, place, tokens in entries(batch, planned):
                assert np.array_equal(batch[name][tokens], EXAMPLES[example][name])
                assert batch[f"{planned}_positions"][tokens].tolist() == list(range(len(tokens[1])))
                assert batch["label"][place] == example % 5
        seen += batch["example_ids"][batch["example_ids"] >= 0].tolist()
    assert sorted(seen) == list(range(90))


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_shards_join_into_the_same_bytes_even_when_some_are_all_filler(source, planner):
    plan = build(planner, LENGTHS, 128, row_multiple=128)
    whole = ag.Batches(source, plan, loss_mask="mask")
    for count in (2, 128):
        parts = [whole.with_shard(index, count)[0] for index in range(count)]
        for key, value in whole[0].items():
            if value.ndim:
                assert np.concatenate([part[key] for part in parts]).tobytes() == value.tobytes()
            else:
                assert all(part[key] == value for part in parts)
    apart = whole.with_shard([3, 0], 4)[0]["targets"]
    assert np.array_equal(apart, whole[0]["targets"][np.r_[96:128, 0:32]])


def test_a_host_reads_only_its_own_rows():
    spy, plan = Spy(EXAMPLES), build("bucket", LENGTHS, 8, row_multiple=4)
    counts = ag.count_loss_tokens(EXAMPLES, "mask")
    batches = ag.Batches(spy, plan, shard=(1, 4), loss_mask="mask", loss_counts=counts)
    assert len(spy.read) <= 6 + 2 * 8  # to settle its form, and to name its content
    spy.read.clear()
    batches[3]
    assert spy.read == plan[3].shard(1, 4).indices.tolist()


@pytest.mark.parametrize("keep_last", [False, True])
def test_truncation_cuts_aligned_features_alike(keep_last):
    source = [
        {"tokens": [5, 6, 7, 8, 2], "labels": [15, 16, 17, 18, 12]},
        {"tokens": [9], "labels": [19]},
    ]
    options = {"max_length": 3, "too_long": "truncate", "keep_last": keep_last, "shuffle": False}
    batch = ag.Batches(source, ag.bucket([5, 1], max_tokens=6, max_shapes=1, **options))[0]
    last = 2 if keep_last else 7
    assert batch["tokens"].tolist() == [[5, 6, last], [9, 0, 0]]
    assert batch["labels"].tolist() == [[15, 16, last + 10], [19, -100, -100]]


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("too_long", ["split", "truncate"])
def test_loss_tokens_are_counted_over_the_global_step_of_cut_examples(source, too_long, counted):
    lengths = {"targets": LENGTHS["targets"]}
    plan = ag.pack(lengths, max_tokens=64, row_length=16, too_long=too_long, row_multiple=2)
    counts = ag.count_loss_tokens(source, "mask") if counted else None
    batches = ag.Batches(source, plan, features=["mask"], loss_mask="mask", loss_counts=counts)
    for batch, half in zip(batches, batches.with_shard(1, 2), strict=True):
        assert half["mask_num_tokens"] == batch["mask"].sum()
        assert half["mask_num_next_tokens"] == batch["mask"][batch["targets_positions"] > 0].sum()
        for example, place, tokens in entries(batch, "targets"):
            start = batch["example_starts"][place] if too_long == "split" else 0
            piece = EXAMPLES[example]["targets"][start : start + 16]
            assert np.array_equal(batch["targets"][tokens], piece)


def test_a_mixture_reads_from_its_separate_sources(tmp_path):
    parts = {"stored": ag.write_store(tmp_path / "a", EXAMPLES[:30]), "listed": EXAMPLES[30:]}
    lengths = {
        "stored": {name: column[:30] for name, column in LENGTHS.items()},
        "listed": {name: column[30:] for name, column in LENGTHS.items()},
    }
    for planner in ("bucket", "pack", "fixed"):
        plan = build(planner, ag.mix(lengths, weights=[3, 1]), 8)
        apart = ag.Batches(dict(reversed(parts.items())), plan)
        for other in (EXAMPLES, list(parts.values())):
            np.testing.assert_equal(list(apart), list(ag.Batches(other, plan)))
    with pytest.raises(ValueError, match="source 'listed' has 59 examples"):
        ag.Batches({**parts, "listed": EXAMPLES[31:]}, plan)


def test_vectors_of_one_size_pass_through(tmp_path):
    examples = [{"tokens": [1] * (n + 1), "embedding": np.full(4, n, np.uint8)} for n in range(6)]
    plan = ag.bucket(np.arange(1, 7), max_tokens=36, max_shapes=1, shuffle=False)
    for source in (examples, ag.write_store(tmp_path / "store", examples)):
        assert ag.Batches(source, plan)[0]["embedding"].tolist() == [[n] * 4 for n in range(6)]
    images = [{"image": np.full((2, 2), n, np.uint8)} for n in range(3)]
    batch = ag.Batches(images, ag.fixed(3, batch_size=4, shuffle=False))[0]
    assert batch["image"].shape == (4, 2, 2) and batch["image"].dtype == np.uint8


@pytest.mark.parametrize("planner", ["bucket", "pack", "fixed"])
def test_dummies_look_like_the_real_batches_largest_first(planner):
    def form(batch):
        return str([(key, value.shape, value.dtype) for key, value in batch.items()])

    plan = build(planner, LENGTHS, ag.Schedule({0: 4, 2: 8}), row_multiple=2)
    batches = ag.Batches(EXAMPLES, plan, shard=(1, 2), loss_mask="mask")
    dummies = list(batches.dummies())
    assert sorted(map(form, dummies)) == sorted(set(map(form, batches)))
    slots = [dummy["inputs_positions"].size + dummy["targets"].size for dummy in dummies]
    assert slots == sorted(slots, reverse=True)


def test_a_rebudgeted_plan_serves_the_new_hosts_from_the_change_on():
    plan = ag.fixed(90, batch_size=8, row_multiple=8).rebudget(
        at_step=3, batch_size=6, row_multiple=6
    )
    batches = ag.Batches(EXAMPLES, plan, shard=(5, 6))
    assert batches.check_start(3) == 3 and len(batches[3]["label"]) == 1
    with pytest.raises(ValueError, match="8 rows does not divide into 6"):
        batches.check_start(2)


def test_reading_ahead_hints_at_the_hosts_future_rows_and_changes_nothing():
    spy, plan, hints = ag.open_source(EXAMPLES), build("bucket", LENGTHS, 4, row_multiple=2), []
    spy.prefetch = lambda ids, spans: hints.append(ids.tolist())
    ahead, plain = (ag.Batches(spy, plan, shard=(1, 2), read_ahead=k) for k in (3, 0))
    np.testing.assert_equal(ahead[1], plain[1])
    assert hints[-1] == plan[4].shard(1, 2).indices.tolist()
    np.testing.assert_equal(list(ahead), list(plain))


def test_batches_pickle_without_the_data_or_a_large_plan(tmp_path):
    store = ag.write_store(
        tmp_path / "store", ({"tokens": [k % 9] * (k % 7)} for k in range(300_000))
    )
    batches = ag.Batches(store, ag.bucket(store.lengths, max_tokens=4096))
    pickled = pickle.dumps(batches)
    assert len(pickled) < 4096
    np.testing.assert_equal(pickle.loads(pickled)[7], batches[7])


def changed(number, **values):
    return [{**e, **values} if k == number else e for k, e in enumerate(EXAMPLES)]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (EXAMPLES[:-1], {}, "89 examples, but the plan was made for 90"),
        (changed(50, targets=[1] * 77), {}, "Example 50 has length 77 in 'targets'"),
        (changed(50, mask=[1] * 77), {}, "Example 50 has length 77 in 'mask'"),
        (changed(50, label=0.5), {}, "Example 50 has the value 0.5 in 'label'"),
        (changed(50, label="cat"), {}, "Example 50 has 'cat' in 'label'"),
        (changed(50, targets=EXAMPLES[50]["targets"] + 2**32), {}, "Example 50.*dtypes="),
        (changed(50, inputs=EXAMPLES[50]["inputs"][:, :2]), {}, "Example 50 has the shape"),
        (
            [{**e, "extra": [0] * k} for k, e in enumerate(EXAMPLES)],
            {},
            "in 'extra', but others have",
        ),
        ([{**e, "step": 1} for e in EXAMPLES], {}, "feature 'step'"),
        ([e["targets"] for e in EXAMPLES], {}, "no feature 'inputs', only"),
        (iter(EXAMPLES), {}, "no source"),
        (EXAMPLES, {"features": ["nope"]}, "no feature 'nope'"),
        (EXAMPLES, {"pad_value": {"nope": 1}}, "unknown feature 'nope'"),
        (EXAMPLES, {"pad_value": 0.5}, "does not fit"),
        (EXAMPLES, {"aligned": {"mask": "nope"}}, "aligned with 'nope'"),
        (EXAMPLES, {"shard": (0, 3)}, "does not divide into 3"),
        (EXAMPLES, {"shard": (4, 4)}, "index 4 is out of range"),
        (EXAMPLES, {"shard": 1}, "names no shard"),
        (EXAMPLES, {"loss_mask": "label"}, "not a sequence feature"),
        (EXAMPLES, {"loss_mask": "mask", "loss_counts": [1] * 90}, "but loss_counts has"),
    ],
)
def test_a_source_that_disagrees_with_the_plan_is_an_error(source, options, message):
    with pytest.raises(ValueError, match=message):
        list(ag.Batches(source, build("bucket", LENGTHS, 4, row_multiple=4), **options))


def test_an_index_error_in_the_source_does_not_end_the_run_quietly():
    spy = Spy(list(EXAMPLES))
    batches = ag.Batches(spy, build("bucket", LENGTHS, 4))
    spy.examples.pop()
    with pytest.raises(IndexError, match="reading example 89"):
        list(batches)


def test_a_source_that_stops_does_not_pass_for_the_end_of_the_plan():
    class Dry(list):
        def __getitem__(self, index):
            if index == 5:
                raise StopIteration("ran dry")
            return super().__getitem__(index)

    batches = ag.Batches(Dry([{"tokens": [1, 2]}] * 8), ag.bucket([2] * 8, max_tokens=4))
    with pytest.raises(RuntimeError, match=r"step \d failed with StopIteration\('ran dry'\)"):
        list(map(batches.__getitem__, range(len(batches))))


def test_batches_resume_with_the_changes_in_their_state():
    plan = build("pack", LENGTHS, 4, row_multiple=2)
    spy = Spy(EXAMPLES)
    first = ag.Batches(spy, plan, shard=(1, 2), loss_mask="mask")
    spy.read.clear()
    changed = first.with_plan(plan.rebudget(at_step=2, max_tokens=1024))
    resumed, step = first.resume(changed.state(3))
    assert step == 3 and not spy.read and resumed.shapes == changed.shapes != first.shapes
    assert resumed.fingerprint == changed.with_shard(0, 2).fingerprint != first.fingerprint
    np.testing.assert_equal(list(resumed), list(changed))


def test_hosts_can_compare_what_padding_holds():
    def told(pad_value):
        source = [{"tokens": [7, 8], "weights": [0.5, 1.0]}]
        batches = ag.Batches(source, ag.bucket([2], max_tokens=4), pad_value=pad_value)
        return str(batches.facts)

    others = [0, 1, {"tokens": 1}, {"weights": 1}, {"weights": np.nan}]
    assert len(set(map(told, others))) == len(others)
    assert told(1) == told(np.int8(1)) == told({"tokens": 1, "weights": 1.0})
    assert told({"weights": np.nan}) == told({"weights": float("nan")})
