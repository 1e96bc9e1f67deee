import numpy as np
import pytest

import agnoload as ag


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("stores"), np.random.default_rng(0)
    for number, name in enumerate(["web", "code", "no", "math"], 1):
        examples = ({"tokens": np.full(n, number)} for n in rng.integers(1, 30, 60 * number))
        ag.write_store(folder / name, examples)
    return folder


@pytest.fixture
def stores(folder, monkeypatch):
    """Four stores by name. Their names are their paths too."""
    monkeypatch.chdir(folder)
    return {name: ag.open_source(name) for name in ["web", "code", "no", "math"]}


@pytest.fixture
def saved(tmp_path):
    """Writes a config, and gives its path."""

    def save(text, name="data.yaml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return save
