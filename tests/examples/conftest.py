import numpy as np
import pytest


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Two parallel texts of few words, with empty lines, and enough for three steps or more."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("text")
    lines = [random.choice(list("aaaabbcdef"), length) for length in random.integers(0, 15, 70)]
    (folder / "inputs").write_text("".join(" ".join(line) + "\n" for line in lines))
    (folder / "targets").write_text("".join(" ".join(line[line != "b"]) + "\n" for line in lines))
    return folder / "inputs", folder / "targets"
