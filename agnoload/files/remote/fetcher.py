"""The process that makes the requests to S3, GCS, Azure and web servers, through obstore.

obstore hangs in a child that was forked after its parent used it, and data loaders fork. So no
training process uses it: each starts this file as a script, and sends it requests. It imports
nothing of agnoload, so that it starts quickly, and it ends when its connection closes.
"""

import asyncio
import itertools
import os
import pickle
import re
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

IN_FLIGHT = 256
# The variables from which obstore takes credentials, endpoints, certificates and proxies.
VARIABLES: tuple[str, ...] = (
    "AWS_",
    "GOOGLE_",
    "AZURE_",
    "IDENTITY_",
    "STORAGE_EMULATOR_HOST",
    "SSL_CERT_",
)
VARIABLES += ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")

_PART_BYTES = 16 * 2**20
_MAX_PARTS = 9000
# Each presigned URL needs a client of its own, which takes 6 ms to make and 110 kB to keep.
_MAX_STORES = 2048
_IDLE_CONNECTIONS = 64  # The nth such client keeps this many divided by n.
_signed_urls = itertools.count(1)


class TranscodedError(Exception):
    """The server has changed an object's encoding on its way."""


class _Provider:
    """Credentials that the training process gets. obstore calls this on a thread of its own."""

    refresh_threshold = timedelta(0)  # `expires_at` is early already.
    ask: Callable[[int], Any]
    failure = ("", "")

    def __init__(self, number: int) -> None:
        self._number = number

    def __call__(self) -> Any:
        if isinstance(answer := _Provider.ask(self._number), tuple):
            _Provider.failure = answer  # obstore would keep only its text.
            raise _NotProvidedError
        return answer


class _NotProvidedError(Exception):
    pass


@lru_cache(_MAX_STORES)
def _store(settings: bytes, use: Literal["read", "list", "put", "put in parts"]) -> Any:
    from obstore import store

    root, options, variables, provider = pickle.loads(settings)
    for name in [name for name in os.environ if name.startswith(VARIABLES)]:
        if name not in variables:
            del os.environ[name]
    os.environ.update({k: v for k, v in variables.items() if os.environ.get(k) != v})
    # A read that is silent for 10 s has stalled, and is tried again. An upload is silent all along.
    client = {"allow_http": True, "timeout": "600s"} | (
        {} if "put" in use else {"read_timeout": "10s"}
    )
    if re.match(r"https?://[^/?]*[/?]", root):
        client["pool_max_idle_per_host"] = str(_IDLE_CONNECTIONS // next(_signed_urls))
    client = options["client_options"] = client | options.get("client_options", {})
    if root.startswith("gs:") and use == "read":
        # Otherwise an object with a Content-Encoding is unpacked on its way, and has no ranges.
        client["default_headers"] = {"accept-encoding": "gzip"} | client.get("default_headers", {})
    # The training process retries whole requests. Only obstore can retry one part of an upload.
    options["retry_config"] = {"max_retries": 10 if use == "put in parts" else 0}
    if root.startswith("http"):
        return store.HTTPStore.from_url(root, **options)
    return store.from_url(root, credential_provider=provider and _Provider(provider), **options)


def _status(meta: Any) -> tuple[int, str]:
    tag, date = (meta["e_tag"] or "").strip('"'), meta["last_modified"].timestamp()
    return meta["size"], tag or (f"W/{date}" if date else "")  # obstore gives 1970 for no date.


def _is_strong(version: str) -> bool:
    """Whether a server can be asked for just this version. None ever matches a weak tag."""
    return bool(version) and not version.startswith("W/")


async def _answer(settings: bytes, verb: str, key: str, *arguments: Any) -> Any:
    """Carry out one of the requests that `clients.Request` describes."""
    if verb == "put":
        content, replace = arguments
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        mode, part = "overwrite" if replace else "create", max(_PART_BYTES, size // _MAX_PARTS)
        store = _store(settings, "put in parts" if replace and size > part else "put")
        return await store.put_async(key, content, mode=mode, chunk_size=part, max_concurrency=8)
    store = _store(settings, "read" if verb in ("get", "stat") else "list")
    if verb == "get":
        begin, end, (size, version) = arguments
        options: dict[str, Any] = {} if end - begin == size else {"range": (begin, end)}
        if _is_strong(version):
            options["if_match"] = f'"{version}"'
        result = await store.get_async(key, options=options)
        status = _status(result.meta)
        is_weakened = status[1].replace('"', "") == f"W/{version}"
        if is_weakened or (_is_strong(version) and status[1] == version and status[0] != size):
            raise TranscodedError
        return bytes(await result.bytes_async()) if status == (size, version) else None
    if verb == "stat":
        result = await _head(store, key)
        # A web server may answer for a folder with a page that lists it.
        is_page = result.attributes.get("Content-Type", "").startswith("text/html")
        if is_page and not Path(key or store.url.partition("?")[0]).suffix[1:2].isalpha():
            raise FileNotFoundError(key)
        return _status(result.meta)
    if verb == "list":
        found = await store.list_with_delimiter_async(key)
        files = {meta["path"]: _status(meta) for meta in found["objects"]}
        return files | dict.fromkeys(found["common_prefixes"])
    return await store.delete_async(key)


async def _head(store: Any, key: str) -> Any:
    try:
        return await store.get_async(key, options={"head": True})
    except Exception as error:
        # A presigned URL is good for GET alone, some web servers know no HEAD, and the answer to
        # a HEAD has no body that could say why it failed.
        if not re.search(r"status code: (40[01359]|501)|MissingContentLength", str(error)):
            raise
    try:
        return await store.get_async(key, options={"range": (0, 1)})
    except Exception as error:
        if "status code: 416" not in str(error):
            raise
    return await store.get_async(key)  # It is empty.


def serve(connection: Any) -> None:
    """Answer requests, in whatever order they finish, until the connection closes."""
    loop, turns = asyncio.new_event_loop(), asyncio.Semaphore(IN_FLIGHT)
    # A request's number, with its result or its failure. None stands before a question.
    replies: list[tuple[int | None, Any, tuple[str, str] | None]] = []
    questions: dict[int, Future[Any]] = {}

    def send_replies() -> None:
        ready, replies[:] = replies.copy(), []
        with suppress(OSError):  # The other process has ended, which `recv` is about to see.
            connection.send(ready)

    def send(number: int | None, value: Any, failure: tuple[str, str] | None = None) -> None:
        replies.append((number, value, failure))
        if len(replies) == 1:  # All that finish in one turn of the loop go back in one message.
            loop.call_soon(send_replies)

    def ask(provider: int) -> Any:
        answer: Future[Any] = Future()
        questions[id(answer)] = answer
        loop.call_soon_threadsafe(send, None, (id(answer), provider))
        return answer.result()

    async def reply(number: int, settings: bytes, request: tuple[Any, ...]) -> None:
        try:
            async with turns:
                send(number, await _answer(settings, *request))
        except Exception as error:
            failure = type(error).__name__, str(error)
            send(number, None, _Provider.failure if "_NotProvided" in failure[1] else failure)

    async def reply_to_all(settings: bytes, requests: list[Any], pause: float) -> None:
        await asyncio.sleep(pause)
        await asyncio.gather(*(reply(number, settings, each) for number, each in requests))

    _Provider.ask = ask
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            if len(message := connection.recv()) == 2:
                questions.pop(message[0]).set_result(message[1])
            else:
                asyncio.run_coroutine_threadsafe(reply_to_all(*message), loop)


if __name__ == "__main__":
    import resource

    with suppress(ValueError, OSError):  # Each connection takes one, and macOS allows only 256.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_240)), hard))
    # A scheduler may signal every process of a job, whose trainer then still needs a few batches.
    for warning in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, signal.SIG_IGN)
    serve(Connection(int(sys.argv[1])))
    os._exit(0)  # Without waiting for the requests that are still in flight.
