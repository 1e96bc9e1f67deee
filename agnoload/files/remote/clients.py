"""Requests to a bucket, made by obstore for the clouds and the web, and by fsspec for the rest."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from agnoload.core.extras import needs_extra
from agnoload.files.remote.background import Background, PerProcess

OBSTORE_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "http", "https")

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


def _answer(system: Any, path: str, verb: str, *arguments: Any) -> Any:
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
