import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each `train()` collects garbage. To go through all that is imported would take most of it."""
    gc.freeze()
    yield
    gc.unfreeze()
