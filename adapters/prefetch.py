"""Reading steps ahead of the training loop, in order, without losing an error."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from agnoload.batching.batches import Batch, Batches
from agnoload.core.checks import whole_number
from agnoload.planning.plan import check_same_past, with_ordering
from agnoload.planning.tables import NEWEST_ORDERING

Item = TypeVar("Item")


def require_batches(batches: object) -> None:
    if not isinstance(batches, Batches):
        raise ValueError(
            f"A loader cannot read a {type(batches).__name__}. Pass Batches(source, plan)."
        )


def require_same_past(old: Batches, new: Batches, step: int) -> None:
    """Refuse batches whose steps before `step` are not those that the loader has given."""
    require_batches(new)
    check_same_past(old.plan, new.plan, step)


def under_ordering(batches: Batches, ordering: int) -> Batches:
    """The same batches, in the order that a state from that ordering counts in."""
    if ordering == batches.plan.outline.ordering:
        return batches
    whole_number("ordering", ordering, most=NEWEST_ORDERING)
    return batches.with_plan(with_ordering(batches.plan, ordering))


def read_step(batches: Batches, number: int) -> Batch:
    """`batches[number]`, with no error that a framework would take for the end of the data."""
    try:
        return batches[number]
    except IndexError as error:
        raise RuntimeError(f"Reading step {number} failed with {error!r}.") from error
    except Exception as error:
        # Pickling an error in a worker process keeps its notes but loses its cause.
        cause = f", because of {error.__cause__!r}" if error.__cause__ else ""
        error.add_note(f"Step {number} could not be read{cause}.")
        raise


def prefetched(
    work: Callable[[int], Item],
    numbers: Iterable[int],
    *,
    num_threads: int,
    depth: int,
    finish: Callable[[], object] = lambda: None,
) -> Generator[Item, None, None]:
    """`map(work, numbers)`, up to `depth` items early. Closing or dropping it ends its threads.

    `finish` is called at the end, however that comes. With one thread, no work is then running.

    >>> list(prefetched(abs, [-1, -2, -3], num_threads=2, depth=2))
    [1, 2, 3]
    """
    if not (num_threads and depth):
        try:
            yield from map(work, numbers)
        finally:
            finish()
        return
    pool = ThreadPoolExecutor(num_threads, thread_name_prefix="agnoload")
    pending: deque[Future[Item]] = deque()
    try:
        for number in numbers:
            pending.append(pool.submit(work, number))
            if len(pending) > depth:
                yield _take(pending)
        while pending:
            yield _take(pending)
    finally:
        # Do not wait for the threads, since the garbage collector may run this on one of them.
        running = [future for future in pending if not future.cancel()]
        pool.shutdown(wait=False)
        if running:
            running[-1].add_done_callback(lambda _: finish())
        else:
            finish()


def _take(pending: deque[Future[Item]]) -> Item:
    # The future stays in the queue while it is awaited, so that after a Ctrl-C `prefetched` still
    # knows that it is running.
    item = pending[0].result()
    pending.popleft()
    return item
