"""These tests run on the CPU with all others, and on a GPU under `make test-gpu`."""

import os

import pytest

# JAX would otherwise take most of a GPU's memory at its first use, and leave torch too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def device():
    """The kind of device that was asked for. Without one of that kind, the tests fail."""
    kind = os.environ.get("AGNOLOAD_TEST_DEVICE") or "cpu"
    assert kind in ("cpu", "cuda"), f"AGNOLOAD_TEST_DEVICE={kind} is unknown. Set it to cuda."
    return kind
