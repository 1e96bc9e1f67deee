"""Requests to cloud storage, and their retries.

obstore makes those to the clouds and the web, in the `fetcher` process. The `hub` module reads the
Hugging Face Hub, and fsspec makes the rest. None of them retries: `Call` does, for all alike.
"""

import itertools
import math
import os
import pickle
import random
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from agnoload.core.extras import needs_extra
from agnoload.files.remote import hub
from agnoload.files.remote.credentials import Client, Options, Provider
from agnoload.files.remote.errors import CREDENTIALS, Failure

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

OBSTORE_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "http", "https")
# How long a request is retried: to a bucket that has not answered yet, and to one that has.
FIRST_SECONDS, OUTAGE_SECONDS = 180.0, 3600.0
_HUNG_SECONDS = 600  # A library or a provider may have no timeout of its own.
_UNATTENDED_RETRIES = 2
# Scanning the environment takes as long as the rest of a read, so a burst of reads scans it once.
_BURST_SECONDS = 0.05

Request = tuple[Any, ...]
"""A verb, the key of an object within its bucket, and the verb's arguments.

- `("stat", key)` gives the status: the size, and a string that differs between versions.
  That is empty if the server tells none apart.
- `("list", key)` gives `{key: status}` for a folder's children, with None for a folder.
- `("list_plainly", key)` does so for a folder with keys that obstore cannot name.
- `("get", key, begin, end, status)` gives the bytes, or None if the status is no longer that.
- `("put", key, content, replace)` uploads bytes or a local file. It appears whole or not at all.
- `("delete", key)`.
"""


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


class Retries(NamedTuple):
    """What `retry_config` says, in obstore's words, with times in seconds."""

    max_retries: float = math.inf
    retry_timeout: float | None = None
    init_backoff: float = 0.1
    max_backoff: float = 5.0
    base: float = 3.0

    @classmethod
    def of(cls, options: Options) -> "Retries":
        given = options.get("retry_config") or {}
        try:
            flat = {name: given[name] for name in given if name != "backoff"}
            return cls(**{k: _seconds(v) for k, v in (flat | given.get("backoff", {})).items()})
        except (TypeError, ValueError, AttributeError):
            raise ValueError(
                f"storage_options has retry_config={given!r}. It takes max_retries, retry_timeout "
                "and backoff, as in {'retry_timeout': 600}, with seconds or a timedelta."
            ) from None

    def pause(self, retries: int) -> float:
        longest = min(self.init_backoff * self.base ** min(retries, 20), self.max_backoff)
        return random.uniform(longest / 2, longest)


def _seconds(value: timedelta | float) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else float(value)


class Bucket(NamedTuple):
    root: str  # Such as "s3://corpus". That of a web server has any password and query.
    options: Options
    retries: Retries
    hub: hub.Hub | None

    def submit(self, requests: Sequence[Request]) -> list["Call"]:
        """Start requests, without waiting for them."""
        calls = [Call(self, request) for request in requests]
        self.send(calls)
        return calls

    def send(self, calls: Sequence["Call"], pause: float = 0.0) -> None:
        is_obstores = self.root.partition(":")[0] in OBSTORE_SCHEMES
        if is_obstores and calls[0].request[0] != "list_plainly":
            return _FETCHER.get().send(self, calls, pause)
        for call in calls:
            _THREADS.get().submit(partial(_on_a_thread, call, pause))


class Call:
    """One request, through all its tries.

    While nobody waits for it, it is retried only twice, so that an outage does not set thousands
    of reads ahead knocking. A failure is final only for a caller who was waiting when it came.
    That caller goes on trying, and once it gets through, the reads that gave up are sent again.
    """

    __slots__ = ("__weakref__", "_future", "bucket", "request", "retries")

    def __init__(self, bucket: Bucket, request: Request) -> None:
        self.bucket, self.request, self.retries = bucket, request, 0
        self._future: Future[Any] = Future()

    def finish(self, answer: object) -> None:
        """Take the result of one try, or its `Failure`."""
        if isinstance(answer, Failure):
            _STATE.get().burst_ends = 0
            has_tries = self.retries < min(_UNATTENDED_RETRIES, self.bucket.retries.max_retries)
            if has_tries and answer.may_pass and not (answer.pause or answer.lacks_credentials):
                return self._retry(self.bucket.retries.pause(self.retries))
            if self.request[0] == "get":
                with (state := _STATE.get()).lock:
                    state.given_up.add(self)
        elif type(answer) is bytes:
            TRAFFIC.get().bytes_fetched += len(answer)
        self._future.set_result(answer)

    def wait(
        self, has_answered: bool, every: float, report: Callable[[Failure | None, float], None]
    ) -> Any:
        """The result, or the last `Failure`.

        `report` is called `every` so many seconds, with the latest failure and the seconds allowed.
        """
        future = self._future
        if (is_old := future.done()) and not isinstance(answer := future.result(), Failure):
            return answer
        is_old &= self.request[0] == "get"  # Nothing else is asked for ahead of its use.
        retries, began, failure = self.bucket.retries, time.monotonic(), None
        allowed = retries.retry_timeout
        if allowed is None:
            allowed = OUTAGE_SECONDS if has_answered else FIRST_SECONDS
        report_at, is_renewed = began + every, False
        while True:
            try:
                answer = future.result(max(report_at - time.monotonic(), 0))
            except TimeoutError:
                if self.request[0] != "put" and report_at > began + max(allowed, _HUNG_SECONDS):
                    return failure or Failure("TimeoutError", "there was no answer")
                report(failure, allowed)
                report_at += every
                continue
            if not isinstance(answer, Failure):
                if failure:
                    self._restart_others()
                return answer
            failure, pause = answer, 0.0
            if failure.code == 429 and retries.retry_timeout is None:
                allowed = OUTAGE_SECONDS  # The server is there, and a quota refills slowly.
            left = began + allowed - time.monotonic()
            # A host that never had credentials cannot reach a metadata server either.
            may_pass = failure.may_pass and (has_answered or not failure.lacks_credentials)
            if is_old:
                is_old, self.retries = False, -1
            elif may_pass and left > 0 and self.retries < retries.max_retries:
                pause = min(max(retries.pause(self.retries), failure.pause), left)
            else:
                if failure.is_expiry or failure.lacks_credentials:
                    _STATE.get().clients.clear()  # A file of credentials may have been renewed.
                if is_renewed or not failure.is_expiry:
                    return failure
                is_renewed = True
            future = self._restart(future, pause)

    def _retry(self, pause: float) -> None:
        self.retries += 1
        TRAFFIC.get().retries += 1
        self.bucket.send([self], pause)

    def _restart(self, failed: Future[Any], pause: float) -> Future[Any]:
        """Try again, unless another thread has begun to."""
        with (state := _STATE.get()).lock:
            if is_first := self._future is failed:
                self._future = Future()
                state.given_up.discard(self)
        if is_first:
            self._retry(pause)
        return self._future

    def _restart_others(self) -> None:
        host = self.bucket.root.split("/")[:3]
        with (state := _STATE.get()).lock:
            others = [c for c in state.given_up if c.bucket.root.split("/")[:3] == host]
        for call in others:
            if (future := call._future).done() and isinstance(future.result(), Failure):
                call.retries = -1
                call._restart(future, 0)


class _State:
    """A process's clients, by their settings, and its reads that have failed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.given_up: weakref.WeakSet[Call] = weakref.WeakSet()
        self.clients: dict[object, Client] = {}
        self.variables: dict[str, str] = {}
        self.burst_ends = 0.0


def _variables(verb: str) -> dict[str, str]:
    state, now = _STATE.get(), time.monotonic()
    if verb != "get" or now > state.burst_ends:
        from agnoload.files.remote.fetcher import VARIABLES

        state.variables = {n: os.environ[n] for n in os.environ if n.startswith(VARIABLES)}
        state.burst_ends = now + _BURST_SECONDS
    return state.variables


def _client(bucket: Bucket, variables: Mapping[str, str]) -> Client:
    """All buckets of a cloud share one, and so its credentials, if their settings are the same."""
    scheme, clients = bucket.root.partition(":")[0], _STATE.get().clients
    plain = {k: id(v) if k == "credential_provider" else v for k, v in bucket.options.items()}
    key = scheme, repr(plain), tuple(variables.items())
    return clients.get(key) or clients.setdefault(key, Client(scheme, bucket.options))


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
        self._connection, theirs = multiprocessing.Pipe()
        self._waiting: dict[int, Call] = {}
        self._providers: dict[int, Provider] = {}
        self._numbers, self._has_ended, self._lock = itertools.count(), False, threading.Lock()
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

    def send(self, bucket: Bucket, calls: Sequence[Call], pause: float) -> None:
        try:
            client = _client(bucket, variables := _variables(calls[0].request[0]))
            provider = id(client.provider) if client.provider else None
            settings = pickle.dumps((bucket.root, client.options, variables, provider))
        except Exception as error:  # Such as a profile that is not there.
            is_botocores = type(error).__module__.startswith("botocore")
            for call in calls:
                call.finish(Failure.of(error, CREDENTIALS * is_botocores))
            return
        with self._lock:
            if not self._has_ended:
                if client.provider:
                    self._providers[id(client.provider)] = client.provider
                numbered = {next(self._numbers): call for call in calls}
                self._waiting |= numbered
                requests = [(number, call.request) for number, call in numbered.items()]
                with suppress(OSError):  # `_receive` fails them all.
                    self._connection.send((settings, requests, pause))
                return
        bucket.send(calls, pause)

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                for number, value, failure in self._connection.recv():
                    if number is None:
                        threading.Thread(target=self._provide, args=value, daemon=True).start()
                    else:
                        self._waiting.pop(number).finish(Failure(*failure) if failure else value)
        _FETCHER.forget()  # The next request starts another process.
        with self._lock:
            self._has_ended = True
        ending = f"the process that fetches data ended with status {self._process.wait()}"
        for call in self._waiting.values():
            call.finish(Failure("ChildProcessError", ending))

    def _provide(self, question: int, provider: int) -> None:
        answer = self._providers[provider]()
        with self._lock, suppress(OSError):
            self._connection.send(
                (question, tuple(answer) if isinstance(answer, Failure) else answer)
            )


_STATE = PerProcess(_State)
_FETCHER = PerProcess(_Fetcher)
_THREADS = PerProcess(lambda: Background(32))
# The keys under which file systems give something that changes with the content.
_VERSION_KEYS = ("blob_id", "ETag", "etag", "sha", "generation", "mtime", "modify", "created")


def _on_a_thread(call: Call, pause: float) -> None:
    bucket, (verb, key, *arguments) = call.bucket, call.request
    time.sleep(pause)
    try:
        options = {name: value for name, value in bucket.options.items() if name != "retry_config"}
        place = hub.split(f"{bucket.root}/{key}")
        if verb == "list_plainly":
            from agnoload.files.remote.listing import list_folder

            answer: object = list_folder(bucket.root, _client(bucket, _variables(verb)), key)
        elif place and bucket.hub and verb not in ("put", "delete"):
            answer = bucket.hub.answer(*place, options, verb, *arguments)
        else:
            import fsspec

            system, path = fsspec.url_to_fs(f"{bucket.root}/{key}", **options)
            answer = _answer(system, path, verb, *arguments)
    except Exception as error:
        answer = Failure.of(error)
    call.finish(answer)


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
