"""What a failed request means: whether it may pass, and the error that names its cause."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

CREDENTIALS = "Credentials:"
"""Begins the `kind` of a failure to get credentials, for which the bucket was never asked."""

_SECRET_NAME = re.compile("key|secret|token|password|credential|sas|auth|cookie", re.IGNORECASE)
_SECRET_OPTION = (
    r"(?<!-)(?:\w*(?:secret|password|(?:access|account|sas)_key)\w*|key"
    r"|(?:\w*(?:session|bearer|sas)_)?token)"
)
# Where obstore asks for credentials by itself.
_CREDENTIAL_SERVICE = re.compile(
    r"performing token request|/latest/(api/token|meta-data/iam)|Action=AssumeRole|169\.254\.170\."
)
_EXPIRED = re.compile(
    r"ExpiredToken|TokenRefreshRequired|(?i:(request|token|signature) (has|is) expired)"
    r"|not valid in the specified time frame"
)
_UNTRUSTED = re.compile("InvalidCertificate|CERTIFICATE_VERIFY_FAILED")
_BROKEN = re.compile("Connect|Timeout|Transport|ChunkedEncoding|RetrievalError")
_HOPELESS = re.compile(r"OfflineMode|InvalidMessage\(|kind: (Builder|Redirect)\b")
_BUSY = re.compile(r"<Code>(RequestTimeout|ConditionalRequestConflict|OperationAborted)<")


class Failure(NamedTuple):
    """A client's error, secrets and all.

    Attributes:
        kind: The names of its class and of that one's bases.
        pause: The seconds for which the server asked to be left alone.
    """

    kind: str
    text: str
    pause: float = 0.0

    @classmethod
    def of(cls, error: BaseException, prefix: str = "") -> Self:
        # Errors of HTTP libraries share no class, but most carry the response.
        response = getattr(error, "response", error)
        if isinstance(response, dict):  # botocore
            code = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            code = getattr(response, "status_code", 503 * getattr(error, "retryable", False))
        headers = getattr(response, "headers", None) or {}
        asked = re.search(
            r"\bt=(\d+)", f"t={headers.get('Retry-After')};{headers.get('RateLimit')}"
        )
        kinds = " ".join(k.__name__ for e in (error, error.__cause__) for k in type(e).__mro__)
        pause = float(asked[1]) if asked and code == 429 else 0.0
        return cls(prefix + kinds, f"{code or ''} {error}".strip(), pause)

    @property
    def code(self) -> int:
        """The HTTP status, or 0."""
        status = re.search(r"(?:^|status code: |status: )([45]\d\d)\b", self.text)
        return int(status[1]) if status else 0

    @property
    def lacks_credentials(self) -> bool:
        return self.kind.startswith(CREDENTIALS) or bool(_CREDENTIAL_SERVICE.search(self.text))

    @property
    def is_expiry(self) -> bool:
        """Whether new credentials may help."""
        return self.code == 401 or (self.code in (400, 403) and bool(_EXPIRED.search(self.text)))

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed later, with nothing put right by the user."""
        if code := self.code:
            is_down = code >= 500 and code not in (501, 505)
            return is_down or code in (408, 429) or bool(_BUSY.search(self.text))
        if _UNTRUSTED.search(self.text) or _HOPELESS.search(self.kind + self.text):
            return False
        return "HttpError {" in self.text or bool(_BROKEN.search(self.kind))

    @property
    def lacks_conditions(self) -> bool:
        """Whether a service has refused a put because it cannot make one conditional."""
        words = r"<Code>(NotImplemented|NotSupported|Unsupported\w*|ConditionHeadersNotSupported)<"
        is_named = self.code == 400 and re.search(f"{words}|If-None-Match", self.text)
        return self.code == 501 or "NotImplemented" in self.kind or bool(is_named)


class RemoteError(OSError):
    """A request failed. Like the system's errors it has an `errno`, which is not shown."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}." if self.filename else str(self.strerror)


class MissingError(RemoteError, FileNotFoundError):
    """There is no such bucket, or it cannot be listed."""


class NoObjectError(MissingError):
    """The bucket has no such object."""


class RefusedError(RemoteError, PermissionError):
    """The credentials do not allow this request, though they may allow another."""


class CredentialsError(RemoteError, PermissionError):
    """There are no credentials, or none that allow any request."""


def no_object(url: object) -> NoObjectError:
    return NoObjectError(errno.ENOENT, "There is no such object. Check the URL", str(url))


def replaced(url: object) -> ValueError:
    return ValueError(
        f"{url} has changed since it was opened: it was replaced, so its lengths may no longer "
        "hold. Put the old version back, or open the source again and plan again."
    )


_SIGN_IN = {
    "s3": "Set AWS_PROFILE or AWS_ACCESS_KEY_ID, run `aws sso login`, or give this host a role.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`, or "
    "give this host a service account.",
    "az": "Set AZURE_STORAGE_ACCOUNT_KEY or another of the AZURE_* variables, or give this host "
    "an identity.",
    "hf": "Set HF_TOKEN or run `hf auth login`, and accept the terms of a gated repository.",
    "ht": "If the URL is signed, sign it again.",
}
_PAYER = {
    "s3": "storage_options={'request_payer': True}",
    "gs": "storage_options={'client_options': {'default_headers': {'x-goog-user-project': ...}}}",
}


def explain(url: object, verb: str, failure: Failure, options: Mapping[str, object]) -> Exception:
    """The error for a request that has failed. It names the object, the cause and the way out."""
    kind, text, code, cause = failure.kind, failure.text, failure.code, cause_of(failure, options)
    cloud = str(url)[:2].replace("ab", "az")
    sign_in = _SIGN_IN.get(cloud, "Pass credentials in storage_options=.")
    if cloud in ("s3", "gs", "az"):
        sign_in += " For public data pass storage_options={'anon': True}."

    def cannot(why: str) -> str:
        return f"Cannot {verb} {url}: {why}"

    if _UNTRUSTED.search(text):
        return RemoteError(
            errno.EIO,
            cannot(
                "the server's TLS certificate is not trusted, has expired or is for another name. "
                "For a private authority or a proxy, set SSL_CERT_FILE and REQUESTS_CA_BUNDLE to a "
                "file that holds its certificate."
            ),
        )
    if failure.lacks_credentials:  # Before all else: the status is not the bucket's.
        return CredentialsError(
            errno.EACCES, cannot(f"no credentials were found ({cause}). {sign_in}")
        )
    if code in (400, 401, 403) and _EXPIRED.search(text):
        return CredentialsError(errno.EACCES, cannot(f"the credentials have expired. {sign_in}"))
    if re.search("without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint", text):
        region = re.search(r"<Region>([\w-]+)<|expecting (?:'|&apos;)([\w-]+)", text)
        right = f"the region {region[1] or region[2]}" if region else "another region"
        advice = "Set AWS_REGION, or pass storage_options={'region': ...}."
        return RemoteError(errno.EINVAL, cannot(f"the bucket is in {right}. {advice}"))
    if code in (400, 403) and re.search(r"UserProjectMissing|(?i:requester ?pays)", text):
        advice = f"To pay for the requests, pass {_PAYER.get(cloud, _PAYER['s3'])}."
        return CredentialsError(errno.EACCES, cannot(f"the bucket is requester pays. {advice}"))
    if "RequestTimeTooSkewed" in text:
        return CredentialsError(errno.EACCES, cannot("this host's clock is wrong. Set it."))
    if re.search("<Code>(BlobArchived|BlobBeingRehydrated|InvalidObjectState)<", text):
        return RemoteError(errno.EIO, cannot(f"it is archived ({cause}). Restore it first."))
    if re.search("NoSuchBucket|ContainerNotFound", text):
        return MissingError(errno.ENOENT, f"There is no bucket for {url}. Check the URL.")
    if re.search("(Repository|Revision)NotFound", kind) and "Gated" not in kind:
        why = "there is no such repository or revision, or it is private. Check the URL."
        return MissingError(errno.ENOENT, cannot(f"{why} {sign_in}"))
    if "FileNotFoundError" in kind or code == 404:
        return no_object(url)
    if "Exists" in kind and verb == "write" and not failure.may_pass:
        return FileExistsError(errno.EEXIST, "The object is there already", str(url))
    if "Precondition" in kind or code in (412, 416):
        return replaced(url)
    if "Permission" in kind or "Unauthenticated" in kind or code in (401, 403):
        if cloud == "s3":
            sign_in += f" If the bucket is requester pays, pass {_PAYER['s3']}."
        return RefusedError(
            errno.EACCES,
            f"Access to {url} was refused ({cause}). This host needs credentials that may {verb} "
            f"it. {sign_in}",
        )
    if "ImportError" in kind or "Protocol not known" in text:
        return ModuleNotFoundError(
            f"{url} needs a package for its scheme, which is not installed ({cause}). Check the "
            "URL, or install the fsspec file system for it."
        )
    if (
        "MissingContentLength" in text
        or "Transcoded" in kind
        or (cloud == "gs" and _lacks_ranges(text))
    ):
        return ValueError(
            cannot(
                "the server gives neither its stored size nor ranges of it, as under gzip "
                "transcoding. Store it with no Content-Encoding, or download it."
            )
        )
    if _lacks_ranges(text):
        return ValueError(f"The server of {url} does not serve byte ranges. Download the file.")
    if failure.may_pass:
        advice = (
            "The server's quota is spent" if code == 429 else "Check the network and the endpoint"
        )
        return RemoteError(
            errno.EIO,
            f"Cannot {verb} {url}, and no more retries are made: {cause}. {advice}. Then run "
            "again: a run resumes from its last state.",
        )
    if not code and re.search("Configuration|TypeError|ValueError|InvalidPath|^BaseError", kind):
        return ValueError(cannot(f"{cause}. Check the URL and storage_options=."))
    return RemoteError(errno.EIO, cannot(f"{cause}."))


def _lacks_ranges(text: str) -> bool:
    return "Range request not supported" in text or "non-partial response" in text


def cause_of(failure: Failure, options: Mapping[str, object]) -> str:
    """The first line of an error, without response bodies and credentials.

    >>> failure = Failure("", "GET https://me:pw@host/a?sig=x1 refused hunter22")
    >>> cause_of(failure, {"key": "hunter22"})
    'GET https://host/a refused ***'
    """
    text = failure.text
    for secret in sorted({*_secrets(options), *_secrets(os.environ)}, key=len, reverse=True):
        text = text.replace(secret, "***")
    # obstore says what became of a connection only in the details that follow.
    code = re.search(
        r"<Code>(\w+)</Code>|\b(dns error|ConnectionRefused|TimedOut|InvalidMessage)\b", text
    )
    text = re.sub(r"<.*|(?<=[^\s<])\?\S*|(?<=://)[^/\s]*@", "", text.strip().partition("\n")[0])
    text = re.sub(r"^.*Server returned non-2xx status code: ", "", text)
    return text[:400].rstrip(" .:") + (f", {code[1] or code[2]}" if code else "")


def without_secrets(text: str) -> str:
    """A message without the passwords and queries of URLs, or the values of keys and tokens.

    >>> without_secrets("unknown: https://me:p/w@host/a?sig=1 --flag secret=abc hf://a/b@main")
    'unknown: https://host/a --flag secret=*** hf://a/b@main'
    """
    text = re.sub(r"(?<=://)[^\s/:]*:(?!\d+/)\S*@|(?:(?<=http://)|(?<=https://))[^\s/]*@", "", text)
    text = re.sub(r"""(https?://[^\s?]*)\?[^\s'"]+""", r"\1", text)
    return re.sub(rf"(?i)\b({_SECRET_OPTION}=)[^\s'\"]+", r"\1***", text)


def _secrets(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 5 and _SECRET_NAME.search(str(name)):
            yield from [] if os.path.isfile(value) else [value]  # A file's name is no secret.
