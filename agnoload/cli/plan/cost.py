"""What reading a plan's steps from a bucket takes: requests, bytes and money.

A source that fits in a host's cache is fetched once by each host, in large blocks. Any other is
read by exact ranges, with one request for each run of neighbouring tokens in each stored feature.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.cli.plan.data import Data
from agnoload.cli.plan.flags import DOLLARS_PER_MILLION_REQUESTS
from agnoload.cli.plan.sections import Section, sample_steps, titled
from agnoload.core.checks import whole_number
from agnoload.core.ragged import ceil_div
from agnoload.core.source import heads, spread
from agnoload.files.access import DEFAULT_CACHE_LIMIT
from agnoload.files.remote.copies import BLOCK_BYTES
from agnoload.memory.report import format_bytes
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step

Reads = NDArray[np.float64]
"""A number of requests, and their bytes."""

# A new Google bucket serves about this many reads a second, and an S3 prefix 5,500.
BUCKET_REQUESTS_PER_SECOND = 5000
_MOST_STEPS = 200
_RECORDS = {"TFRecord", "ArrayRecord", "json", "jsonl", "empty"}  # Each is fetched whole.
# With no --step-time, the warning comes if the limit binds at steps of this many seconds, or if a
# request brings fewer bytes than this.
_USUAL_STEP_TIME = 1.0
_FEW_BYTES = 1024
_ROWS = {
    "host_step": "a step, each host",
    "step": "a step, all hosts",
    "second": "a second, all hosts",
    "once": "once, all hosts",
    "run": "the run",
}


@dataclass(frozen=True)
class _Stored:
    """How one source lies in its files.

    Attributes:
        size: the bytes of all that is read from it.
        arrays: how many arrays an entry is read from.
        token_bytes: for each planned feature, the bytes of a token with all that is aligned to it.
        entry_bytes: the bytes of an entry that do not depend on its length.
        is_apart: whether each example takes requests of its own, even beside its neighbour.
    """

    size: int
    arrays: int
    token_bytes: dict[str, int]
    entry_bytes: float
    is_apart: bool = False

    def reads(self, step: Step, own: NDArray[np.bool_]) -> tuple[float, float]:
        """The requests and the bytes for those entries of a step that `own` marks."""
        tokens = sum(
            size * step.lengths[name][own].sum() for name, size in self.token_bytes.items()
        )
        runs = own.sum() if self.is_apart else (own & ~_continues(step)).sum()
        return runs * self.arrays, tokens + own.sum() * self.entry_bytes


def _continues(step: Step) -> NDArray[np.bool_]:
    """Whether each entry starts in the files where the one before it in its row ends."""
    name = next(iter(step.starts))
    starts, ends = step.starts[name], step.starts[name] + step.lengths[name]
    follows = (np.diff(step.indices) == 1) & (np.diff(step.rows) == 0) & (starts[1:] == 0)
    return np.append(False, follows & (ends == step.source_lengths[name])[:-1])


def _stored(name: str, data: Data) -> _Stored:
    source = data.source
    if source is None:
        raise ValueError(
            f"The cost depends on the bytes of the data, and {name!r} is only a file of lengths. "
            "Pass the data themselves, or leave out the flags for cost."
        )
    files, sides = data.files(), len(data.paths)
    formats = {file.content.format for file in files}
    if formats <= _RECORDS:
        size = sum(file.path.stat().st_size for file in files)
        return _Stored(size, sides, token_bytes={}, entry_bytes=size / len(source), is_apart=True)
    token_bytes, entry_bytes, arrays = dict.fromkeys(data.lengths, 0), 0.0, 0
    for feature, field in source.fields.items():
        if field.dtype is None:
            continue
        size, arrays = field.dtype.itemsize * math.prod(field.shape), arrays + 1
        if field.follows in token_bytes:
            token_bytes[field.follows] += size
        elif field.follows:
            entry_bytes += (
                size * heads(source, spread(len(source)), [feature])[feature].whole.mean()
            )
        else:
            entry_bytes += size
    size = round(len(source) * entry_bytes)
    size += sum(n * int(data.lengths[f].sum(dtype=np.int64)) for f, n in token_bytes.items())
    is_apart = not formats.isdisjoint(["TFDS", "MDS"])
    return _Stored(size, sides if "TFDS" in formats else arrays, token_bytes, entry_bytes, is_apart)


def _mean_reads(plan: Plan, names: list[str], stored: Mapping[str, _Stored]) -> Reads:
    """The requests and the bytes with which a mean step reads these sources once."""
    if not any(each.arrays for each in stored.values()):
        return np.zeros(2)
    by_step = [
        [each.reads(step, step.sources == names.index(name)) for name, each in stored.items()]
        for step in sample_steps(plan, most=_MOST_STEPS)
    ]
    mean: Reads = np.sum(by_step, axis=1).mean(axis=0)
    return mean


def estimate(plan: Plan, sources: Mapping[str, Data], options: Mapping[str, Any]) -> Section:
    """The figures for the sources that are in a bucket.

    If none is, but a flag for cost was given, they are for all sources, as if they were uploaded.
    """
    remote = {name: data for name, data in sources.items() if data.is_remote}
    if not remote and not options:
        return Section([], {})
    hosts = whole_number("hosts", options.get("hosts", 1))
    limit = options.get("cache_limit", DEFAULT_CACHE_LIMIT)
    stored = {name: _stored(name, data) for name, data in (remote or sources).items()}
    ranged = {name: each for name, each in stored.items() if each.size > limit}
    names = list(plan.outline.source_names or sources)
    per_step = _mean_reads(plan, names, ranged)
    cached = {name: each for name, each in stored.items() if name not in ranged}
    sizes = [each.size for each in cached.values()]
    once = hosts * np.array([sum(ceil_div(size, BLOCK_BYTES) for size in sizes), sum(sizes)])
    figures = {"host_step": per_step / hosts, "step": per_step}
    if "step_time" in options:
        figures["second"] = per_step / options["step_time"]
    figures |= {"once": once, "run": once + per_step * len(plan)}
    price = options.get("request_price", DOLLARS_PER_MILLION_REQUESTS)
    dollars = float(figures["run"][0]) * price / 1e6
    notes = _notes(per_step, options.get("step_time"), ranged)
    facts = {
        "hosts": hosts,
        "sources": {
            name: {"bytes": each.size, "read": "ranges" if name in ranged else "cached"}
            for name, each in stored.items()
        },
        **{k: {"requests": float(v[0]), "bytes": float(v[1])} for k, v in figures.items()},
        "dollars_per_million": price,
        "dollars": dollars,
        "least_step_time": float(per_step[0]) / BUCKET_REQUESTS_PER_SECOND,
        "notes": notes,
    }
    rows = [
        [_ROWS[key], f"{requests:,.{int(requests < 100)}f}", format_bytes(round(size))]
        for key, (requests, size) in figures.items()
    ]
    title = f"reading from a bucket, on {hosts:,} host{'s' * (hosts != 1)}"
    ways = {"read by range": ranged, "fetched once by each host": cached}
    below = [
        *(f"{way}: {', '.join(some)}" for way, some in ways.items() if some),
        f"The requests cost ${dollars:,.2f}, at ${price:.2f} a million. Bytes are free within one "
        "region.",
        *notes,
    ]
    lines = titled(title, ["", "requests", "bytes"], rows) + [f"  {line}" for line in below]
    return Section(lines, {"cost": facts})


def _notes(per_step: Reads, step_time: float | None, ranged: Mapping[str, _Stored]) -> list[str]:
    requests, size = per_step
    if not requests:
        return []
    least = requests / BUCKET_REQUESTS_PER_SECOND
    notes = [
        f"A bucket starts at about {BUCKET_REQUESTS_PER_SECOND:,} requests a second, which allows "
        f"a step every {least:.3g} s."
    ]
    short = size / requests < _FEW_BYTES
    if least > step_time if step_time else least > _USUAL_STEP_TIME or short:
        cause = "the examples or rows are so short that a" if short else "a"
        largest = format_bytes(max(each.size for each in ranged.values()))
        notes += [
            f"Warning: {cause} request brings {format_bytes(int(size / requests))}, and "
            f"that limit {'will' if step_time else 'may'} hold training back.",
            f"Raise cache_limit above {largest}, so that each host fetches the data once, or copy "
            "them to a local disk. Or join documents by chunk, which takes one request a row, "
            "and so fewer the longer its rows are.",
        ]
    return notes
