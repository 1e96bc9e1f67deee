"""Long scans, shared among the cores, with a progress bar.

Decoding holds the GIL, so threads would not help. `multiprocessing` would either fork a process
that may be running JAX, or run the user's script again. So workers are fresh interpreters, and
only ever assistants: this process works too, and redoes whatever a worker fails at. An error is
therefore always raised here, with its own traceback.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

logger = logging.getLogger("agnoload")

# A worker takes about this long to import its libraries, so there is one for each such stretch.
SECONDS_PER_WORKER = 3.0
MAX_WORKERS = 31
_MAX_PICKLE_BYTES = 256 * 2**20


def num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """A bar that appears once the work has lasted a second, if tqdm is installed."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield lambda done: None
        return
    pause = 0.2 if sys.stderr and sys.stderr.isatty() else 5  # Each update is a line in a log.
    with tqdm(
        desc=label, total=total, unit=unit, unit_scale=True, delay=1, mininterval=pause
    ) as bar:
        yield bar.update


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
    """`function` of each job, in order. `sizes` weighs the jobs, in the bar's `unit`.

    A worker gets jobs only if `trial()` gives there what it gives here: a user's function may
    depend on state that pickling does not carry.
    """
    waiting = deque(range(len(jobs)))
    results: dict[int, Result] = {}
    total, done = sum(sizes), 0
    with progress(label, total, unit) as advance, ExitStack() as stack:

        def run(number: int, how: Callable[[Job], Result]) -> None:
            results[number] = how(jobs[number])
            advance(sizes[number])

        workers: list[_Worker] = []
        began = time.monotonic()
        while (number := _take(waiting)) is not None:
            run(number, function)
            done += sizes[number]
            spent = time.monotonic() - began
            wanted = int(spent * (total - done) / max(done, 1) / SECONDS_PER_WORKER)
            # The first jobs pay for imports and cold caches, so they foretell little.
            if share and wanted and spent > SECONDS_PER_WORKER / 10:
                share = False
                count = min(wanted, num_cores() - 1, MAX_WORKERS, len(waiting))
                if count and (payload := _pickled((function, trial), label)):
                    expected = trial() if trial else None
                    with suppress(OSError):
                        for _ in range(count):
                            workers.append(_Worker(payload, expected, waiting, run))
                            stack.callback(workers[-1].stop)
        for worker in workers:
            with worker.busy:
                pass
        while (number := _take(waiting)) is not None:
            run(number, function)
    return [results[number] for number in range(len(jobs))]


def _take(waiting: deque[int]) -> int | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


class _Bounded(bytearray):
    def write(self, data: Any) -> None:
        if len(self) + memoryview(data).nbytes > _MAX_PICKLE_BYTES:
            raise ValueError("the data are in memory, and too large to copy to each worker")
        self.extend(memoryview(data).tobytes())


def _pickled(value: object, label: str) -> bytearray | None:
    dump: Any = pickle.dump
    with suppress(ImportError):
        from cloudpickle import dump  # type: ignore[no-redef]  # It also takes lambdas.
    payload = _Bounded()
    try:
        dump(value, payload)
    except Exception as error:
        logger.warning("%s on one core only, as the work cannot be pickled: %s", label, error)
        return None
    return payload


class _Worker:
    """A process, and the thread here that feeds it jobs until none is left or one fails."""

    def __init__(
        self,
        payload: bytearray,
        expected: object,
        waiting: deque[int],
        run: Callable[[int, Callable[[Any], Any]], None],
    ) -> None:
        self.busy = threading.Lock()
        self._waiting, self._run, self._stopping = waiting, run, False
        # The accelerators belong to the training process, and each worker is given one core.
        settings = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **settings, "PYTHONPATH": path},
        )
        self._thread = threading.Thread(target=self._feed, args=(payload, expected), daemon=True)
        self._thread.start()

    def _ask(self, question: object) -> Any:
        pickle.dump(question, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _feed(self, payload: bytearray, expected: object) -> None:
        try:
            agrees = self._ask(payload) == expected
        except Exception:
            agrees = False
        if not agrees and not self._stopping:
            logger.warning("A worker process could not repeat this one's results, and is not used.")
        while agrees:
            with self.busy:
                if (number := _take(self._waiting)) is None:
                    return
                try:
                    self._run(number, self._ask)
                except Exception:
                    self._waiting.appendleft(number)
                    return

    def stop(self) -> None:
        self._stopping = True
        self._process.kill()
        self._thread.join()
        with suppress(OSError), self._process:  # Closes the pipes and reaps the process.
            pass


def serve() -> None:
    """The life of a worker. It ends with its input, so it cannot outlive its parent."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a transform prints must not get into the answers.
    function, trial = pickle.loads(pickle.load(sys.stdin.buffer))
    answer = trial() if trial else None
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        answer = function(pickle.load(sys.stdin.buffer))
