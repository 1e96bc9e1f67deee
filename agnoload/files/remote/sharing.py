"""Work that one of many hosts does, and leaves in a bucket for the others.

A host claims the work by creating a lock object, and rewrites that while it works. If a claim falls
silent, the next host claims the next number. Claims only save work: two hosts that both do it
write the same bytes.
"""

import itertools
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agnoload.files.remote.url import Url

logger = logging.getLogger("agnoload")

HEARTBEAT_SECONDS = 15.0
SILENT_SECONDS = 90.0


@contextmanager
def turn_to_write(url: Url) -> Iterator[bool]:
    """Yields False once the object exists, or True if this process is the one to make it."""
    for attempt in itertools.count():
        claim = url.with_name(f"{url.name}.{attempt}.lock")
        if _exists(url):
            break
        try:
            claim.upload(uuid.uuid4().bytes, replace=False)
        except FileExistsError:
            _wait(url, claim)
            continue
        except OSError:  # The bucket is read-only for this host, which then works for itself.
            yield True
            return
        with _kept_alive(claim):
            yield not _exists(url)  # Its maker may have just finished and dropped its claim.
        return
    yield False


def _exists(url: Url) -> bool:
    url.refresh()
    return url.is_file()


def _wait(url: Url, claim: Url) -> None:
    """Until the object exists, or its claim is dropped or falls silent."""
    logger.warning("Waiting for another host, which is writing %s.", url)
    version, heard, pause = "", time.monotonic(), 0.1
    with suppress(FileNotFoundError):
        while not _exists(url) and time.monotonic() - heard < SILENT_SECONDS:
            if claim.stat().version != version:
                version, heard = claim.stat().version, time.monotonic()
            time.sleep(pause := min(2 * pause, 5))


@contextmanager
def _kept_alive(claim: Url) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                claim.upload(uuid.uuid4().bytes)

    thread = threading.Thread(target=beat, name="agnoload-claim", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            claim.unlink(missing_ok=True)
