"""Writing units on all the cores of one host.

Each worker process reads, tokenises and uploads whole units, so nothing passes through this one.
A unit that is too large a share of the work for that is read here, and its blocks are dealt out.
A small job is not worth starting processes, and has only the tokeniser's own threads.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from logging.handlers import QueueHandler
from operator import methodcaller
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from agnoload.files.remote.clients import OBSTORE_SCHEMES
from agnoload.preparing.inputs.reading import Unparsed
from agnoload.preparing.units import Encoded, Unit, Writer
from agnoload.sources.workers import num_cores, run_in_worker, start_pool

if TYPE_CHECKING:
    from loky import ProcessPoolExecutor

log = logging.getLogger(__name__)

# A worker takes a second or two to start, so there is one for each so many bytes of files. Text
# with a loss mask takes far more Python.
BYTES_PER_WORKER, MASK_COST = 64 << 20, 64
MAX_WORKERS = 64  # With more cores, each gets several threads for its tokeniser.
_REMOTE_UNITS = 4  # Without workers, so many are under way, since they wait for the network.
_STOP_SECONDS = 5
_WORKER_LOST = (
    "A worker process has ended, perhaps for lack of memory, so this one goes on alone, and more "
    "slowly. To get workers again, stop it and run the same job."
)


def _in_worker(writer: Writer, call: methodcaller) -> tuple[Any, list[logging.LogRecord]]:
    """The result, and what was logged on the way."""
    logged: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logger = logging.getLogger("agnoload")
    logger.handlers = [QueueHandler(logged)]
    logger.setLevel(logging.INFO)
    return call(writer), [logged.get() for _ in range(logged.qsize())]


class Cores:
    """Runs units in the background. Whatever fails in a worker is done again in this process.

    Attributes:
        running: By their keys, the units that have been started and not yet collected.
    """

    def __init__(self, writer: Writer) -> None:
        self.running: dict[str, Unit] = {}
        self._writer, self._threads = writer, list[threading.Thread]()
        self._results: SimpleQueue[tuple[Unit, str | BaseException]] = SimpleQueue()
        self._pool: ProcessPoolExecutor | None = None
        self._stopped = threading.Event()
        self._said: set[str] = set()
        # torchrun starts several processes on a host, which share its cores.
        self._cores = max(num_cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)
        # The tokenisers spread a block over all cores themselves. A second thread keeps those busy
        # while the first one needs the GIL. A chat recipe is for one thread only.
        threads = 1 if writer.encoder.has_masks else min(self._cores, 2)
        self._here = ThreadPoolExecutor(threads, "agnoload-prepare")
        self._workers = self._load = 0
        self._dealt: set[str] = set()
        path = writer.output.path
        self._slots = 1 if isinstance(path, Path) else _REMOTE_UNITS
        # Some of fsspec's file systems live in the memory of one process.
        self._can_send = isinstance(path, Path) or str(path).partition(":")[0] in OBSTORE_SCHEMES

    def offer(self, units: Sequence[Unit]) -> None:
        """Start the first of these units, as many as there is room for."""
        self._load = max(sum(unit.size for unit in units), self._load if self.running else 0)
        cost = self._load * (MASK_COST if self._writer.encoder.has_masks else 1)
        count = min(self._cores, MAX_WORKERS, cost // BYTES_PER_WORKER)
        if count > max(2 * self._workers - 1, 1) and not self.running:
            self._start_workers(count)
        for unit in (unit for unit in units if unit.key not in self.running):
            if len(self.running) >= (self._workers or self._slots):
                break
            self.running[unit.key] = unit
            is_sent = self._pool and self._can_send and unit.size * self._workers < 1.5 * self._load
            thread = threading.Thread(target=self._write, args=(unit, is_sent), daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def collect(self, seconds: float) -> list[str]:
        """Wait up to so long for a unit to end. Gives the notes of all that have."""
        notes: list[str] = []
        with suppress(Empty):
            while True:
                unit, result = self._results.get(timeout=0 if notes else seconds)
                del self.running[unit.key]
                if isinstance(result, BaseException):
                    raise result
                notes.append(result)
        return notes

    def stop(self) -> None:
        """Give up the units that are under way. Others may be offered afterwards."""
        self._stopped.set()
        self._stop_workers()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        self.running, self._results, self._stopped = {}, SimpleQueue(), threading.Event()

    def close(self) -> None:
        self.stop()
        self._here.shutdown(cancel_futures=True)

    def _start_workers(self, count: int) -> None:
        self._stop_workers()
        threads = {"RAYON_NUM_THREADS": str(-(-self._cores // count))}
        function = partial(_in_worker, self._writer)
        self._pool = start_pool(count, function, None, "Tokenising", threads)
        self._workers = count

    def _stop_workers(self) -> None:
        pool, self._pool, self._workers = self._pool, None, 0
        if pool:
            pool.shutdown(kill_workers=True)

    def _write(self, unit: Unit, is_sent: bool) -> None:
        results, encode = self._results, partial(self._encode, self._stopped)
        try:
            note = self._taken(self._send("write", unit)) if is_sent else None
            if note is None:
                self._dealt.add(unit.key)
                note = self._writer.write(unit, encode)
            results.put((unit, note))
        except BaseException as error:
            results.put((unit, error))
        self._dealt.discard(unit.key)

    def _send(self, method: str, *arguments: object) -> Future[Any] | None:
        """Have a worker call this method of its `Writer`. None if there is no worker."""
        pool, call = self._pool, methodcaller(method, *arguments)
        with suppress(RuntimeError):  # The pool is broken for good once a worker has been killed.
            return pool.submit(run_in_worker, call) if pool else None
        return None

    def _taken(self, sent: Future[Any] | None) -> Any:
        """A worker's result, or None if there is none."""
        if sent is None or sent.exception():
            is_broken = sent and isinstance(sent.exception(), BrokenExecutor)
            if is_broken and self._pool and _WORKER_LOST not in self._said:
                self._said.add(_WORKER_LOST)
                log.warning(_WORKER_LOST)
            return None
        result, logged = sent.result()
        for record in logged:
            logger = logging.getLogger(record.name)
            if record.msg not in self._said and logger.isEnabledFor(record.levelno):
                self._said.add(record.msg)
                logger.handle(record)
        return result

    def _encode(
        self, stopped: threading.Event, blocks: Iterable[Unparsed], tokenise: bool
    ) -> Iterator[Encoded]:
        def start(block: Unparsed) -> Callable[[], Encoded]:
            if stopped.is_set():
                raise CancelledError
            here = partial(self._here.submit, self._writer.encode, block, tokenise)
            if sent := self._send("encode", block, tokenise):
                return lambda: self._taken(sent) or here().result()
            return here().result

        ahead: deque[Callable[[], Encoded]] = deque()
        for wait in _until_error(map(start, blocks)):
            ahead.append(wait)
            while len(ahead) > 1 + 2 * self._workers // max(len(self._dealt), 1):
                yield ahead.popleft()()
        while ahead:
            yield ahead.popleft()()


def _until_error(waits: Iterator[Callable[[], Encoded]]) -> Iterator[Callable[[], Encoded]]:
    """An error in reading waits its turn: the blocks before it count, and may hold an earlier."""
    try:
        yield from waits
    except ValueError as error:
        (failed := Future[Encoded]()).set_exception(error)
        yield failed.result
