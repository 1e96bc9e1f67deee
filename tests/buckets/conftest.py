import os

import numpy as np
import pytest

from agnoload import write_store
from tests.buckets.server import Server, variables


def point_clients_at(port, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "STORAGE_EMULATOR")):
            monkeypatch.delenv(name)
    for name, value in variables(port).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server with the empty bucket "corpus", to which every client is pointed."""
    (tmp_path / "buckets/corpus").mkdir(parents=True)
    server = Server(tmp_path / "buckets")
    point_clients_at(server.port, monkeypatch)
    monkeypatch.setenv("AGNOLOAD_CACHE", str(tmp_path / "cache"))
    yield server
    server.close()


@pytest.fixture
def bucket(server):
    """The folder that holds the objects of "corpus"."""
    return server.root / "corpus"


@pytest.fixture
def documents(bucket):
    """Examples of 1 to 399 tokens, 160 kB in all, which are the store s3://corpus/web."""
    random = np.random.default_rng(0)
    examples = [{"tokens": random.integers(300, 50_000, n)} for n in random.integers(1, 400, 400)]
    write_store(bucket / "web", examples)
    return examples


@pytest.fixture(scope="module")
def moto_port():
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    yield moto.get_host_and_port()[1]
    moto.stop()


@pytest.fixture
def s3(moto_port, monkeypatch, tmp_path):
    """The URL of a new bucket in moto."""
    import boto3

    point_clients_at(moto_port, monkeypatch)
    monkeypatch.setenv("AGNOLOAD_CACHE", str(tmp_path / "cache"))
    name = os.urandom(8).hex()
    boto3.client("s3", endpoint_url=f"http://127.0.0.1:{moto_port}").create_bucket(Bucket=name)
    return f"s3://{name}"
