"""Where a loader's time goes."""

from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter

from agnoload.adapters.reading import read_step
from agnoload.batching.batches import Batch, Batches
from agnoload.files.remote.clients import TRAFFIC

Stats = dict[str, float]
"""What `stats()` gives: see `Meter`."""


def traffic() -> Counter[str]:
    """This process's `bytes_fetched` from cloud storage, and its `retries` of requests."""
    return Counter(vars(TRAFFIC.get()))


@dataclass(eq=False)
class Meter:
    """Totals since a loader was built. It costs a few readings of the clock a step.

    Attributes:
        batches: how many the loop has had.
        wait_seconds: how long the loop has waited for them.
        read_seconds: the time to read and transform them, summed over threads and workers.
        transfer_seconds: the time to make the framework's arrays and start their copies.
        of_workers: the `traffic` of worker processes. `stats` adds this process's.
    """

    batches: int = 0
    wait_seconds: float = 0.0
    read_seconds: float = 0.0
    transfer_seconds: float = 0.0
    of_workers: Counter[str] = field(default_factory=Counter)
    _before: Counter[str] = field(default_factory=traffic)

    def gave(self, asked_at: float) -> None:
        """Count a batch that the loop asked for at this `perf_counter`."""
        self.batches += 1
        self.wait_seconds += perf_counter() - asked_at

    def read(self, batches: Batches, number: int) -> Batch:
        """`read_step`, timed."""
        began, batch = perf_counter(), read_step(batches, number)
        seconds = perf_counter() - began
        self.read_seconds += seconds
        return batch

    def stats(self) -> Stats:
        # A copy of a loader in another process finds that process's own counts: never below 0.
        total = (traffic() - self._before) + self.of_workers
        return {
            "batches": self.batches,
            "wait_seconds": self.wait_seconds,
            "read_seconds": self.read_seconds,
            "transfer_seconds": self.transfer_seconds,
            "bytes_fetched": total["bytes_fetched"],
            "retries": total["retries"],
        }
