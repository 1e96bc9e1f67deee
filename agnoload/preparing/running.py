"""Running a job: `prepare` in one process or in many, or `prepare_on_beam`.

Each writes the units that a `Ledger` still wants, and has it publish them.
"""

import gc
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agnoload.core.checks import whole_number
from agnoload.core.extras import needs_extra
from agnoload.files.access import Access
from agnoload.files.locations import locate
from agnoload.files.locks import locked
from agnoload.formats.store.reader import Store, is_store
from agnoload.formats.store.writer import check_folder, explain_full_disk, remove
from agnoload.preparing.cores import Cores
from agnoload.preparing.corpus import Corpus, PathLike
from agnoload.preparing.job import Job
from agnoload.preparing.ledger import BEATS_A_SECOND, Ledger, Peers
from agnoload.preparing.units import Output, Unit
from agnoload.sources.workers import progress_bar

if TYPE_CHECKING:
    from apache_beam.options.pipeline_options import PipelineOptions
    from tqdm import tqdm

log = logging.getLogger(__name__)

SHARD_BYTES = 256 << 20
# The time between two looks at the other processes' notes: while idle, at work, and at most.
_IDLE_SECONDS, _BUSY_SECONDS, _MOST_PAUSE = 0.05, 2.0, 60.0
_BAR_SECONDS = 0.25
_TELL_SECONDS = 10  # A longer job tells of a bad record before its end.


def prepare(
    corpus: Corpus | PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    tokenizer: PathLike,
    bos: bool | str | None = None,
    eos: bool | str | None = None,
    shard: tuple[int, int] | None = None,
    stop_after: float | None = None,
    shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """Tokenise text into a store at `output`, in bounded memory and on all cores.

    If it is interrupted, the same call picks up where it stopped. The store appears whole or not
    at all, and one that was there stays as it is until then. A bad record is an error once all
    other files are done.

    Args:
        corpus: A `Corpus`, or just its files.
        output: The folder of the store. Like the files, it may be a URL, to which each shard is
            uploaded when it is finished.
        tokenizer: A Hugging Face name, a tokenizer.json, a SentencePiece model, or "bytes".
        bos: True to start each sequence with the tokeniser's BOS token, or the token to use.
        eos: The same for the end. The tokeniser adds no special tokens of its own. If it would,
            or if an answer would have no end token, True or False must be given.
        shard: `(index, count)`, for one of several processes that all make this call, with the
            same files and `output` in cloud storage or on a shared disk. They divide the files, and
            take over those of one that is silent for 20 seconds, or for `count / 20` if that is
            longer. Each returns the store that one process would write. Once that is finished, the
            same call only opens it, with any count, 1 included. Processes that `torchrun` starts
            on one host share its cores.
        stop_after: Prepare only a sample of whole files with at least this many tokens: the
            fewest of a seeded order. Their examples stay in the order given. A smaller corpus is
            prepared whole, with a warning.
        shard_bytes: About how much text makes a shard. Each file starts a new one, except for
            small files where there are hundreds.
        overwrite: Whether to replace a store that is already at `output`. With `shard`, one that
            this same job has finished is kept.
        progress: Whether to show a progress bar on standard error.
        storage_options: For URLs, as in `open_source`.
    """
    index, count = _checked_shard(shard)
    stop_after, shard_bytes = _checked_sizes(stop_after, shard_bytes)
    # The output is listed again and again, so it does not share what is known of the files.
    path = locate(output, Access(storage_options=storage_options))
    if shard is None:
        check_folder(path, overwrite=overwrite)
    access = Access(storage_options=storage_options)
    job = Job.of(corpus, tokenizer, path, bos=bos, eos=eos, access=access)
    folder = Output(path, is_shared=count > 1, keeps_job=shard is not None)
    ledger = Ledger(job, folder, shard_bytes, stop_after)
    if shard is None or not _is_finished(ledger, overwrite=overwrite):
        name = path if isinstance(path, Path) else f"{path} in the cache {access.cache_folder}"
        with (
            explain_full_disk(name, "and run the same job again: it picks up where it stopped"),
            _work_folder(folder),
            _collecting_seldom(),
        ):
            _run(ledger, Peers(ledger, index, count), overwrite=overwrite, progress=progress)
    return Store(locate(output, Access(storage_options=storage_options)))


def prepare_on_beam(
    corpus: Corpus | PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    tokenizer: PathLike,
    bos: bool | str | None = None,
    eos: bool | str | None = None,
    stop_after: float | None = None,
    overwrite: bool = False,
    options: "PipelineOptions | Sequence[str]" = (),
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Run `prepare` on Beam and wait for it: it writes the same store, and resumes alike.

    The tokeniser is loaded here and sent to the workers, which need agnoload and the same extras.
    One worker reads each file and keeps one shard in `TMPDIR`, so give a large corpus as many
    files. Warnings about a file's content go to the workers' logs. Bundles may be retried, and a
    pipeline that fails publishes nothing.

    Args:
        corpus: As in `prepare`. Paths may be of any file system that Beam has: gs:// needs
            `apache-beam[gcp]`, s3:// `[aws]` and azfs:// `[azure]`, here and on the workers. A
            remote TFDS folder, tokeniser or chat template needs the `cloud` extra instead.
        output: The folder of the store, which the workers must be able to reach.
        tokenizer: As in `prepare`.
        bos: As in `prepare`.
        eos: As in `prepare`.
        stop_after: As in `prepare`. It may run several pipelines in turn.
        overwrite: As in `prepare`.
        shard_bytes: As in `prepare`.
        options: `PipelineOptions`, or a list of their flags, such as "--runner=DataflowRunner".
            With no runner, the pipeline runs in this process.
    """
    stop_after, shard_bytes = _checked_sizes(stop_after, shard_bytes)
    if isinstance(options, str):
        raise ValueError(f"options is the string {options!r}. Pass a list with one flag an item.")
    with needs_extra("beam"):
        from agnoload.preparing import beam

    options = beam.checked_options(options)
    path = beam.locate_on_beam(output)
    check_folder(path, overwrite=overwrite)
    job = Job.of(corpus, tokenizer, path, bos=bos, eos=eos, locate_input=beam.locate_on_beam)
    ledger = Ledger(job, Output(path), shard_bytes, stop_after)
    with explain_full_disk(path, "and run the pipeline again"), _work_folder(ledger.output):
        ledger.look()
        while True:
            # A pipeline is slow to start, so one that falls just short of `stop_after` is avoided.
            if any(map(ledger.is_open, ledger.wanted())):
                units = list(filter(ledger.is_open, ledger.wanted(margin=1.2)))
                beam.write(units, ledger.writer, options)
                ledger.look()
                if any(map(ledger.is_open, units)):
                    raise OSError(f"Beam's workers see another {path}. Give the output as a URL.")
            else:
                ledger.raise_errors()
                if ledger.publish(overwrite=overwrite):
                    return


def _checked_shard(shard: tuple[int, int] | None) -> tuple[int, int]:
    try:
        index, count = (0, 1) if shard is None else shard
    except (TypeError, ValueError):
        raise ValueError(f"shard={shard!r} should be (index, count), such as (0, 8).") from None
    count = whole_number("the count of shard", count)
    return whole_number("the index of shard", index, 0, count - 1), count


def _checked_sizes(stop_after: float | None, shard_bytes: int) -> tuple[int | None, int]:
    if isinstance(stop_after, float) and stop_after.is_integer():  # As in 1e9.
        stop_after = int(stop_after)
    tokens = None if stop_after is None else whole_number("stop_after", stop_after)
    return tokens, whole_number("shard_bytes", shard_bytes)


def _is_finished(ledger: Ledger, *, overwrite: bool) -> bool:
    """Whether the job's store is there. Refuses a folder in which something could be lost."""
    if ledger.is_finished():
        return True
    try:
        check_folder(ledger.output.path, overwrite=overwrite)
    except FileExistsError as error:
        if ledger.is_finished():  # Another process has finished it just now.
            return True
        if not is_store(ledger.output.path):
            raise
        raise FileExistsError(
            f"{error} It was made from other files, with other options, or without --shard. To "
            "use it as it is, call open_source."
        ) from None
    return False


def _run(ledger: Ledger, peers: Peers, *, overwrite: bool, progress: bool) -> None:
    has_strays = False
    try:
        with peers.beating(), closing(Cores(ledger.writer)) as cores:
            has_strays = _work(ledger, peers, cores, overwrite=overwrite, progress=progress)
    except (OSError, ValueError):
        # The process that finishes the store removes the notes, from under the others.
        if not (has_strays := peers.count > 1 and ledger.is_finished()):
            raise
    if has_strays:
        ledger.tidy()


def _work(ledger: Ledger, peers: Peers, cores: Cores, *, overwrite: bool, progress: bool) -> bool:
    """Go on until the store is finished. True if this process may have left files beside it."""
    looked_at, took, pause, was_busy = -math.inf, math.inf, 0.0, False
    tell_at, told = time.monotonic() + _TELL_SECONDS, set[str]()
    with progress_bar("Tokenising", 0, "B", is_shown=progress) as bar:
        while True:
            began = time.monotonic()
            if began >= looked_at + max(pause, _BUSY_SECONDS if cores.running else 0):
                notes = ledger.look()
                if peers.count > 1 and ledger.is_finished():
                    return was_busy
                peers.look(notes)
                was_busy = bool(cores.running)
                # Looking takes about a tenth of the time. A process that is alone need not.
                # One slow look may be an outage, so the quicker of the last two sets the pause.
                before, took = took, time.monotonic() - began
                pause = max(peers.count / BEATS_A_SECOND, min(10 * min(before, took), _MOST_PAUSE))
                looked_at = began if peers.count > 1 else math.inf
            wanted = ledger.wanted()
            left = [(place, unit) for place, unit in enumerate(wanted) if ledger.is_open(unit)]
            _show(bar, ledger, wanted, cores)
            if not left:
                ledger.raise_errors()
                if peers.index == peers.alive[0]:
                    cores.stop()  # What is still under way is not needed.
                    if ledger.publish(overwrite=overwrite):
                        return False
                    continue
            elif began > tell_at and (errors := set(ledger.failed.values()) - told):
                told |= errors
                log.warning("%s The other files are prepared first.", min(errors))
            cores.offer([unit for place, unit in left if peers.owner(place) == peers.index])
            was_busy |= bool(cores.running)
            for note in cores.collect(_BAR_SECONDS if cores.running else _IDLE_SECONDS):
                ledger.take(note)


def _show(bar: "tqdm", ledger: Ledger, wanted: list[Unit], cores: Cores) -> None:
    bar.total = sum(unit.size for unit in wanted) or None
    done = sum(unit.size for unit in wanted if not ledger.is_open(unit))
    done += sum(file.bytes_read for unit in cores.running.values() for file in unit.files)
    if ledger.done:
        bar.set_postfix_str(f"{ledger.tokens:,} tokens", refresh=False)
    bar.update(min(done, bar.total or 0) - bar.n)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Make Python look for reference cycles less often: blocks hold many objects, and no cycle."""
    before = gc.get_threshold()
    if before[0]:
        gc.set_threshold(max(before[0], 100_000), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def _work_folder(output: Output) -> Iterator[None]:
    """On a disk: make it, keep other jobs out if this one is alone, and leave no empty folder."""
    if not isinstance(folder := output.work, Path):
        yield
        return
    is_new = not folder.parent.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            if not output.is_shared:
                stack.enter_context(locked(folder, wait=False))
        except BlockingIOError:
            raise FileExistsError(
                f"Another process is preparing {output.path}. Wait for it, or choose another "
                "folder. To share the work, give each process its --shard."
            ) from None
        try:
            yield
        finally:
            if not output.is_shared:
                remove(list(folder.glob("*.failed")))
            for empty in (folder, folder.parent)[: 1 + is_new]:
                with suppress(OSError):
                    empty.rmdir()
