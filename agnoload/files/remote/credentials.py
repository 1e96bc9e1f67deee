"""From `storage_options` and the environment to obstore's options, and to credentials that renew.

obstore is left with the credentials that are given outright, and with Azure's. All others are found
by botocore or google-auth, or come from the user's `credential_provider`. Those run in this
process, and the `fetcher` process asks for their result.
"""

import json
import os
import threading
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from agnoload.core.extras import needs_extra
from agnoload.files.providers import Credential, Renew, call_provider
from agnoload.files.remote.errors import CREDENTIALS, Failure

if TYPE_CHECKING:
    from google.auth.transport import Response

Options = Mapping[str, Any]

# What fsspec calls the options that people pass most often.
_ALIASES = {
    "anon": "skip_signature",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "requester_pays": "request_payer",
}
_PREFIXES = {"s3": ("aws_",), "gs": ("google_",), "az": ("azure_storage_", "azure_")}
_OBSTORE_S3_SERVICES = (
    "metadata_endpoint",
    "container_credentials",
    "web_identity",
    "sts_endpoint",
)
_GOOGLE_ACCOUNT = ("service_account", "service_account_path", "service_account_key")
# Without an account, obstore reads the default credentials, and fails at most types of them.
_NO_GOOGLE_ACCOUNT = json.dumps(
    {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
)
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_PING_SECONDS = 2  # google-auth pings the metadata server three times before it gives up.
_FAILED_SECONDS = 1.0  # All the requests that wait for credentials share one failure.


class Provider:
    """Gives the credential to use now, with the time at which to ask again."""

    def __init__(self, renew: Renew) -> None:
        self._renew, self._lock = renew, threading.Lock()
        self._held: Credential = {}
        self._failure, self._retry_at = Failure("", ""), 0.0

    def __call__(self) -> Credential | Failure:
        with self._lock:
            if time.monotonic() >= self._retry_at:
                try:
                    self._held = call_provider(self._renew)
                    return self._until_half_life()
                except Exception as error:
                    self._failure = Failure.of(error, CREDENTIALS)
                    self._retry_at = time.monotonic() + _FAILED_SECONDS
            expiry = self._held.get("expires_at")
            is_good = isinstance(expiry, datetime) and expiry.timestamp() > time.time()
            return self._until_half_life() if is_good else self._failure

    def _until_half_life(self) -> Credential:
        if (expiry := self._held.get("expires_at")) is not None:
            expiry = datetime.fromtimestamp((time.time() + expiry.timestamp()) / 2, UTC)
        return self._held | {"expires_at": expiry}


class Client:
    """How one cloud is reached: obstore's `options`, and the `provider` if it needs one."""

    def __init__(self, scheme: str, given: Options) -> None:
        self.cloud = scheme[:2].replace("ab", "az")
        given = {**given.get("config", {}), **given}
        self.options = {_ALIASES.get(name, name): given[name] for name in given if name != "config"}
        renew = self.options.pop("credential_provider", None)
        if renew is not None and not callable(renew):
            raise TypeError("credential_provider should be a function that returns credentials")
        self._add(**getattr(renew, "config", None) or {})
        if self.cloud == "s3":
            renew = renew or self._through_botocore()
        elif self.cloud == "gs":
            renew = self._through_google_auth(renew)
        self.provider = None if renew is None or self.is_on("skip_signature") else Provider(renew)

    def setting(self, *names: str, variables: bool = True) -> str:
        """The value of an option or else of its variable, under any of these names."""
        prefixes = _PREFIXES.get(self.cloud, ())
        keys = [prefix + name for name in names for prefix in ("", *prefixes)]
        given = {name.lower(): value for name, value in self.options.items()}
        found = [given.get(key) for key in keys]
        found += [os.environ.get(k.upper()) for k in keys if variables and k.startswith(prefixes)]
        return next((str(value) for value in found if value not in (None, "")), "")

    def is_on(self, name: str) -> bool:
        return self.setting(name).lower() in ("true", "1", "yes", "y", "on", "requester")

    def _add(self, **defaults: object) -> None:
        self.options |= {k: v for k, v in defaults.items() if v and not self.setting(k)}

    def _through_botocore(self) -> Renew | None:
        profile = self.options.pop("profile", None)
        is_given = self.setting("access_key_id", variables=not profile)
        is_obstores = any(word in name for name in self.options for word in _OBSTORE_S3_SERVICES)
        is_settled = is_given or is_obstores or self.is_on("skip_signature")
        if is_settled and not (profile or os.environ.get("AWS_PROFILE")):
            return None
        with needs_extra("cloud"):
            from botocore.configprovider import ConfiguredEndpointProvider
            from botocore.exceptions import NoCredentialsError
            from botocore.session import Session

        session = Session(profile=profile)
        config = session.get_scoped_config()
        if not self.setting("default_region"):
            self._add(region=config.get("region"))
        if not self.setting("endpoint_url", "endpoint_url_s3"):
            self._add(
                endpoint=ConfiguredEndpointProvider(session.full_config, config, "s3").provide()
            )
        if is_settled:
            return None
        if region := self.setting("region"):  # For STS. botocore does not read AWS_REGION.
            session.set_config_variable("region", region)
        if service := self.setting("metadata_endpoint"):
            session.set_config_variable("ec2_metadata_service_endpoint", service)
        if session.get_config_variable("metadata_service_num_attempts") == 1:
            session.set_config_variable("metadata_service_num_attempts", 3)  # A host may be busy.

        def renew() -> Credential:
            if (found := session.get_credentials()) is None:
                raise NoCredentialsError()
            key, secret, token, *_ = found.get_frozen_credentials()
            keys = {"access_key_id": key, "secret_access_key": secret, "token": token}
            return keys | {"expires_at": getattr(found, "_expiry_time", None)}

        return renew

    def _through_google_auth(self, renew: Renew | None) -> Renew | None:
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            self.options = {"base_url": emulator, "skip_signature": True} | self.options
        if self.setting(*_GOOGLE_ACCOUNT) or os.environ.get("SERVICE_ACCOUNT"):
            return renew
        self.options["service_account_key"] = _NO_GOOGLE_ACCOUNT
        path = self.setting("application_credentials", variables=False)
        if (
            renew
            or self.is_on("skip_signature")
            or self.setting("bearer_token", variables=not path)
        ):
            return renew
        return _GoogleCredentials(path)


class _GoogleCredentials:
    """Those of a file, or else the application's default ones."""

    def __init__(self, path: str) -> None:
        with needs_extra("cloud"):
            import requests  # noqa: F401  # google-auth would hide that it is missing.
            from google.auth.transport.requests import Request

        self._path, self._request = path, Request()
        self._found: Any = None

    def __call__(self) -> Credential:
        import google.auth
        from google.auth.credentials import with_scopes_if_required

        if self._found is None:
            # Scopes come afterwards. With them, google-auth asks a server for the project's name.
            if self._path:
                found, _ = google.auth.load_credentials_from_file(self._path)
            else:
                found, _ = google.auth.default(request=self._ping)
            self._found = with_scopes_if_required(found, [_GOOGLE_SCOPE])
        if not self._found.valid:
            self._found.refresh(self._request)
        expiry = self._found.expiry
        return {"token": self._found.token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}

    def _ping(self, *arguments: object, **options: object) -> "Response":
        return self._request(*arguments, **options | {"timeout": _PING_SECONDS})
