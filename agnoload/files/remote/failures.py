"""From a client's error to ours, which names the object and the way out, and holds no secret."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile("key|secret|token|password|credential|sas|auth|cookie", re.IGNORECASE)


class RemoteError(OSError):
    """A request failed. Like the system's errors it has an `errno`, which is not shown."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}." if self.filename else str(self.strerror)


class MissingError(RemoteError, FileNotFoundError):
    pass


class NoBucketError(MissingError):
    pass


class RefusedError(RemoteError, PermissionError):
    pass


def replaced(url: object) -> ValueError:
    return ValueError(
        f"{url} has changed since it was opened: it was replaced, so its lengths may no longer "
        "hold. Put the old version back, or open the source again and plan again."
    )


def explain(url: object, verb: str, kind: str, text: str, options: Mapping[str, Any]) -> Exception:
    """The error for a request that failed with an exception of this class name and text."""
    status = re.search(r"(?:^|status code: |status: )([45]\d\d)\b", text)
    code = int(status[1]) if status else 0
    cause = _without_secrets(text, options)
    if re.search("NoSuchBucket|ContainerNotFound", text):
        return NoBucketError(errno.ENOENT, f"There is no bucket for {url}. Check the URL.")
    if "FileNotFoundError" in kind or code == 404:
        return MissingError(errno.ENOENT, "There is no such object. Check the URL", str(url))
    if "Exists" in kind:
        return FileExistsError(errno.EEXIST, "The object is there already", str(url))
    if "Precondition" in kind or code in (412, 416):
        return replaced(url)
    if "Permission" in kind or "Unauthenticated" in kind or code in (401, 403):
        return RefusedError(
            errno.EACCES,
            f"Access to {url} was refused. Check that this host's credentials may {verb} it. They "
            "come from the cloud's usual variables or storage_options=; for public data pass "
            "storage_options={'anon': True}.",
        )
    if "ImportError" in kind or "Protocol not known" in text:
        return ModuleNotFoundError(
            f"{url} needs a package for its scheme, which is not installed ({cause}). Check the "
            "URL, or install the fsspec file system for it."
        )
    if re.search("Configuration|TypeError|ValueError|InvalidPath|^BaseError", kind):
        return ValueError(f"Cannot {verb} {url}: {cause}. Check the URL and storage_options=.")
    if "Range request not supported" in text or "non-partial response" in text:
        return ValueError(f"The server of {url} does not serve byte ranges. Download the file.")
    if re.search(r"/latest/api/token|computeMetadata|/metadata/identity", text):
        return RefusedError(
            errno.EACCES,
            f"There are no credentials for {url}. Set the cloud's usual variables or pass "
            "storage_options=; for public data pass storage_options={'anon': True}.",
        )
    return RemoteError(
        errno.EIO,
        f"Cannot {verb} {url}, and no more retries are made: {cause}. Check the network, the "
        "endpoint and the region, and run again: a run resumes from its last state.",
    )


def _without_secrets(text: str, options: Mapping[str, Any]) -> str:
    """The first line of an error, without queries, passwords, response bodies and credentials.

    >>> _without_secrets("GET https://me:pw@host/a?sig=x1 refused hunter22", {"key": "hunter22"})
    'GET https://host/a refused ***'
    """
    for secret in sorted({*_secrets(options), *_secrets(os.environ)}, key=len, reverse=True):
        text = text.replace(secret, "***")
    code = re.search(r"<Code>(\w+)</Code>", text)
    text = re.sub(r"<.*|(?<=[^\s<])\?\S*|(?<=://)[^/\s]*@", "", text.strip().partition("\n")[0])
    return text[:400].rstrip(" .:") + (f" ({code[1]})" if code else "")


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 5 and _SECRET_NAME.search(str(name)):
            yield value
