"""A file or a folder at a URL, with the members of `pathlib.Path` that formats need."""

import hashlib
import io
import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from errno import ENOENT
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

from agnoload.files.access import Access
from agnoload.files.remote import clients, errors
from agnoload.files.remote.errors import Failure
from agnoload.files.remote.hub import Hub, Listing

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
_HEADS, _HEAD_BYTES = 4, 2 * 2**20  # A source keeps the start of the files that it opened last.
_WARNING_SECONDS = 300  # Between the warnings of one outage.
_VERBS = {"stat": "read", "get": "read", "put": "write", "list_plainly": "list"}
_IN_A_PATH = "/!$&'()*+,:;=@[]^|~"  # What obstore sends to a web server unescaped.
# The parts of a query that sign for an object, and do not say which object it is.
_SIGNING = re.compile(
    r"(x-(amz|goog)-[^=]*|(aws|google)access(key)?id|signature|expires|policy|key-pair-id"
    r"|(access_)?token|sig|s(v|s|rt?|p|t|e|pr|ip|i|k\w+|dd))=",
    re.IGNORECASE,
)
# The storage_options that are given for one of these schemes hold for the others too.
_SAME_CLOUD = (("s3", "s3a"), ("gs", "gcs"), ("az", "abfs", "abfss"))


class Status(NamedTuple):
    st_size: int
    version: str  # As a rule the ETag. It changes when the object is replaced.


_UNKNOWN = Status(-1, "")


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
    # A digest of what the query says apart from its signature. A query is never shown.
    variant: str = ""
    # For a web server: the keys of the URL and of its folders, with their paths as they were given.
    paths: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    @classmethod
    def parse(cls, text: str, access: Access) -> Self:
        scheme, _, rest = text.partition("://")
        scheme = {"gcs": "gs"}.get(scheme.lower(), scheme.lower())
        host, _, key = rest.partition("/")
        query, paths = "", {}
        if scheme in ("http", "https"):
            parts = urlsplit(text)
            host, query = parts.netloc, parts.query and f"?{parts.query}"
            path = quote(re.sub("%(?![0-9a-fA-F]{2})", "%25", parts.path), f"{_IN_A_PATH}%")
            while path := path.rstrip("/"):
                # An escaped slash is part of a name.
                names = [unquote(name).replace("/", "%2F") for name in path.split("/") if name]
                paths["/".join(names)], path = path, path.rpartition("/")[0]
            key = next(iter(paths), "")
        # For Azure, what stands before an @ is the container.
        shown = host if scheme.startswith("abfs") else host.rpartition("@")[2]
        if not shown and scheme in clients.OBSTORE_SCHEMES:
            raise ValueError(f"The URL names no bucket or host. Write {scheme}://bucket/path.")
        key = "/".join(filter(None, key.split("/")))
        chosen = "&".join(each for each in query[1:].split("&") if not _SIGNING.match(each))
        variant = chosen and f"?{hashlib.sha256(chosen.encode()).hexdigest()[:16]}"
        signed = f"{scheme}://{host}{query}"
        return cls(f"{scheme}://{shown}", key, access, signed, variant, tuple(paths.items()))

    @property
    def address(self) -> str:
        """What tells it from every other object. Unlike `str`, it counts the query."""
        return f"{self}{self.variant}"

    def __str__(self) -> str:
        return f"{self.root}/{self.key}" if self.key else self.root

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str | PurePosixPath | Path) -> Self:
        return self._at(f"{self.key}/{name}".strip("/"))

    def _at(self, key: str) -> Self:
        # Opening a corpus makes 300,000 of these, and dataclasses.replace takes twice as long.
        return type(self)(self.root, key, self.access, self.signed_root, self.variant, self.paths)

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
        return self._at(self.key.rpartition("/")[0])

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def resolve(self) -> Self:
        return self

    def stat(self) -> Status:
        """From the listing of its folder, if that is known, and else by a request."""
        if (siblings := self._siblings) is not None:
            status = siblings.get(self.name)
        elif (status := self.access.statuses.get(self.address, _UNKNOWN)) is _UNKNOWN:
            status = None
            with suppress(FileNotFoundError):
                if self.key:
                    size, version = self._request("stat")
                    # Caches go by the name and the version, so the version carries the query.
                    status = Status(size, (version or self.access.stand_in_version) + self.variant)
            self.access.statuses[self.address] = status
        if status is None:
            raise errors.no_object(self)
        if status.version.startswith(self.access.stand_in_version):
            _warn_of_no_versions(self.root)
        return status

    def is_file(self) -> bool:
        try:
            return bool(self.stat())
        except FileNotFoundError:
            return False
        except errors.RefusedError:
            # S3 refuses a question about a missing object unless the whole bucket may be listed.
            if self._is_on_the_web or not self._children():
                raise
            return False

    def is_dir(self) -> bool:
        """Whether any object lies below this. A web server does not say, so there it is False."""
        if self._is_on_the_web or self.access.statuses.get(self.address):
            return False
        if (siblings := self._siblings) is not None:
            return siblings.get(self.name, True) is None
        try:
            return bool(self._children())
        except errors.RefusedError:  # Public data can often be read but not listed.
            if self.is_file():
                return False
            raise

    def exists(self) -> bool:
        return bool(self.access.listings.get(str(self))) or self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator[Self]:
        if self._is_on_the_web:
            raise errors.MissingError(ENOENT, f"A web server does not list {self}. Name its files.")
        return (self / name for name in list(self._children()))

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        remote, heads = RemoteObject(self, self.stat()), self.access.heads
        # A file is opened several times over, to tell its format and to sample it.
        head = heads[str(remote)] = heads.pop(str(remote), [b""])
        for name in list(heads)[:-_HEADS]:
            heads.pop(name, None)
        return seekable_file(remote.status.st_size, remote.start, head)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def unlink(self) -> None:
        try:
            with suppress(FileNotFoundError):
                self._request("delete")
        finally:
            self._forget()

    def upload(self, content: bytes | Path, *, replace: bool = True) -> None:
        """Write the object whole. Without `replace`, raises FileExistsError if it is there."""
        (call,) = self.submit([("put", content, replace)])
        answer = self._wait(call)
        self._forget()
        if not isinstance(answer, Failure):
            return
        if not replace and answer.lacks_conditions:
            _warn_of_no_conditions(self.root)
            if not self.is_file():
                return self.upload(content)
            answer = Failure("FileExistsError", "")
        error = self._explain(call, answer)
        # A retry may have met its own first try, whose answer was lost.
        is_own = isinstance(error, FileExistsError) and call.retries and isinstance(content, bytes)
        if not (is_own and self.read_bytes() == content):
            raise error

    def refresh(self) -> None:
        """Forget all that the server has said, since another process may have changed something."""
        self.access.statuses.clear()
        self.access.listings.clear()
        self.access.heads.clear()
        self.access.hubs[self.root] = None  # A commit never changes, so now the branch is read.

    def _forget(self) -> None:
        """Forget what a write to this object outdates, and keep the listings of other folders."""
        self.access.statuses.pop(self.address, None)
        self.access.hubs[self.root], folder = None, self
        while folder.key:
            folder = folder.parent
            with folder._listing_lock:  # A listing that is under way may be outdated too.
                self.access.listings.pop(str(folder), None)

    def _request(self, verb: str, *arguments: Any) -> Any:
        return self.answer(self.submit([(verb, *arguments)])[0])

    @property
    def _is_on_the_web(self) -> bool:
        return self.root.startswith(("http:", "https:"))

    def submit(self, requests: Sequence[tuple[Any, ...]]) -> list[clients.Call]:
        """Start requests for this object, each a verb and its arguments. `answer` waits for one."""
        options = self.access.storage_options
        if options and all(name in (*clients.OBSTORE_SCHEMES, "gcs", "hf") for name in options):
            scheme = self.root.partition(":")[0]
            names = next((names for names in _SAME_CLOUD if scheme in names), ())
            options = next((options[name] for name in (scheme, *names) if name in options), {})
        root, key = self.signed_root, self.key
        for folder, path in self.paths:
            if f"{key}/".startswith(f"{folder}/"):
                if path != quote(f"/{folder}", _IN_A_PATH):  # obstore would spell it otherwise.
                    host, mark, query = root.partition("?")
                    root, key = f"{host}{path}{mark}{query}", key[len(folder) + 1 :]
                break
        hub = self.access.hubs.setdefault(root, Hub()) if root.startswith("hf:") else None
        bucket = clients.Bucket(root, options, clients.Retries.of(options), hub)
        return bucket.submit([(verb, key, *arguments) for verb, *arguments in requests])

    def answer(self, call: clients.Call) -> Any:
        if isinstance(answer := self._wait(call), Failure):
            raise self._explain(call, answer)
        return answer

    def _explain(self, call: clients.Call, failure: Failure) -> Exception:
        verb: str = call.request[0]
        return errors.explain(self, _VERBS.get(verb, verb), failure, self.access.storage_options)

    def _wait(self, call: clients.Call) -> Any:
        answered = self.access.answered
        answer = call.wait(self.root in answered, PATIENT_SECONDS, partial(self._report, call))
        has_warned = _warned_at.pop(self.root, None) if call.retries else None
        if not isinstance(answer, Failure):
            answered.add(self.root)
            if has_warned:
                logger.warning("%s answers again.", self.root)
        return answer

    def _report(self, call: clients.Call, failure: Failure | None, allowed: float) -> None:
        now, is_upload = time.monotonic(), call.request[0] == "put"
        if (call.retries or not is_upload) and now >= _warned_at.get(self.root, now):
            _warned_at[self.root] = now + _WARNING_SECONDS
            cause = (
                errors.cause_of(failure, self.access.storage_options) if failure else "no answer"
            )
            logger.warning(
                f"Still waiting for {self} ({cause}). It is tried again for up to "
                f"{allowed / 60:g} minutes. To change that, pass "
                "storage_options={'retry_config': {'retry_timeout': seconds}}."
            )

    @property
    def _siblings(self) -> dict[str, Status | None] | None:
        return self.access.listings.get(str(self).rpartition("/")[0]) if self.key else None

    @property
    def _listing_lock(self) -> threading.Lock:
        return self.access.listing_locks.setdefault((os.getpid(), str(self)), threading.Lock())

    def _children(self) -> dict[str, Status | None]:
        """The status of each name in this folder, or None for a folder."""
        listings, name = self.access.listings, str(self)
        with self._listing_lock:  # Threads that open the files of one folder share its listing.
            if (children := listings.get(name)) is None:
                children = listings[name] = {
                    key.rstrip("/").rpartition("/")[2]: status and Status(*status)
                    for key, status in self._list().items()
                    if key != self.key  # Consoles make an empty object that stands for the folder.
                }
            return children

    def _list(self) -> Listing:
        (call,) = self.submit([("list",)])
        answer = self._wait(call)
        if isinstance(answer, Failure) and answer.kind == "InvalidPathError":
            again = self._wait(self.submit([("list_plainly",)])[0])
            answer = answer if isinstance(again, Failure) else again  # The first names the key.
        if not isinstance(answer, Failure):
            return dict(answer)
        if isinstance(error := self._explain(call, answer), errors.NoObjectError):
            return {}
        raise error


_warned_at: dict[str, float] = {}  # By root, the time before which no other warning is given.


@cache
def _warn_of_no_conditions(root: str) -> None:
    logger.warning(
        "%s cannot refuse to replace an object, so each is looked for before it is written. Do "
        "not write different stores to one URL there at the same time.",
        root,
    )


@cache
def _warn_of_no_versions(root: str) -> None:
    logger.warning(
        "%s gives neither an ETag nor a date for its files, so they are fetched and scanned again "
        "each time they are opened. Serve them with either header, or copy them.",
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
        version = self.status.version.removesuffix(self.url.variant)
        status = self.status.st_size, version.removeprefix(self.url.access.stand_in_version)
        calls = self.url.submit([("get", *span, status) for span in merged]) if merged else []
        return [
            partial(self._piece, calls[number], begin - merged[number][0], end - begin)
            for (begin, end), number in zip(spans, numbers, strict=True)
        ]

    def _piece(self, call: clients.Call, offset: int, size: int) -> memoryview:
        if (data := self.url.answer(call)) is None:
            raise errors.replaced(self.url)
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


def seekable_file(
    size: int, start: Start, head: list[bytes] | None = None
) -> "io.BufferedReader[Any]":
    """A remote object as a file, which reads further ahead the longer it is read in order.

    `head` holds one item, the object's first bytes. They are used, and added to.
    """
    return io.BufferedReader(_ReadAhead(size, start, head), _LEAST_BYTES)


class _ReadAhead(io.RawIOBase):
    def __init__(self, size: int, start: Start, head: list[bytes] | None) -> None:
        self._size, self._start, self._head = size, start, head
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
        head = self._head[0] if self._head else b""
        if self._position < len(head):
            self._ahead.clear()
            self._part, self._part_at = memoryview(head), 0
            self._asked_to, self._run_from = len(head), 0
            return
        if self._position != self._part_at + len(self._part):
            self._ahead.clear()
            self._asked_to = self._run_from = self._position
        run = self._position - self._run_from
        count, size = 1, (4 if self._run_from else 7) * run
        if run >= _READ_AHEAD_FROM:
            count, size = _PARTS_AHEAD, max(run // 4, _READ_AHEAD_FROM)
        while len(self._ahead) < count and self._asked_to < self._size:
            end = min(self._asked_to + min(max(size, wanted), _MOST_BYTES), self._size)
            self._ahead += self._start([(self._asked_to, end)])
            self._asked_to = end
        self._part, self._part_at = self._ahead[0](), self._position
        self._ahead.popleft()
        if self._head and self._position == len(head) <= _HEAD_BYTES - len(self._part):
            self._head[0] = head + self._part
