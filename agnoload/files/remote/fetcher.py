"""The process that makes the requests to S3, GCS, Azure and web servers, through obstore.

obstore hangs in a child that was forked after its parent used it, and data loaders fork. So no
training process uses it: each starts this file as a script, and sends it requests. It imports
nothing of agnoload, so that it starts quickly, and it ends when its connection closes.
"""

import asyncio
import itertools
import os
import pickle
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

IN_FLIGHT = 256
RETRY_SECONDS = 180
# The variables from which obstore takes credentials and endpoints.
VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "STORAGE_EMULATOR_HOST")

_RETRIES: dict[str, Any] = {
    "max_retries": 200,
    "retry_timeout": timedelta(seconds=RETRY_SECONDS),
    "backoff": {
        "init_backoff": timedelta(milliseconds=100),
        "max_backoff": timedelta(seconds=5),
        "base": 3,
    },
}
# What fsspec calls the options that people pass most often.
_ALIASES = {"anon": "skip_signature", "key": "access_key_id", "secret": "secret_access_key"}
_PART_BYTES = 16 * 2**20
_MAX_PARTS = 9000


@cache
def _store(settings: bytes, *, uploads: bool = False) -> Any:
    from obstore import store

    root, given, variables = pickle.loads(settings)
    for name in [name for name in os.environ if name.startswith(VARIABLES)]:
        if name not in variables:
            del os.environ[name]
    os.environ.update({k: v for k, v in variables.items() if os.environ.get(k) != v})
    options = {_ALIASES.get(name, name): value for name, value in given.items()}
    if root.startswith("gs:") and (emulator := variables.get("STORAGE_EMULATOR_HOST")):
        options = {"base_url": emulator, "skip_signature": True} | options
    # A read that is silent for 10 s has stalled, and is tried again. An upload is silent all along.
    client = {"allow_http": True, "timeout": "600s"} | ({} if uploads else {"read_timeout": "10s"})
    options["client_options"] = client | options.get("client_options", {})
    options["retry_config"] = _RETRIES | options.get("retry_config", {})
    if root.startswith("http"):
        return store.HTTPStore.from_url(root, **options)
    return store.from_url(root, **options)


def _status(meta: Any) -> tuple[int, str]:
    tag, date = (meta["e_tag"] or "").strip('"'), meta["last_modified"].timestamp()
    return meta["size"], tag or (f"W/{date}" if date else "")  # obstore gives 1970 for no date.


def _is_strong(version: str) -> bool:
    """Whether a server can be asked for just this version. None ever matches a weak tag."""
    return bool(version) and not version.startswith("W/")


async def _answer_whole(settings: bytes, verb: str, key: str, *arguments: Any) -> Any:
    """Repeat a request whose answer breaks off. obstore only resumes an object with an ETag."""
    began = time.monotonic()
    for attempt in itertools.count():
        try:
            return await _answer(settings, verb, key, *arguments)
        except Exception as error:
            retries = _RETRIES | pickle.loads(settings)[1].get("retry_config", {})
            was_resumed = verb == "get" and _is_strong(arguments[-1][1])
            is_late = time.monotonic() - began > retries["retry_timeout"].total_seconds()
            is_last = is_late or attempt >= retries["max_retries"]
            if is_last or was_resumed or "response body" not in str(error):
                raise
        first, most = (retries["backoff"][name] for name in ("init_backoff", "max_backoff"))
        pause = min(first * 2 ** min(attempt, 20), most).total_seconds()
        await asyncio.sleep(random.uniform(pause / 2, pause))


async def _answer(settings: bytes, verb: str, key: str, *arguments: Any) -> Any:
    """Carry out one of the requests that `clients.Request` describes."""
    store = _store(settings, uploads=True) if verb == "put" else _store(settings)
    if verb == "get":
        begin, end, (size, version) = arguments
        options: dict[str, Any] = {} if end - begin == size else {"range": (begin, end)}
        if _is_strong(version):
            options["if_match"] = f'"{version}"'
        result = await store.get_async(key, options=options)
        status = _status(result.meta)
        return bytes(await result.bytes_async()) if status == (size, version) else None
    if verb == "stat":
        try:
            result = await store.get_async(key, options={"head": True})
        except Exception as error:
            # A presigned URL is good for GET alone, and some web servers know no HEAD.
            is_refused = "Permission" in type(error).__name__ or "405 Method" in str(error)
            if not (is_refused and type(store).__name__ == "HTTPStore"):
                raise
            result = await store.get_async(key, options={"range": (0, 1)})
        # A web server may answer for a folder with a page that lists it.
        is_page = result.attributes.get("Content-Type", "").startswith("text/html")
        if is_page and not Path(key).suffix[1:2].isalpha():
            raise FileNotFoundError(key)
        return _status(result.meta)
    if verb == "list":
        found = await store.list_with_delimiter_async(key)
        files = {meta["path"]: _status(meta) for meta in found["objects"]}
        return files | dict.fromkeys(found["common_prefixes"])
    if verb == "delete":
        return await store.delete_async(key)
    content, replace = arguments
    size = content.stat().st_size if isinstance(content, Path) else len(content)
    mode, part = "overwrite" if replace else "create", max(_PART_BYTES, size // _MAX_PARTS)
    return await store.put_async(key, content, mode=mode, chunk_size=part, max_concurrency=8)


def serve(connection: Any) -> None:
    """Answer requests, in whatever order they finish, until the connection closes."""
    loop, turns = asyncio.new_event_loop(), asyncio.Semaphore(IN_FLIGHT)
    replies: list[tuple[int, Any, tuple[str, str] | None]] = []

    def send_replies() -> None:
        ready, replies[:] = replies.copy(), []
        with suppress(OSError):  # The other process has ended, which `recv` is about to see.
            connection.send(ready)

    async def reply(number: int, settings: bytes, request: tuple[Any, ...]) -> None:
        try:
            async with turns:
                answer = await _answer_whole(settings, *request)
            replies.append((number, answer, None))
        except Exception as error:
            replies.append((number, None, (type(error).__name__, str(error))))
        if len(replies) == 1:  # All that finish in one turn of the loop go back in one message.
            loop.call_soon(send_replies)

    async def reply_to_all(first: int, settings: bytes, requests: list[Any]) -> None:
        await asyncio.gather(*(reply(n, settings, each) for n, each in enumerate(requests, first)))

    threading.Thread(target=loop.run_forever, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            asyncio.run_coroutine_threadsafe(reply_to_all(*connection.recv()), loop)


if __name__ == "__main__":
    # A scheduler may signal every process of a job, whose trainer then still needs a few batches.
    for warning in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, signal.SIG_IGN)
    serve(Connection(int(sys.argv[1])))
    os._exit(0)  # Without waiting for the requests that are still in flight.
