import gc

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agnoload.files import memory_map, open_files
from agnoload.files.open_files import DataFile, OpenFiles


def test_the_least_recently_used_is_let_go():
    files, opened = OpenFiles(2), []
    for key in (0, 1, 0, 2, 0, 1):
        files.get(key, lambda key=key: opened.append(key))
    assert opened == [0, 1, 2, 1]


def test_a_map_holds_no_descriptor_and_lasts_as_long_as_its_last_view(tmp_path):
    def is_mapped():
        return any(found.path == str(path) for found in psutil.Process().memory_maps())

    path = tmp_path / "data"
    np.arange(100).tofile(path)
    view = DataFile(path).array(np.int64, (2, 2), offset=80)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    assert view.tolist() == [[10, 11], [12, 13]]
    assert is_mapped()
    del view
    gc.collect(0)
    assert not is_mapped()


def test_files_are_mapped_where_the_system_cannot_be_called_directly(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_map, "_libc", None)
    (tmp_path / "data").write_bytes(b"abc")
    values = open_files.DataFile(tmp_path / "data").bytes()
    memory_map.read_ahead(values, np.array([0]), 3)
    assert values.tobytes() == b"abc"


def test_an_array_beyond_the_end_is_refused(tmp_path):
    (tmp_path / "data").write_bytes(b"abc")
    with pytest.raises(ValueError, match="has 3 bytes, but should have at least 4"):
        DataFile(tmp_path / "data").array(np.uint16, 2)


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(1, 10**5)), min_size=1, max_size=9))
def test_read_ahead_covers_every_range_with_few_that_start_on_pages(spans):
    begins, sizes = np.array(spans).T
    firsts, lasts = memory_map.page_ranges(begins, begins + sizes, page=4096)
    assert not (firsts % 4096).any()
    assert (firsts[1:] > lasts[:-1]).all()
    assert ((firsts[:, None] <= begins) & (begins + sizes <= lasts[:, None])).any(axis=0).all()
