"""`prepare`: tokenise a corpus into a store, on this machine."""

import gc
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from agnoload.core.ragged import Column
from agnoload.files.access import Access
from agnoload.files.locations import Location, locate
from agnoload.files.writing import SCRATCH_PREFIX, locked
from agnoload.formats.store.folder import (
    check_folder,
    explain_full_disk,
    publish,
)
from agnoload.formats.store.reader import Store
from agnoload.preparing.checkpoints import CHECKPOINT, Work
from agnoload.preparing.corpus import Corpus, PathLike
from agnoload.preparing.encoding import Encoder
from agnoload.preparing.inputs.reading import nothing_found
from agnoload.preparing.job import Job, check_something_is_trained, warn_of
from agnoload.preparing.texts import Block, regroup
from agnoload.sources.cache import digest
from agnoload.sources.workers import num_cores

WORK_FOLDER = f"{SCRATCH_PREFIX}prepare"
CHECKPOINT_SECONDS = 1.0
BLOCK_BYTES_PER_CORE = 1 << 18
# The tokenisers spread a block over all cores themselves. A second block keeps the cores busy
# while the first one's ids are collected, which needs the GIL.
THREADS = 2
# Seconds before and between updates of the progress bar. In a log file each update is a line.
TERMINAL_PAUSE, LOG_PAUSE = 0.2, 5


def prepare(
    corpus: Corpus | PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    tokenizer: PathLike,
    bos: bool | str = False,
    eos: bool | str = False,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """Tokenise text into a store at `output`, in bounded memory and on all cores.

    If it is interrupted, the same call picks up where it stopped. The store appears whole or not
    at all, and one that was there stays as it is until then.

    Args:
        corpus: A `Corpus`, or just its files.
        output: The folder of the store. Like the files, it may be a URL. The store is then written
            in the local cache folder, and uploaded.
        tokenizer: A Hugging Face name, a tokenizer.json, a SentencePiece model, or "bytes".
        bos: True to start each sequence with the tokeniser's BOS token, or the token to use.
        eos: The same for the end. The tokeniser adds no special tokens of its own.
        overwrite: Whether to replace a store that is already at `output`.
        progress: Whether to show a progress bar on standard error.
        storage_options: For URLs, as in `open_source`.
    """
    corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
    access = Access(storage_options=storage_options)
    path = locate(output, access)
    check_folder(path, overwrite=overwrite)
    job = Job.of(corpus, tokenizer, bos=bos, eos=eos, access=access)
    if isinstance(path, Path):
        place, name = path, str(path)
    else:
        place = access.cache_folder / f"{WORK_FOLDER}-{digest(str(path))}"
        name = f"{path} in the cache folder {access.cache_folder}"
    advice = "and run the same job again: it picks up where it stopped"
    with (
        explain_full_disk(name, advice),
        _work_folder(place, path) as folder,
        _progress_bar(job, is_shown=progress) as bar,
    ):
        work = Work(folder, job.encoder)
        blocks = work.resume(lambda: job.blocks(lambda done: bar.update(done - bar.n)))
        blocks = regroup(blocks, BLOCK_BYTES_PER_CORE * num_cores())
        due = time.monotonic() + CHECKPOINT_SECONDS
        with _collecting_seldom(), ThreadPoolExecutor(THREADS, "agnoload-prepare") as pool:
            for block, columns in _in_order(pool, job.encoder, blocks):
                work.writer.append(columns)
                work.text.add(block)
                bar.set_postfix_str(f"{work.writer.num_examples:,} examples", refresh=False)
                if (began := time.monotonic()) >= due:
                    work.save()
                    # On a slow disk, checkpoints grow rarer rather than take over the run.
                    due = began + CHECKPOINT_SECONDS * max(1, 20 * (time.monotonic() - began))
        if not work.writer.num_examples:
            raise nothing_found(job.parts)
        check_something_is_trained(work.text.oddities, work.writer.num_examples)
        if not isinstance(path, Path):
            work.save()  # An upload that fails must not cost the tokenising.
        publish(path, work.writer, overwrite=overwrite)
        (folder / CHECKPOINT).unlink(missing_ok=True)
    warn_of(work.text.oddities)
    return Store(path)


def _progress_bar(job: Job, *, is_shown: bool) -> Any:
    """A bar over the bytes of the input files, as those are known before they are read."""
    from tqdm import tqdm

    pause = TERMINAL_PAUSE if sys.stderr and sys.stderr.isatty() else LOG_PAUSE
    return tqdm(
        desc="Tokenising",
        total=sum(file.size for part in job.parts for file in part) or None,
        unit="B",
        unit_scale=True,
        mininterval=pause,
        miniters=0,
        delay=pause,
        disable=not is_shown,
    )


def _in_order(
    pool: ThreadPoolExecutor, encoder: Encoder, blocks: Iterable[Block]
) -> Iterator[tuple[Block, dict[str, Column]]]:
    """Encode a few blocks at a time, and yield each with its columns, in the order given."""
    running: deque[tuple[Block, Future[dict[str, Column]]]] = deque()
    for block in blocks:
        running.append((block, pool.submit(encoder, block)))
        if len(running) > THREADS:
            oldest, future = running.popleft()
            yield oldest, future.result()
    for block, future in running:
        yield block, future.result()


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
def _work_folder(place: Path, store: Location) -> Iterator[Path]:
    """Lock a folder for unfinished work in `place`. Keep it afterwards if it has a checkpoint."""
    is_new, folder = not place.exists() or place != store, place / WORK_FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait=False))
        except BlockingIOError:
            raise FileExistsError(
                f"Another process is preparing {store}. Wait for it, or choose another folder."
            ) from None
        try:
            yield folder
        finally:
            if not (folder / CHECKPOINT).exists():
                shutil.rmtree(folder, ignore_errors=True)
                if is_new:
                    with suppress(OSError):
                        place.rmdir()
