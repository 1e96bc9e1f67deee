"""What reading a plan's steps from cloud storage takes: requests, bytes and money.

A source that fits in a host's cache is fetched once by each host, in large blocks. Any other is
read by exact ranges, with one request for each run of neighbouring tokens in each stored feature.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from agnoload.cli.plan.request import Data, Options
from agnoload.cli.plan.sections import Section, sample_steps, titled
from agnoload.core.checks import whole_number
from agnoload.core.ragged import ceil_div
from agnoload.core.source import heads, spread
from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.files.remote.copies import BLOCK_BYTES
from agnoload.formats.finding import Wanted, examine, find
from agnoload.memory.report import format_bytes
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step

# The list price of reads from Standard storage, on both Google Cloud Storage and S3.
DOLLARS_PER_MILLION_REQUESTS = 0.40
# A new Google bucket serves about this many reads a second, and an S3 prefix 5,500.
_REQUESTS_PER_SECOND = 5000
FLAGS = ("hosts", "step_time", "request_price")
_MOST_STEPS = 200
_FEW_BYTES = 1024
_RECORDS = {"TFRecord", "ArrayRecord", "json", "jsonl", "empty"}  # Each is fetched whole.
_ROWS = {
    "host_step": "a step, each host",
    "step": "a step, all hosts",
    "second": "a second, all hosts",
    "once": "once, all hosts",
    "run": "the run",
}


class _Stored:
    """How one source lies in its files.

    Attributes:
        size: the bytes of all that is read from it.
        arrays: how many arrays an entry is read from.
        token_bytes: for each planned feature, the bytes of a token with all that is aligned to it.
        entry_bytes: the bytes of an entry that do not depend on its length.
        is_apart: whether each example takes requests of its own, even beside its neighbour.
    """

    def __init__(self, name: str, data: Data) -> None:
        if (source := data.source) is None:
            raise ValueError(
                f"The cost depends on the bytes of the data, and {name!r} is only a file of "
                "lengths. Pass the data themselves, or leave out the flags for cost."
            )
        wanted: Wanted = "flat" if "dtype" in data.options else "tokens"
        split = (data.options.get("split") or "").partition("[")[0].strip() or None
        paths = [] if source.is_concatenated else data.paths  # Those are plain arrays.
        files = [file for path in paths for file in find(path, split, wanted, locate)]
        examine(files)
        formats = {file.content.format for file in files} or {"npy"}
        stored = {n: field for n, field in source.fields.items() if field.dtype is not None}
        self.is_apart = formats <= _RECORDS or not formats.isdisjoint(["TFDS", "MDS"])
        self.arrays = len(data.paths if formats <= _RECORDS or "TFDS" in formats else stored)
        self.token_bytes, self.entry_bytes = dict.fromkeys(data.lengths, 0), 0.0
        if formats <= _RECORDS:
            self.entry_bytes, stored = sum(f.path.stat().st_size for f in files) / len(source), {}
        for n, field in stored.items():
            size = np.dtype(field.dtype).itemsize * math.prod(field.shape)
            if field.follows in self.token_bytes:
                self.token_bytes[field.follows] += size
            elif field.follows:
                self.entry_bytes += size * heads(source, spread(len(source)), [n])[n].whole.mean()
            else:
                self.entry_bytes += size
        self.size = round(self._bytes(data.lengths))

    def _bytes(self, lengths: Mapping[str, NDArray[np.integer]]) -> float:
        tokens = sum(n * int(lengths[f].sum(dtype=np.int64)) for f, n in self.token_bytes.items())
        return tokens + len(next(iter(lengths.values()))) * self.entry_bytes

    def reads(self, step: Step, own: NDArray[np.bool_]) -> tuple[float, float]:
        """The requests and the bytes for those entries of a step that `own` marks."""
        runs = own.sum() if self.is_apart else (own & ~_continues(step)).sum()
        return runs * self.arrays, self._bytes({f: each[own] for f, each in step.lengths.items()})


def _continues(step: Step) -> NDArray[np.bool_]:
    """Whether each entry starts in the files where the one before it in its row ends."""
    name = next(iter(step.starts))
    starts, ends = step.starts[name], step.starts[name] + step.lengths[name]
    follows = (np.diff(step.indices) == 1) & (np.diff(step.rows) == 0) & (starts[1:] == 0)
    return np.append(False, follows & (ends == step.source_lengths[name])[:-1])


def estimate(plan: Plan, names: list[str], sources: dict[str, Data], options: Options) -> Section:
    """The figures for the sources that are remote. `names` are the plan's, in its order.

    If none is, but a flag for cost was given, they are for all sources, as if they were uploaded.
    """
    opened = {name: data for name, data in sources.items() if data.source is not None}
    remote = {n: d for n, d in opened.items() if not all(isinstance(p, Path) for p in d.paths)}
    if not remote and not options.keys() & {*FLAGS, "cache_limit"}:
        return Section([], {})
    hosts, step_time = whole_number("hosts", options.get("hosts", 1)), options.get("step_time")
    limits = {
        n: Access(cache_limit=d.options.get("cache_limit")).cache_limit for n, d in sources.items()
    }
    stored = {name: _Stored(name, data) for name, data in (remote or sources).items()}
    ranged = {name: each for name, each in stored.items() if each.size > limits[name]}
    cached = {name: each.size for name, each in stored.items() if name not in ranged}

    # Each figure is a number of requests, and their bytes.
    per_step = np.zeros(2)
    for step in sample_steps(plan, most=_MOST_STEPS) if ranged else ():
        for name, each in ranged.items():
            per_step += each.reads(step, step.sources == names.index(name))
    per_step /= min(len(plan), _MOST_STEPS)
    blocks = sum(ceil_div(size, BLOCK_BYTES) for size in cached.values())
    once = hosts * np.array([blocks, sum(cached.values())], float)
    figures = {"host_step": per_step / hosts, "step": per_step}
    figures |= {"second": per_step / step_time} if step_time else {}
    figures |= {"once": once, "run": once + per_step * len(plan)}
    price = options.get("request_price", DOLLARS_PER_MILLION_REQUESTS)
    dollars, notes = figures["run"][0] * price / 1e6, _notes(per_step, step_time, ranged)
    facts = {
        "hosts": hosts,
        "sources": {
            name: {"bytes": each.size, "read": "ranges" if name in ranged else "cached"}
            for name, each in stored.items()
        },
        **{key: {"requests": requests, "bytes": size} for key, (requests, size) in figures.items()},
        "dollars_per_million": price,
        "dollars": dollars,
        "least_step_time": per_step[0] / _REQUESTS_PER_SECOND,
        "notes": notes,
    }
    rows = [
        [_ROWS[key], f"{requests:,.{int(requests < 100)}f}", format_bytes(round(size))]
        for key, (requests, size) in figures.items()
    ]
    title = f"reading from cloud storage, on {hosts:,} host{'s' * (hosts != 1)}"
    lines = titled(title, ["", "requests", "bytes"], rows)
    ways = {"read by range": list(ranged), "fetched once by each host": list(cached)}
    lines += [f"  {way}: {', '.join(some)}" for way, some in ways.items() if some]
    bill = f"The requests cost ${dollars:,.2f}, at ${price:.2f} a million."
    lines += [f"  {line}" for line in [f"{bill} Bytes are free within one region.", *notes]]
    return Section(lines, {"cost": facts})


def _notes(
    step: NDArray[np.float64], seconds: float | None, ranged: dict[str, _Stored]
) -> list[str]:
    """Without the `seconds` of a step, it warns at one second, or if requests bring little."""
    requests, size = step
    if not requests:
        return []
    least, is_short = requests / _REQUESTS_PER_SECOND, size / requests < _FEW_BYTES
    notes = [
        f"Cloud storage starts at about {_REQUESTS_PER_SECOND:,} requests a second, which allows "
        f"a step every {least:.3g} s."
    ]
    if least > (seconds or 1) or (is_short and not seconds):
        cause = "the examples or rows are so short that a" if is_short else "a"
        largest = format_bytes(max(each.size for each in ranged.values()))
        notes += [
            f"Warning: {cause} request brings {format_bytes(int(size / requests))}, and "
            f"that limit {'will' if seconds else 'may'} hold training back.",
            f"Raise cache_limit above {largest}, so that each host fetches the data once, or copy "
            "them to a local disk. Or join documents by chunk, which takes one request a row, "
            "and so fewer the longer its rows are.",
        ]
    return notes
