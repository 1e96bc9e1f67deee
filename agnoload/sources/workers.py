"""Long scans, shared among the cores, with a progress bar.

Decoding holds the GIL, so threads would not help. `multiprocessing` would either fork a process
that may be running JAX, or run the user's script again; loky starts fresh interpreters instead.
They only assist: this process works too, and redoes any job at which a worker fails. So an error
is always raised here, with its own traceback.
"""

import logging
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import loky
    from tqdm import tqdm

Job = TypeVar("Job")
Result = TypeVar("Result")

logger = logging.getLogger("agnoload")

# A worker takes about this long to import its libraries, so one is started for each such stretch
# of work that is left.
SECONDS_PER_WORKER = 3.0
MAX_WORKERS = 31
# Seconds before a progress bar appears, and between its updates in a log, where each is a line.
BAR_DELAY, LOG_PAUSE = 1, 5
_REMOTE_THREADS = 32
_MAX_PICKLE_BYTES = 256 * 2**20
# The accelerators belong to the training process, and each worker is given one core.
_WORKER_SETTINGS = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

_function: Callable[[object], object]  # In a worker: what it does with each job.


def num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def progress_bar(label: str, total: int, unit: str, *, is_shown: bool = True) -> "tqdm":
    """A bar on standard error, which appears once the work has lasted a second."""
    from tqdm.auto import tqdm

    return tqdm(
        desc=label,
        total=total or None,
        unit=unit,
        unit_scale=True,
        delay=BAR_DELAY,
        mininterval=0.2 if sys.stderr and sys.stderr.isatty() else LOG_PAUSE,
        miniters=0,
        disable=not is_shown,
    )


@contextmanager
def progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Give a function that advances a `progress_bar`."""
    with progress_bar(label, total, unit) as bar:
        yield bar.update


def map_files(
    function: Callable[[Job], Result], jobs: Sequence[Job], *, remote: bool
) -> list[Result]:
    """Return `function` of each job. Jobs on remote files mostly wait, so many run at once."""
    if not remote or len(jobs) < 2:
        return [function(job) for job in jobs]
    # Each thread takes many jobs, since a future for each costs more than those that do not wait.
    waiting = deque(enumerate(jobs))
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}

    def work() -> None:
        while not errors:
            try:
                number, job = waiting.popleft()
            except IndexError:
                return
            try:
                results[number] = function(job)
            except Exception as error:
                errors[number] = error

    with ThreadPoolExecutor(_REMOTE_THREADS) as pool, ExitStack() as stack:
        stack.callback(waiting.clear)  # After Ctrl-C, only the jobs under way are waited for.
        for thread in [pool.submit(work) for _ in jobs[:_REMOTE_THREADS] if waiting]:
            thread.result()
    try:
        if errors:
            raise errors[min(errors)]
    finally:
        errors.clear()  # Their tracebacks lead back here, which would keep the jobs' files in use.
    return [results[number] for number in range(len(jobs))]


def run_jobs(
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    *,
    sizes: Sequence[int],
    label: str,
    unit: str,
    trial: Callable[[], object] | None = None,
    share: bool = True,
) -> list[Result]:
    """Return `function` of each job, in order. `sizes` weighs the jobs, in the bar's `unit`.

    Workers get jobs only if `trial()` gives there what it gives here, since a user's function
    may depend on state that pickling does not carry.
    """
    waiting, lock = deque(range(len(jobs))), threading.Lock()
    sent: dict[int, Future[Result]] = {}
    results: list[Result] = []
    total, done, began = sum(sizes), 0, time.monotonic()

    def feed(pool: "loky.ProcessPoolExecutor") -> None:
        """Keep one worker busy, until a job fails or none is left."""
        if error := pool.submit(int).exception():
            if waiting:
                logger.warning("A worker could not repeat this process's results, and is not used.")
            return
        while waiting and not error:
            with lock:
                number = waiting[-1]
                sent[number] = pool.submit(run_in_worker, jobs[number])
                waiting.pop()
            error = sent[number].exception()
            advance(0 if error else sizes[number])

    with progress(label, total, unit) as advance, ExitStack() as stack:
        for number, job in enumerate(jobs):
            with lock:  # This process takes jobs from the front, and the workers from the back.
                if waiting:
                    waiting.popleft()
            if number in sent and not sent[number].exception():
                results.append(sent[number].result())
                continue
            results.append(function(job))
            advance(sizes[number])
            done += sizes[number]
            spent = time.monotonic() - began
            wanted = int(spent * (total - done) / max(done, 1) / SECONDS_PER_WORKER)
            # The first jobs pay for imports and cold caches, so they foretell little.
            if share and wanted and spent > SECONDS_PER_WORKER / 10:
                share, count = False, min(wanted, num_cores() - 1, MAX_WORKERS, len(waiting))
                if count and (pool := start_pool(count, function, trial, label)):
                    threads = stack.enter_context(ThreadPoolExecutor(count))
                    stack.callback(pool.shutdown, kill_workers=True)
                    stack.callback(waiting.clear)
                    for _ in range(count):
                        threads.submit(feed, pool)
    return results


class _BoundedBuffer(bytearray):
    def write(self, data: Any) -> None:
        if len(self) + memoryview(data).nbytes > _MAX_PICKLE_BYTES:
            raise ValueError("the data are in memory, and too large to copy to each worker")
        self.extend(memoryview(data).tobytes())


def start_pool(
    count: int,
    function: object,
    trial: Callable[[], object] | None,
    label: str,
    variables: Mapping[str, str] | None = None,
) -> "loky.ProcessPoolExecutor | None":
    """Return a pool whose workers give `run_in_worker` to `function`, or None if there can be none.

    `variables` are added to their environment.
    """
    import cloudpickle
    import loky

    payload, expected = _BoundedBuffer(), trial() if trial else None
    try:
        cloudpickle.dump((function, trial, expected), payload)
    except Exception as error:
        logger.warning("%s on one core only, as the work cannot be pickled: %s", label, error)
        return None
    with suppress(OSError, NotImplementedError):  # Some containers have no semaphores.
        return loky.ProcessPoolExecutor(
            count,
            initializer=_start,
            initargs=(bytes(payload), os.getpid()),
            env={**_WORKER_SETTINGS, **(variables or {})},
        )
    return None


def _start(payload: bytes, parent: int) -> None:
    global _function
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    for stream in (1, 2):  # This process reports any error itself, when it redoes the job.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    _function, trial, expected = pickle.loads(payload)
    if trial and trial() != expected:
        raise ValueError("The trial gave other results in this worker.")


def _end_with(parent: int) -> None:
    """loky's workers would wait for ever for a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def run_in_worker(job: object) -> object:
    return _function(job)
