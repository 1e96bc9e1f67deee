"""How the remote files of one source are reached, and how much of them the disk may keep."""

import operator
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agnoload.files.providers import portable

DEFAULT_CACHE_LIMIT = 20 * 2**30


class Access:
    """The options of one `open_source` call. Every URL derived from its data shares this object.

    `cache_folder` may be a URL, for sharing scans. Data are then kept in the default folder.
    """

    def __init__(
        self,
        cache_folder: object = None,
        cache_limit: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            # The value is not shown, since it may be a credential.
            raise ValueError(
                f"storage_options is a {type(storage_options).__name__}, and should be a dict, "
                "such as {'region': 'us-east-1'}."
            )
        self._cache_folder = cache_folder if isinstance(cache_folder, Path) else None
        self.cache_limit = _checked_limit(cache_limit)
        self.storage_options = _nested(storage_options or {})
        # The size of all remote files that have been opened for their data.
        self.data_bytes = 0
        # The version of an object whose server gives none. No other call finds what this one keeps.
        self.stand_in_version = f"#{os.urandom(16).hex()}"
        # An unpickled copy counts afresh, and goes by the larger of its own sum and the original's.
        self._counted: set[str] = set()
        self._sum = 0
        # What the servers have said, by URL, so that nothing is asked twice.
        self.statuses: dict[str, Any] = {}
        self.listings: dict[str, dict[str, Any]] = {}
        self.listing_locks: dict[tuple[int, str], threading.Lock] = {}  # By process and folder.
        self.heads: dict[str, list[bytes]] = {}  # The first bytes of a few files.
        self.hubs: dict[str, Any] = {}  # By root, the commits that are pinned on the Hub.
        self.answered: set[str] = set()  # The buckets for which an outage is waited out.
        self.in_use: dict[str, object] = {}  # Maps that keep converted copies from being removed.
        self.full_until = 0.0  # The time until which the cache is taken to have no room.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_counted": set(),
            "_sum": 0,
            "statuses": {},
            "listings": {},
            "heads": {},
            "listing_locks": {},
            "storage_options": portable(self.storage_options),
            "in_use": {},
        }

    @property
    def cache_folder(self) -> Path:
        """The local folder that holds what is fetched."""
        return self._cache_folder or default_cache_folder()

    @property
    def data_fit(self) -> bool:
        return self.data_bytes <= self.cache_limit

    def count(self, url: str, size: int) -> None:
        if url not in self._counted:
            self._counted.add(url)
            self._sum += size
            self.data_bytes = max(self.data_bytes, self._sum)


def _nested(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with a dot in a name read as a dict within a dict, as flags need.

    >>> _nested({"anon": True, "client_options.timeout": "9s", "client_options.proxy_url": "a"})
    {'anon': True, 'client_options': {'timeout': '9s', 'proxy_url': 'a'}}
    """
    found = {name: value for name, value in options.items() if "." not in str(name)}
    for name in [name for name in options if name not in found]:
        outer, _, inner = name.partition(".")
        found[outer] = _nested({**found.get(outer, {}), inner: options[name]})
    return found


def _checked_limit(limit: Any) -> int:
    if limit is None:
        return DEFAULT_CACHE_LIMIT
    if isinstance(limit, float) and limit.is_integer():  # As in 50e9.
        limit = int(limit)
    if isinstance(limit, bool) or not hasattr(limit, "__index__") or limit < 0:
        raise ValueError(
            f"cache_limit={limit!r} is not a number of bytes. Pass a whole number, such as "
            "50 * 2**30, or 0 to keep no data on the disk."
        )
    return operator.index(limit)


def local_path(text: str) -> Path | None:
    """The absolute path that a path or a file:// URL names. None for any other URL."""
    scheme, separator, rest = text.partition("://")
    if separator and scheme.lower() == "file":
        from urllib.request import url2pathname

        text = url2pathname(rest.removeprefix("localhost") if rest[9:10] == "/" else rest)
    elif separator and scheme.replace("+", "").isalnum():
        return None
    return Path(os.path.abspath(os.path.expanduser(text)))


def default_cache_folder() -> Path:
    """$AGNOLOAD_CACHE if it is local, or else the place where this system keeps caches."""
    import platformdirs

    chosen = os.environ.get("AGNOLOAD_CACHE")
    usual = platformdirs.user_cache_path("agnoload", appauthor=False, opinion=False)
    return (local_path(chosen) if chosen else None) or usual
