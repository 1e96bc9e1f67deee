"""Credentials through botocore and google-auth, with every service of theirs on loopback."""

import hashlib
import itertools
import json
import pickle
import re
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

import agnoload as ag
from tests.buckets.server import SECRET
from tests.sources.writers import plain


def soon(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


class Services:
    """STS, SSO and Google's token services. Each credential has a number, and lasts `seconds`."""

    def __init__(self, server, folder):
        self.server, self.folder, self.url = server, folder, f"http://127.0.0.1:{server.port}"
        self.issued, self.seconds, self.status = 0, 3600, 200
        self._objects, server.answer = server.answer, self.answer

    def answer(self, method, key, query, headers, body):
        if key.startswith("corpus"):
            return self._objects(method, key, query, headers, body)
        google = {"Metadata-Flavor": "Google"}
        if (method, key) == ("GET", ""):
            return 200, google, b""
        if self.status != 200:
            return self.status, google, b"Not here"
        self.issued += 1
        name, until = f"issued-{self.issued}", soon(self.seconds)
        if not key:
            values = {"AccessKeyId": name, "SecretAccessKey": SECRET, "SessionToken": SECRET}
            inner = "".join(f"<{k}>{v}</{k}>" for k, v in (values | {"Expiration": until}).items())
            inner = f"<AssumeRoleResult><Credentials>{inner}</Credentials></AssumeRoleResult>"
            return 200, {}, f"<AssumeRoleResponse>{inner}</AssumeRoleResponse>".encode()
        role = {"accessKeyId": name, "secretAccessKey": SECRET, "sessionToken": SECRET}
        role["expiration"] = int(time.time() + self.seconds) * 1000
        found = {"roleCredentials": role, "accessToken": name, "expireTime": until}
        found |= {"access_token": name, "expires_in": self.seconds}
        return 200, {"Content-Type": "application/json"}, json.dumps(found).encode()

    def write(self, name, content):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return str(path)

    def signer(self):
        """The key or the token of the last request for an object."""
        headers = [h for target, h in self.server.heard if target.startswith("/corpus")][-1]
        return re.search(r"(?:Credential=|Bearer )([\w-]+)|$", headers.get("authorization", ""))[1]


@pytest.fixture
def services(server, secure, documents, tmp_path, monkeypatch):
    """A host with no credentials. Every address at which a client could ask for some is here."""
    from botocore.credentials import SSOProvider
    from botocore.tokens import SSOTokenProvider
    from google.auth.compute_engine import _metadata

    services, host = Services(server, tmp_path), f"127.0.0.1:{server.port}"
    monkeypatch.setattr(_metadata, "_GCE_METADATA_HOST", host)  # These are read on import.
    monkeypatch.setattr(_metadata, "_NO_GCE_CHECK", False)
    for provider in (SSOProvider, SSOTokenProvider):
        monkeypatch.setattr(provider, "_SSO_TOKEN_CACHE_DIR", str(tmp_path / "sso"))
    services.secure_url = f"https://127.0.0.1:{secure.port}"
    urls = ["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"]
    urls += ["http_proxy", "https_proxy"]  # So that no request could leave the machine.
    settings = dict.fromkeys(urls, services.url) | {
        "REQUESTS_CA_BUNDLE": secure.certificate,
        "no_proxy": "127.0.0.1",
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_IP": host,
        "AZURE_MSI_ENDPOINT": f"{services.url}/metadata/identity/oauth2/token",
        "IDENTITY_ENDPOINT": f"{services.url}/metadata/identity/oauth2/token",
        "CLOUDSDK_CONFIG": str(tmp_path),
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "EC2_METADATA_DISABLED"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    monkeypatch.delenv("AZURE_STORAGE_TOKEN")
    yield services
    assert all(target.startswith("/") for target, _ in server.heard)  # None came by the proxy.


def keys(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = {SECRET}\n"


def open_web(scheme, **options):
    return ag.open_source(f"{scheme}://corpus/web", cache_limit=0, storage_options=options)


def test_a_profile_gives_keys_a_region_and_an_endpoint(services, documents, monkeypatch):
    place = f"region = eu-west-3\nendpoint_url = {services.url}\n"
    services.write(
        "config", f"[profile a]\n{keys('of-a')}{place}[profile b]\n{keys('of-b')}{place}"
    )
    monkeypatch.setenv("AWS_PROFILE", "a")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for options, signer in [({}, "of-a"), ({"profile": "b"}, "of-b")]:
        assert plain([open_web("s3", **options)[3]]) == plain([documents[3]])
        assert services.signer() == signer
        assert "/eu-west-3/" in services.server.heard[-1][1]["authorization"]
    with pytest.raises(PermissionError, match=r"no credentials.*profile \(c\) could not be found"):
        open_web("s3", profile="c")


def test_keys_that_a_tool_has_renewed_in_their_file_are_taken_up(services, server):
    services.write("config", f"[default]\n{keys('old')}")
    source, expired = open_web("s3"), (400, {}, b"<Error><Code>ExpiredToken</Code></Error>")
    server.fault = lambda method, key: expired if services.signer() == "old" else None
    with pytest.raises(PermissionError, match="credentials have expired"):
        source[0]
    services.write("config", f"[default]\n{keys('new')}")
    source[0]
    assert services.signer() == "new"


def sign_in(kind, services, monkeypatch):
    """Returns the scheme for which this kind of credentials is."""
    role = "role_arn = arn:aws:iam::123456789012:role/reader\n"
    sso = "sso_start_url = start\nsso_region = eu-west-3\nsso_account_id = 1\nsso_role_name = r\n"
    if kind in ("role", "sso"):
        lines = sso if kind == "sso" else f"{role}source_profile = me\n[profile me]\n{keys('me')}"
        services.write("config", f"[default]\nregion = eu-west-3\n{lines}")
        token = {"accessToken": "dummy", "expiresAt": soon(3600)}
        services.write(f"sso/{hashlib.sha1(b'start').hexdigest()}.json", token)
        return "s3"
    account = "v1/projects/-/serviceAccounts/a@b.iam.gserviceaccount.com:generateAccessToken"
    user = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
    monkeypatch.setattr(
        "google.oauth2.credentials._GOOGLE_OAUTH2_TOKEN_ENDPOINT", f"{services.url}/t"
    )
    content = {
        "external_account": {
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{services.url}/token",
            "credential_source": {"file": services.write("subject", "dummy")},
        },
        "impersonated_service_account": {
            "service_account_impersonation_url": f"{services.secure_url}/{account}",
            "source_credentials": user,
        },
    }
    path = services.write("google.json", {"type": kind, **content[kind]})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", path)
    return "gs"


def read_until_renewed(source, services):
    first, deadline = services.signer(), time.monotonic() + 30
    while services.signer() == first and time.monotonic() < deadline:
        time.sleep(0.1)
        source[0]
    assert first.startswith("issued-") and services.signer().startswith("issued-")
    assert services.signer() != first


@pytest.mark.parametrize(
    "kind", ["role", "sso", "external_account", "impersonated_service_account"]
)
def test_credentials_that_expire_are_renewed(services, documents, monkeypatch, kind):
    scheme, services.seconds = sign_in(kind, services, monkeypatch), 2
    assert len(open_web(scheme, anon=True)) == len(documents)
    assert (services.signer(), services.issued) == (None, 0)
    source = open_web(scheme)
    assert plain([source[3]]) == plain([documents[3]])
    read_until_renewed(source, services)


def test_credentials_are_asked_for_once_while_they_last(services, documents, monkeypatch):
    scheme = sign_in("external_account", services, monkeypatch)
    assert plain(open_web(scheme)[n] for n in range(5)) == plain(documents[:5])
    assert services.issued == 1


def test_a_credential_service_that_is_down_for_a_while_is_waited_for(services, monkeypatch):
    scheme, services.seconds = sign_in("external_account", services, monkeypatch), 1
    source, faults = open_web(scheme), iter(["drop"])
    services.server.fault = lambda method, key: next(faults, None) if key == "token" else None
    time.sleep(1)
    read_until_renewed(source, services)
    assert next(faults, None) is None


def test_a_provider_runs_in_this_process_and_is_renewed(services):
    numbers = itertools.count()

    async def provide():
        until = datetime.now(UTC) + timedelta(seconds=0.5)
        return {"token": f"issued-{next(numbers)}", "expires_at": until}

    read_until_renewed(open_web("gs", credential_provider=provide), services)
    assert next(numbers) > 1
    with pytest.raises(PermissionError, match=r"no credentials.*division by zero"):
        open_web("gs", credential_provider=lambda: 1 / 0)


def test_a_provider_that_hangs_ends_in_an_error(services, monkeypatch):
    monkeypatch.setattr("agnoload.files.remote.url.PATIENT_SECONDS", 0.1)
    monkeypatch.setattr("agnoload.files.remote.clients._HUNG_SECONDS", 0)
    done = threading.Event()
    try:
        with pytest.raises(OSError, match="there was no answer"):
            open_web("gs", credential_provider=done.wait, retry_config={"retry_timeout": 0.2})
    finally:
        done.set()


def test_a_source_with_a_provider_goes_to_another_process(services, documents, monkeypatch):
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    sign_in("role", services, monkeypatch)
    services.seconds = 60  # botocore renews at every call, so the other process must be able to.
    provider = Boto3CredentialProvider(boto3.Session())
    pickled, before = pickle.dumps(open_web("s3", credential_provider=provider)), services.issued
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[3]['tokens'].tolist())"
    output = subprocess.check_output([sys.executable, "-c", code], input=pickled, timeout=120)
    assert json.loads(output) == documents[3]["tokens"].tolist()
    assert services.signer() == f"issued-{services.issued}" != f"issued-{before}"


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize("fault", [404, "drop"])
def test_a_host_with_no_credentials_is_told_so_without_retries(
    services, monkeypatch, scheme, fault
):
    monkeypatch.setattr("google.auth._exponential_backoff.time", SimpleNamespace(sleep=bool))
    services.status = 404
    if fault == "drop":
        services.server.fault = lambda method, key: fault
    with pytest.raises(PermissionError, match=f"{scheme}://corpus/web: no credentials were found"):
        open_web(scheme)
    assert 0 < len(services.server.heard) <= 8
