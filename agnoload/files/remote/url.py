"""A file or a folder in a bucket, with the members of `pathlib.Path` that formats need."""

import io
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from errno import ENOENT
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from agnoload.files.access import Access
from agnoload.files.remote import clients

logger = logging.getLogger("agnoload")

ByteRange = tuple[int, int]
"""The first byte of a piece, and the byte after its last."""
Pending = Callable[[], memoryview]
"""Bytes that are on their way. Calling it waits for them."""
Start = Callable[[Sequence[ByteRange]], list[Pending]]

PATIENT_SECONDS = 20.0
_LEAST_BYTES, _MOST_BYTES = 4096, 8 * 2**20  # Of one request.
_READ_AHEAD_FROM = 2**20
_PARTS_AHEAD = 4
_VERBS = {"stat": "read", "get": "read", "put": "write"}
# The storage_options that are given for one of these schemes hold for the others too.
_SAME_CLOUD = (("s3", "s3a"), ("gs", "gcs"), ("az", "abfs", "abfss"))


class Status(NamedTuple):
    st_size: int
    version: str  # As a rule the ETag. It changes when the object is replaced.


@dataclass(frozen=True, order=True)
class Url:
    """What a server has said of it is remembered, for as long as its `access` lives.

    >>> url = Url.parse("https://me:secret@host/data/a.bin?signature=secret", Access())
    >>> url.with_suffix(".idx"), url.parent.name
    (Url('https://host/data/a.idx'), 'data')
    """

    root: str  # The scheme and the bucket or host, such as "gs://corpus".
    key: str  # The path within that, with no slash at either end.
    access: Access = field(compare=False)
    signed_root: str = field(compare=False)  # The root with any password and query of the URL.

    @classmethod
    def parse(cls, text: str, access: Access) -> Self:
        scheme, _, rest = text.partition("://")
        scheme = {"gcs": "gs"}.get(scheme.lower(), scheme.lower())
        host, _, key = rest.partition("/")
        query = ""
        if scheme in ("http", "https"):
            parts = urlsplit(text)
            host, key, query = parts.netloc, unquote(parts.path), parts.query and f"?{parts.query}"
        # For Azure, what stands before an @ is the container.
        shown = host if scheme.startswith("abfs") else host.rpartition("@")[2]
        if not shown and scheme in clients.OBSTORE_SCHEMES:
            raise ValueError(f"The URL names no bucket or host. Write {scheme}://bucket/path.")
        key = "/".join(filter(None, key.split("/")))
        return cls(f"{scheme}://{shown}", key, access, f"{scheme}://{host}{query}")

    def __str__(self) -> str:
        return f"{self.root}/{self.key}" if self.key else self.root

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str | PurePosixPath | Path) -> Self:
        return replace(self, key=f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> Self:
        return replace(self, key=self.key.rpartition("/")[0])

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def resolve(self) -> Self:
        return self

    def stat(self) -> Status:
        statuses, siblings = self.access.statuses, self.access.listings.get(str(self.parent))
        if str(self) not in statuses and self.key and siblings is None:
            try:
                statuses[str(self)] = Status(*self._request("stat"))
            except FileNotFoundError:
                statuses[str(self)] = None
        status: Status | None = statuses.get(str(self))
        if status is None:
            raise clients.explain(self, "read", "FileNotFoundError", "", {})
        if not status.version:
            _warn_of_no_versions(self.root)
        return status

    def is_file(self) -> bool:
        try:
            return bool(self.stat())
        except FileNotFoundError:
            return False
        except PermissionError:
            # S3 refuses a question about a missing object unless the whole bucket may be listed.
            if self._is_on_the_web or not self._children():
                raise
            return False

    def is_dir(self) -> bool:
        """Whether any object lies below this. A web server does not say, so there it is False."""
        if self._is_on_the_web or self.access.statuses.get(str(self)):
            return False
        siblings = self.access.listings.get(str(self.parent)) if self.key else None
        if siblings is not None:
            return siblings.get(self.name, False)
        try:
            return bool(self._children())
        except PermissionError:  # Public data can often be read but not listed.
            if self.is_file():
                return False
            raise

    def exists(self) -> bool:
        return bool(self.access.listings.get(str(self))) or self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator[Self]:
        if self._is_on_the_web:
            raise clients.MissingError(
                ENOENT, f"A web server does not list {self}. Name its files."
            )
        return (self / name for name in list(self._children()))

    def open(self, mode: Literal["rb"], buffering: int = -1) -> BinaryIO:
        status = self.stat()
        return seekable_file(status.st_size, RemoteObject(self, status).start)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self._request("delete")
        self.refresh()

    def upload(self, content: bytes | Path, *, replace: bool = True) -> None:
        """Write the object whole. Without `replace`, raises FileExistsError if it is there."""
        self._request("put", content, replace)
        self.refresh()

    def refresh(self) -> None:
        """Forget what the server has said, since something here may have changed."""
        self.access.statuses.clear()
        self.access.listings.clear()

    def _request(self, verb: str, *arguments: Any) -> Any:
        return self.answer(self.submit([(verb, self.key, *arguments)])[0], verb)

    @property
    def _is_on_the_web(self) -> bool:
        return self.root.startswith(("http:", "https:"))

    def submit(self, requests: Sequence[clients.Request]) -> list[Future[Any]]:
        """Start requests to this bucket. `answer` waits for one."""
        options = self.access.storage_options
        if options and all(name in (*clients.OBSTORE_SCHEMES, "gcs", "hf") for name in options):
            scheme = self.root.partition(":")[0]
            names = next((names for names in _SAME_CLOUD if scheme in names), ())
            options = next((options[name] for name in (scheme, *names) if name in options), {})
        return clients.submit(self.signed_root, options, requests)

    def answer(self, future: Future[Any], verb: str) -> Any:
        try:
            if verb != "put":
                with suppress(TimeoutError):
                    return future.result(PATIENT_SECONDS)
                logger.warning(
                    "Still waiting for %s after %g s. If the network, the endpoint or the "
                    "credentials are at fault, an error follows within minutes.",
                    self,
                    PATIENT_SECONDS,
                )
            return future.result()
        except clients.RequestError as error:
            kind, text = error.args
        # Raised outside the `except`, so that the client's own text is in no traceback.
        options = self.access.storage_options
        raise clients.explain(self, _VERBS.get(verb, verb), kind, text, options)

    def _children(self) -> dict[str, bool]:
        """Whether each name in this folder is a folder."""
        if (children := self.access.listings.get(str(self))) is not None:
            return children
        children = {}
        with suppress(clients.NoObjectError):
            for key, status in self._request("list").items():
                if key != self.key:  # Consoles make an empty object that stands for the folder.
                    name = key.rstrip("/").rpartition("/")[2]
                    children[name] = status is None
                    self.access.statuses[str(self / name)] = status and Status(*status)
        self.access.listings[str(self)] = children
        return children


@cache
def _warn_of_no_versions(root: str) -> None:
    logger.warning(
        "%s gives neither an ETag nor a date for its files. If one is replaced by another of the "
        "same size, the cache goes on serving the old one: run `agnoload cache --clear` then.",
        root,
    )


class RemoteObject(NamedTuple):
    """One version of an object. Reading it raises a ValueError once that has been replaced."""

    url: Url
    status: Status

    def __str__(self) -> str:
        return f"{self.url} {self.status.version}"

    def read(self, span: ByteRange) -> memoryview:
        return self.start([span])[0]()

    def start(self, spans: Sequence[ByteRange]) -> list[Pending]:
        """Ask for these pieces, none of them empty. Those that touch share a request."""
        merged, numbers = merge(spans)
        gets = [("get", self.url.key, *span, tuple(self.status)) for span in merged]
        futures = self.url.submit(gets) if gets else []
        return [
            partial(self._piece, futures[number], begin - merged[number][0], end - begin)
            for (begin, end), number in zip(spans, numbers, strict=True)
        ]

    def _piece(self, future: Future[bytes | None], offset: int, size: int) -> memoryview:
        if (data := self.url.answer(future, "get")) is None:
            raise clients.replaced(self.url)
        return memoryview(data)[offset : offset + size]


def merge(spans: Sequence[ByteRange]) -> tuple[list[ByteRange], list[int]]:
    """Join spans that touch or overlap. Also gives the number of the joined span that holds each.

    >>> merge([(20, 30), (0, 5), (5, 8)])
    ([(0, 8), (20, 30)], [1, 0, 0])
    """
    merged: list[ByteRange] = []
    numbers = [0] * len(spans)
    for place in sorted(range(len(spans)), key=spans.__getitem__):
        begin, end = spans[place]
        if merged and begin <= merged[-1][1] and end - merged[-1][0] <= _MOST_BYTES:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((begin, end))
        numbers[place] = len(merged) - 1
    return merged, numbers


def seekable_file(size: int, start: Start) -> "io.BufferedReader[Any]":
    """A remote object as a file, which reads further ahead the longer it is read in order."""
    return io.BufferedReader(_ReadAhead(size, start), _LEAST_BYTES)


class _ReadAhead(io.RawIOBase):
    def __init__(self, size: int, start: Start) -> None:
        self._size, self._start = size, start
        self._position = 0
        self._part, self._part_at = memoryview(b""), 0  # The latest bytes, and where they start.
        self._ahead: deque[Pending] = deque()  # The parts that follow it.
        self._asked_to = 0  # Where the last of those ends.
        self._run_from = 0  # Where reading in order began.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError(f"Cannot seek to byte {position}.")
        self._position = position
        return position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_MOST_BYTES), b""))

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._part_at < len(self._part):
            self._fetch(len(buffer))
        data = self._part[self._position - self._part_at :][: len(buffer)]
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, wanted: int) -> None:
        if self._position != self._part_at + len(self._part):
            self._ahead.clear()
            self._asked_to = self._run_from = self._position
        run = self._position - self._run_from
        count, size = (_PARTS_AHEAD, run // 4) if run >= _READ_AHEAD_FROM else (1, 4 * run)
        while len(self._ahead) < count and self._asked_to < self._size:
            end = min(self._asked_to + min(max(size, wanted), _MOST_BYTES), self._size)
            self._ahead += self._start([(self._asked_to, end)])
            self._asked_to = end
        self._part, self._part_at = self._ahead[0](), self._position
        self._ahead.popleft()
