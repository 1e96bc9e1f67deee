"""Requests to a bucket, and the errors that they end in.

obstore makes those to the clouds and the web, in the `fetcher` process. fsspec makes the rest.
"""

import errno
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from agnoload.core.extras import needs_extra

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

OBSTORE_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "http", "https")
_SECRET_NAME = re.compile("key|secret|token|password|credential|sas|auth|cookie", re.IGNORECASE)

Request = tuple[Any, ...]
"""A verb, the key of an object within its bucket, and the verb's arguments.

- `("stat", key)` gives the status: the size, and a string that differs between versions.
  That is empty if the server tells none apart.
- `("list", key)` gives `{key: status}` for a folder's children, with None for a folder.
- `("get", key, begin, end, status)` gives the bytes, or None if the status is no longer that.
- `("put", key, content, replace)` uploads bytes or a local file. It appears whole or not at all.
- `("delete", key)`.
"""


class RequestError(Exception):
    """Its arguments are the class name and the text of the client's error, secrets and all."""


def submit(root: str, options: Mapping[str, Any], requests: Sequence[Request]) -> list[Future[Any]]:
    """Start requests to the bucket `root`, such as "s3://corpus", without waiting for them."""
    if root.partition(":")[0] in OBSTORE_SCHEMES:
        return _FETCHER.get().submit(root, options, requests)
    calls = [partial(_through_fsspec, root, options, request) for request in requests]
    return list(map(_THREADS.get().submit, calls))


class PerProcess(Generic[T]):
    """A value that each process makes when it first asks for it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._value: T | None = None

    def get(self) -> T:
        with self._lock:
            if self._value is None:
                self._value = self._make()
            return self._value


@dataclass
class Traffic:
    """What this process has asked of buckets and web servers. `TRAFFIC.get()` gives it."""

    bytes_fetched: int = 0
    retries: int = 0


TRAFFIC = PerProcess(Traffic)


class Background:
    """Runs calls on a few threads, oldest first.

    Unlike a `ThreadPoolExecutor`, it does not hold up the exit for reads that nobody awaits.
    """

    def __init__(self, threads: int) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        for _ in range(threads):
            threading.Thread(target=self._work, name="agnoload-fetch", daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    def _work(self) -> None:
        while True:
            future, call = self._calls.get()
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del future, call  # An idle thread must not keep a copy in use.


class _Fetcher:
    """This process's end of the connection to its `fetcher` process."""

    def __init__(self) -> None:
        import importlib.util
        import multiprocessing
        import subprocess

        from agnoload.files.remote import fetcher

        with needs_extra("cloud"):
            if importlib.util.find_spec("obstore") is None:
                raise ModuleNotFoundError(name="obstore")
        self._variables = fetcher.VARIABLES
        self._connection, theirs = multiprocessing.Pipe()
        self._waiting: dict[int, Future[Any]] = {}
        self._count, self._has_ended, self._lock = 0, False, threading.Lock()
        if hasattr(os, "fork"):
            self._process = subprocess.Popen(
                [sys.executable, "-P", fetcher.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # A Ctrl-C is for the program to handle.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
            theirs.close()
        else:
            threading.Thread(target=fetcher.serve, args=[theirs], daemon=True).start()
        threading.Thread(target=self._receive, name="agnoload-fetch", daemon=True).start()

    def submit(
        self, root: str, options: Mapping[str, Any], requests: Sequence[Request]
    ) -> list[Future[Any]]:
        variables = {k: os.environ[k] for k in os.environ if k.startswith(self._variables)}
        settings = pickle.dumps((root, options, variables))
        futures: list[Future[Any]] = [Future() for _ in requests]
        with self._lock:
            if self._has_ended:
                return submit(root, options, requests)
            first, self._count = self._count, self._count + len(requests)
            self._waiting.update(enumerate(futures, first))
            with suppress(OSError):  # `_receive` fails them all.
                self._connection.send((first, settings, requests))
        return futures

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                for number, value, failure in self._connection.recv():
                    future = self._waiting.pop(number)
                    if failure:
                        future.set_exception(RequestError(*failure))
                    else:
                        TRAFFIC.get().bytes_fetched += len(value) if type(value) is bytes else 0
                        future.set_result(value)
        _FETCHER.forget()  # The next request starts another process.
        with self._lock:
            self._has_ended = True
        ending = f"the process that fetches data ended with status {self._process.wait()}"
        for future in self._waiting.values():
            future.set_exception(RequestError("ChildProcessError", ending))


_FETCHER = PerProcess(_Fetcher)
_THREADS = PerProcess(lambda: Background(32))
_FSSPEC_PAUSES = (0.2, 1, 2, 5, *[10] * 12)
# The keys under which file systems give something that changes with the content.
_VERSION_KEYS = ("blob_id", "ETag", "etag", "sha", "generation", "mtime", "modify", "created")


def _through_fsspec(root: str, options: Mapping[str, Any], request: Request) -> Any:
    import fsspec

    verb, key, *arguments = request
    pauses = iter(_FSSPEC_PAUSES)
    while True:
        try:
            system, path = fsspec.url_to_fs(f"{root}/{key}", **options)
            return _answer(system, path, verb, *arguments)
        except Exception as error:
            # Errors of HTTP libraries share no class, but most carry the response.
            code = getattr(getattr(error, "response", error), "status_code", 0)
            kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
            broke = any(word in kinds for word in ("Connection", "Timeout", "Transport"))
            if not (broke or code == 429 or code >= 500) or not (pause := next(pauses, 0)):
                raise RequestError(kinds, f"{code or ''} {error}".strip()) from None
        time.sleep(pause)


def _status(info: Mapping[str, Any]) -> tuple[int, str]:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    # One file system may give a time as a number in a listing, and as a datetime elsewhere.
    return int(info["size"]), str(version.timestamp() if isinstance(version, datetime) else version)


def _answer(system: "AbstractFileSystem", path: str, verb: str, *arguments: Any) -> Any:
    if verb == "get":
        begin, end, status = arguments
        with system.open(path, "rb", cache_type="none") as file:  # So that nothing is read ahead.
            file.seek(begin)
            data = file.read(end - begin)
        system.invalidate_cache(path)
        return data if _status(system.info(path)) == tuple(status) else None
    system.invalidate_cache(path)
    if verb == "stat":
        if (info := system.info(path))["type"] == "directory":
            raise FileNotFoundError(path)
        return _status(info)
    if verb == "list":
        found = [info for info in system.ls(path, detail=True) if info["name"] != path]
        return {i["name"]: None if i["type"] == "directory" else _status(i) for i in found}
    if verb == "delete":
        return system.rm_file(path)
    content, replace = arguments
    if not replace and system.exists(path):
        raise FileExistsError(path)
    system.makedirs(path.rpartition("/")[0], exist_ok=True)
    if isinstance(content, Path):
        return system.put_file(str(content), path)
    return system.pipe_file(path, content)


class RemoteError(OSError):
    """A request failed. Like the system's errors it has an `errno`, which is not shown."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}." if self.filename else str(self.strerror)


class MissingError(RemoteError, FileNotFoundError):
    """There is no such bucket, or it cannot be listed."""


class NoObjectError(MissingError):
    """The bucket has no such object."""


class RefusedError(RemoteError, PermissionError):
    """The credentials are missing, or do not allow the request."""


def replaced(url: object) -> ValueError:
    return ValueError(
        f"{url} has changed since it was opened: it was replaced, so its lengths may no longer "
        "hold. Put the old version back, or open the source again and plan again."
    )


def explain(url: object, verb: str, kind: str, text: str, options: Mapping[str, Any]) -> Exception:
    """The error for a request that failed with an exception of this class name and text.

    It names the object and the way out, and holds no secret.
    """
    status = re.search(r"(?:^|status code: |status: )([45]\d\d)\b", text)
    code = int(status[1]) if status else 0
    cause = _without_secrets(text, options)
    if re.search("NoSuchBucket|ContainerNotFound", text):
        return MissingError(errno.ENOENT, f"There is no bucket for {url}. Check the URL.")
    if "FileNotFoundError" in kind or code == 404:
        return NoObjectError(errno.ENOENT, "There is no such object. Check the URL", str(url))
    if "Exists" in kind:
        return FileExistsError(errno.EEXIST, "The object is there already", str(url))
    if "Precondition" in kind or code in (412, 416):
        return replaced(url)
    # A client that finds no credentials asks the machine's metadata server last.
    has_none = re.search(r"/latest/api/token|computeMetadata|/metadata/identity", text)
    if has_none or "Permission" in kind or "Unauthenticated" in kind or code in (401, 403):
        return RefusedError(
            errno.EACCES,
            f"Access to {url} was refused. Check that this host has credentials that may {verb} "
            "it, in the cloud's usual variables or in storage_options=. For public data pass "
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
