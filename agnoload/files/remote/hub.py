"""Reading a repository of the Hugging Face Hub, within its quota of a few API calls a second.

A branch is pinned to its commit once, and a folder is listed once. Reads then go to the resolver,
which has a larger quota, or straight to where the resolver last sent them.
"""

import os
import re
import threading
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from agnoload.files.remote.credentials import Options

Listing = dict[str, tuple[int, str] | None]

_PATH = re.compile(
    r"hf://(?:(dataset|space|model)s/|(?!(?:dataset|space|model|bucket|kernel)s/))"
    r"([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[\w.-]+|[^/]+))?(?:/(.*)|$)"
)
_SILENT_SECONDS = 10


class Repository(NamedTuple):
    kind: str
    name: str
    revision: str


def split(url: str) -> tuple[Repository, str] | None:
    """The repository that a URL is in, if any, and the path within it.

    >>> split("hf://datasets/me/web@refs/convert/parquet/en/0.parquet")
    (Repository(kind='dataset', name='me/web', revision='refs/convert/parquet'), 'en/0.parquet')
    """
    if found := _PATH.fullmatch(url):
        kind, name, revision, path = found.groups("")
        return Repository(kind or "model", name, unquote(revision or "main")), path
    return None


class Hub:
    """What one source has learnt of the Hub. Only the commits are pickled."""

    def __init__(self, commits: dict[Repository, str] | None = None) -> None:
        self._commits = commits or {}
        self._listings: dict[tuple[Repository, str], Listing] = {}
        self._redirects: dict[str, str] = {}
        self._locks: dict[int, threading.RLock] = {}  # By process: one may be held at a fork.

    def __reduce__(self) -> tuple[object, ...]:
        return Hub, (dict(self._commits),)

    def answer(
        self, repository: Repository, path: str, options: Options, verb: str, *arguments: Any
    ) -> object:
        """Carry out a "stat", "list" or "get" of `clients.Request`."""
        if verb == "get":
            return self._read(repository, path, options, *arguments)
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if verb == "list":
                return self._list(repository, path, options)
            status = self._list(repository, path.rpartition("/")[0], options).get(path)
        if status is None:
            raise FileNotFoundError(path)
        return status

    def _list(self, repository: Repository, folder: str, options: Options) -> Listing:
        from huggingface_hub import HfApi

        if (listing := self._listings.get((repository, folder))) is not None:
            return listing
        beside = (
            self._list(repository, folder.rpartition("/")[0], options) if folder else {"": None}
        )
        if folder not in beside or beside[folder]:
            return {}  # It is a file, or is not there.
        api = HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
        kind, name, revision = repository
        if repository not in self._commits:
            found = api.repo_info(
                name, repo_type=kind, revision=revision, timeout=6 * _SILENT_SECONDS
            )
            self._commits[repository] = found.sha
        commit = self._commits[repository]
        listing = self._listings[repository, folder] = {
            each.path: (each.size, each.blob_id) if hasattr(each, "blob_id") else None
            for each in api.list_repo_tree(name, folder or None, repo_type=kind, revision=commit)
        }
        return listing

    def _read(
        self, repository: Repository, path: str, options: Options, begin: int, end: int, _: object
    ) -> bytes:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        where = {"repo_type": repository.kind, "revision": self._commits[repository]}
        url = hf_hub_url(repository.name, path, endpoint=options.get("endpoint"), **where)
        headers = {"Range": f"bytes={begin}-{end - 1}", "Accept-Encoding": "identity"}
        response = None
        with suppress(KeyError):
            response = get_session().get(
                self._redirects[url], headers=headers, timeout=_SILENT_SECONDS
            )
        if response is None or response.status_code >= 400:  # A redirect's signature expires.
            headers |= build_hf_headers(token=options.get("token"))
            response = get_session().get(url, headers=headers, timeout=_SILENT_SECONDS)
            hf_raise_for_status(response)
            if urlsplit(str(response.url)).netloc != urlsplit(url).netloc:
                self._redirects[url] = str(response.url)
        if len(response.content) != end - begin:
            raise ValueError("Range request not supported")
        return bytes(response.content)
