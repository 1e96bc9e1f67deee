import os
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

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
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)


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
def secure(server, tmp_path):
    """The same answers over TLS. `certificate` is the file of one that it signed itself."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    days = [datetime.now(UTC) + timedelta(days) for days in (-1, 1)]
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *days)
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    path = tmp_path / "test.pem"
    path.write_bytes(certificate + key.private_bytes(pem, form, serialization.NoEncryption()))
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(path)
    secure = Server(server.root, tls=tls)
    secure.certificate, secure.answer = str(path), lambda *request: server.answer(*request)
    yield secure
    secure.close()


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
