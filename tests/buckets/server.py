"""A small S3, GCS and web server on loopback, which counts what it serves and fails on demand.

Each folder of `root` is a bucket. Run it alone with `python -m tests.buckets.server ROOT LATENCY`:
it prints its port, and `GET /_counts` gives the requests and bytes since the last time.
"""

import asyncio
import json
import os
import re
import sys
import threading
from collections import deque
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, quote_plus, unquote
from xml.sax.saxutils import escape, unescape

SECRET = "dummy-secret-4f9a"


class Served(NamedTuple):
    method: str
    key: str
    begin: int
    end: int


def variables(port):
    """The environment that sends every client here, with credentials so that none looks further."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_BEARER_TOKEN": SECRET,
        "NO_GCE_CHECK": "true",
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
        "AZURE_STORAGE_TOKEN": SECRET,
        "NO_PROXY": "127.0.0.1",
    }


def _etag(status):
    return f'"{status.st_mtime_ns:x}-{status.st_size:x}"'


class Server:
    """`fault(method, key)` may return a status code, `(code, headers, body)` or one of four words.

    "drop" closes the connection and "stall" falls silent. "cut" and "hang" do so in mid-body.
    `heard` has the target and the headers of the latest requests, as they were sent.
    """

    def __init__(self, root, latency=0.0, tls=None):
        self.root, self.latency = Path(root), latency
        self.fault = lambda method, key: None
        self.honours_conditions = True
        self.page_size = 1000
        self.odd_keys = []  # Keys that no file can stand for, such as "web//a". They are listed.
        self.served, self.heard = [], deque(maxlen=2000)
        self._parts = {}
        self._loop = asyncio.new_event_loop()
        starting = asyncio.start_server(self._talk, "127.0.0.1", 0, backlog=4096, ssl=tls)
        self._server = self._loop.run_until_complete(starting)
        self.port = self._server.sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)

    def gets(self, word=""):
        return [got for got in self.served if got.method == "GET" and word in got.key]

    def bytes_of(self, word=""):
        return sum(got.end - got.begin for got in self.gets(word))

    async def _talk(self, reader, writer):
        try:
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                method, target, _ = first.split(" ")
                headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                path, _, query = target.partition("?")
                key = unquote(path).strip("/")
                self.heard.append((target, headers))
                await asyncio.sleep(self.latency)
                fault = self.fault(method, key)
                if fault == "stall":
                    await reader.read()
                if fault in ("stall", "drop"):
                    return
                if isinstance(fault, int):
                    # Real servers repeat parts of the request in their errors, too.
                    echo = escape(f"{target} {headers.get('authorization')} {SECRET}")
                    answer = fault, {}, f"<Error><Code>Planted</Code>{echo}</Error>".encode()
                elif isinstance(fault, tuple):
                    answer = fault
                else:
                    answer = self.answer(method, key, dict(parse_qsl(query, True)), headers, body)
                code, extra, content = answer
                fields = {"Content-Length": len(content)} | extra
                head = [f"HTTP/1.1 {code} {HTTPStatus(code).phrase}"]
                head += [f"{name}: {value}" for name, value in fields.items() if value is not None]
                content = content[: len(content) // 2] if fault in ("cut", "hang") else content
                content = b"" if method == "HEAD" else content
                writer.write("\r\n".join([*head, "", ""]).encode() + content)
                await writer.drain()
                if fault == "hang":
                    await reader.read()
                if fault in ("cut", "hang") or fields["Content-Length"] is None:
                    return
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    def answer(self, method, key, query, headers, body):
        if key == "_counts":
            counts = {"requests": len(self.served), "bytes": self.bytes_of()}
            self.served = []
            return 200, {}, json.dumps(counts).encode()
        if not (self.root / key.partition("/")[0]).is_dir():
            return 404, {}, b"<Error><Code>NoSuchBucket</Code></Error>"
        if "list-type" in query or query.get("comp") == "list":
            self.served.append(Served("LIST", key, 0, 0))
            return 200, {}, self._listing(key, query).encode()
        if method in ("GET", "HEAD"):
            return self.read(method, key, headers)
        self.served.append(Served(method, key, 0, len(body)))
        if "delete" in query:
            names = re.findall("<Key>(.*?)</Key>", body.decode())
            for name in names:
                (self.root / key / unescape(name)).unlink(missing_ok=True)
            deleted = "".join(f"<Deleted><Key>{name}</Key></Deleted>" for name in names)
            return 200, {}, f"<DeleteResult>{deleted}</DeleteResult>".encode()
        if "/" not in key:  # Such as Azure's batches.
            return 400, {}, b"<Error><Code>NotImplemented</Code></Error>"
        if method == "DELETE":
            (self.root / key).unlink(missing_ok=True)
            return 204, {}, b""
        return self._write(key, query, headers, body)

    def read(self, method, key, headers):
        try:
            file = open(f"{self.root}/{key}", "rb", buffering=0)  # noqa: SIM115
        except OSError:
            self.served.append(Served(method, key, 0, 0))
            return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
        with file:
            status = os.fstat(file.fileno())
            extra = {
                "ETag": _etag(status),
                "Last-Modified": formatdate(status.st_mtime, True, True),
            }
            if self.honours_conditions and headers.get("if-match") not in (None, extra["ETag"]):
                return 412, {}, b"<Error><Code>PreconditionFailed</Code></Error>"
            code, begin, end = 200, 0, status.st_size
            if "range" in headers:
                first, last = headers["range"].removeprefix("bytes=").split("-")
                code, begin, end = 206, int(first), min(int(last or end) + 1, end)
                if begin >= end:
                    return 416, {}, b""
                extra["Content-Range"] = f"bytes {begin}-{end - 1}/{status.st_size}"
            self.served.append(Served(method, key, begin, end))
            if method == "HEAD":
                return code, extra | {"Content-Length": end - begin}, b""
            return code, extra, os.pread(file.fileno(), end - begin, begin)

    def _write(self, key, query, headers, body):
        path = self.root / key
        if "uploads" in query:
            self._parts[key] = {}
            return 200, {}, b"<Result><UploadId>1</UploadId></Result>"
        if "partNumber" in query:
            self._parts[key][int(query["partNumber"])] = body
            return 200, {"ETag": '"part"'}, b""
        if "uploadId" in query:
            body = b"".join(part for _, part in sorted(self._parts.pop(key).items()))
        only_new = headers.get("if-none-match") or headers.get("x-goog-if-generation-match")
        if only_new and path.exists():
            return 412, {}, b"<Error><Code>PreconditionFailed</Code></Error>"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)
        tag = _etag(path.stat())
        return 200, {"ETag": tag}, f"<Result><ETag>{tag}</ETag></Result>".encode()

    def _listing(self, bucket, query):
        prefix, as_azure = query.get("prefix", ""), "comp" in query
        after = unquote(query.get("continuation-token") or query.get("marker", ""))
        folder, start = prefix.rpartition("/")[::2]
        found = {}
        for path in (self.root / bucket / folder).glob("*"):
            name = f"{folder}/{path.name}".lstrip("/") + "/" * path.is_dir()
            is_empty = path.is_dir() and not any(inner.is_file() for inner in path.rglob("*"))
            if path.name.startswith(start) and not is_empty:
                found[name] = path
        for key in self.odd_keys:
            if key.startswith(prefix):
                found[prefix + "".join(key[len(prefix) :].partition("/")[:2])] = self.root
        names = sorted(name for name in found if name > after)
        page, parts = names[: self.page_size], []
        for name in page:
            shown = quote_plus(name, "/") if "encoding-type" in query else escape(name)
            if name.endswith("/"):
                parts.append((_AZURE_FOLDER if as_azure else _S3_FOLDER).format(shown))
                continue
            with suppress(FileNotFoundError):  # Another process may be deleting.
                form, status = _AZURE_FILE if as_azure else _S3_FILE, found[name].stat()
                parts.append(form.format(shown, status.st_size, _etag(status)))
        tag = "NextMarker" if as_azure else "NextContinuationToken"
        more = f"<{tag}>{quote(page[-1])}</{tag}>" if names != page else ""
        if as_azure:
            return f"<EnumerationResults><Blobs>{''.join(parts)}</Blobs>{more}</EnumerationResults>"
        parts.sort(key=lambda part: part.startswith("<Common"))
        more += "<EncodingType>url</EncodingType>" * ("encoding-type" in query)
        return f"<ListBucketResult>{''.join(parts)}{more}</ListBucketResult>"


_S3_FOLDER = "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>"
_S3_FILE = (
    "<Contents><Key>{}</Key><Size>{}</Size><ETag>{}</ETag>"
    "<LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
)
_AZURE_FOLDER = "<BlobPrefix><Name>{}</Name></BlobPrefix>"
_AZURE_FILE = (
    "<Blob><Name>{}</Name><Properties><Content-Length>{}</Content-Length><Etag>{}</Etag>"
    "<Last-Modified>Wed, 01 Jan 2020 00:00:00 GMT</Last-Modified>"
    "<Content-Type>application/octet-stream</Content-Type></Properties></Blob>"
)


if __name__ == "__main__":
    print(Server(sys.argv[1], float(sys.argv[2])).port, flush=True)
    sys.stdin.read()
