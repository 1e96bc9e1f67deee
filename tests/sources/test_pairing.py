import numpy as np
import pytest

from agnoload import open_source
from tests.sources.writers import write_indexed


def write(folder, shards):
    """Files whose examples are their own numbers, from `{name: numbers}`."""
    for name, numbers in shards.items():
        write_indexed(folder / name, [np.array([number], np.int32) for number in numbers])
    return [folder / name for name in shards]


def are_right(pairs):
    return len(pairs) > 1 and all(pair["inputs"] == pair["targets"] for pair in pairs)


TWELVE = {f"src_{n}": [n] for n in range(12)}


def test_a_single_source_keeps_the_order_of_its_names(tmp_path):
    write(tmp_path, TWELVE)
    order = [int(example["tokens"][0]) for example in open_source(tmp_path / "src_*")]
    assert order == [0, 1, 10, 11, *range(2, 10)]


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (TWELVE, {"tgt": range(12)}),
        (TWELVE, {f"tgt_{n:02}": [n] for n in range(12)}),
        (TWELVE, {f"tgt_{n}": range(4 * n, 4 * n + 4) for n in range(3)}),
        (  # As many files, but cut in other places.
            {**TWELVE, "src_11": [11, 12]},
            {"tgt_0": [0, 1], **{f"tgt_{n}": [n + 1] for n in range(1, 12)}},
        ),
        ({"src_wiki": [0], "src_news": [1]}, {"tgt": [0, 1]}),
        ({"src_a": [0], "src_b": [1, 2]}, {"tgt_y": [0], "tgt_x": [1, 2]}),
    ],
)
def test_sides_that_may_be_in_other_orders_are_refused_and_the_advice_works(
    tmp_path, inputs, targets
):
    sides = {"inputs": write(tmp_path, inputs), "targets": write(tmp_path, targets)}
    opened = {name: open_source(paths) for name, paths in sides.items()}
    for data in (sides, opened):
        with pytest.raises(ValueError, match=r"may not be in the same order.* list of the sources"):
            open_source(data)
    in_order = {name: [open_source(path) for path in paths] for name, paths in sides.items()}
    assert are_right(open_source(in_order))


def test_a_glob_is_refused_beside_one_file_or_a_list_in_memory(tmp_path):
    write(tmp_path, {**TWELVE, "tgt": range(12)})
    for targets in (tmp_path / "tgt", [[n] for n in range(12)]):
        with pytest.raises(ValueError, match=r"src_10.idx is read before .*src_2.idx"):
            open_source({"inputs": tmp_path / "src_*", "targets": targets})


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (TWELVE, {f"tgt_{n}": [n] for n in range(12)}),
        ({f"src_{n:02}": [n] for n in range(12)}, {"tgt": range(12)}),
        ({"wiki.en": [0], "news.en": [1, 2]}, {"wiki.de": [0], "news.de": [1, 2]}),
        ({"de-en.de": [0], "fr-en.fr": [1]}, {"de-en.en": [0], "fr-en.en": [1]}),
        ({"src_0": [0], "src_1": [1, 2]}, {"tgt_0": [0, 1], "tgt_1": [2]}),
    ],
)
def test_sides_in_one_order_are_paired(tmp_path, inputs, targets):
    sides = {"inputs": write(tmp_path, inputs), "targets": write(tmp_path, targets)}
    assert are_right(open_source(sides))


def test_a_shuffled_list_is_paired_only_with_files_that_match_it(tmp_path):
    inputs = write(tmp_path, {"src_2": [2], "src_0": [0], "src_1": [1]})
    targets = write(tmp_path, {"tgt_1": [1], "tgt_2": [2], "tgt_0": [0]})
    assert are_right(open_source({"inputs": inputs, "targets": targets}))
    with pytest.raises(ValueError, match="given in another order"):
        open_source({"inputs": inputs, "targets": write(tmp_path, {"t": [2, 0, 1]})})


@pytest.mark.parametrize(("these", "those"), [("124", "134"), ("ab", "bc")])
def test_sides_that_each_lack_a_shard_of_the_others_are_refused(tmp_path, these, those):
    write(tmp_path, {f"src_{n}": [ord(n)] for n in these} | {f"tgt_{n}": [ord(n)] for n in those})
    with pytest.raises(ValueError, match=r"src_[2a].idx would be paired with .*tgt_[3b].idx"):
        open_source({"inputs": tmp_path / "src_*", "targets": tmp_path / "tgt_*"})


@pytest.mark.parametrize("names", ["123", "xyz"])
def test_shards_whose_names_do_not_match_are_refused(tmp_path, names):
    inputs = write(tmp_path, {f"src_{n}": [n] for n in range(3)})
    targets = write(tmp_path, {f"tgt_{name}": [n] for n, name in enumerate(names)})
    with pytest.raises(ValueError, match=r"src_0.idx would be paired with .*tgt_[1x].idx"):
        open_source({"inputs": inputs, "targets": targets})


def test_shards_with_the_same_numbers_are_paired_whatever_else_their_names_hold(tmp_path, caplog):
    write(tmp_path, {f"src_{n}-{'de' if n % 2 else 'fr'}": [n] for n in range(12)})
    write(tmp_path, {f"tgt_{n}-en": [n] for n in range(12)})
    assert are_right(open_source({"inputs": tmp_path / "src_*", "targets": tmp_path / "tgt_*"}))
    assert not caplog.text
