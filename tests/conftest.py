import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.buckets.server import variables

# Set before any framework is imported, and inherited by child processes: no probing of cloud
# metadata, no model hub, and process groups on loopback.
os.environ.update(
    NO_GCE_CHECK="true",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TF_CPP_MIN_LOG_LEVEL="2",
    OMP_NUM_THREADS="1",  # The models are tiny, and threads that spin slow the other worker down.
)
# Any cloud client that a test builds by mistake has dummy credentials and a loopback endpoint.
os.environ.update(variables(9))
# Only `make test-gpu` names a device. All other tests stay on the CPU.
if not os.environ.get("AGNOLOAD_TEST_DEVICE"):
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")

# A forked worker must not collect the garbage of earlier tests. A tf.data iterator among it would
# wait for ever for a thread that only the parent has.
os.register_at_fork(after_in_child=gc.freeze)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("AGNOLOAD_CACHE", str(tmp_path_factory.mktemp("cache")))


def pytest_make_parametrize_id(val):
    """Name bytes by their size. Gzip's hold the time, and all workers must see the same names."""
    return f"{len(val)} bytes" if isinstance(val, bytes) else None
