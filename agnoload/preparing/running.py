"""Running a job: `prepare` on this machine, with checkpoints, or `prepare_on_beam`."""

import gc
import hashlib
import json
import logging
import shutil
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agnoload.core.extras import needs_extra
from agnoload.core.ragged import Column
from agnoload.files.access import Access
from agnoload.files.locations import Location, locate
from agnoload.files.locks import locked
from agnoload.files.writing import SCRATCH_PREFIX, write_atomically
from agnoload.formats.store.manifest import VERSION
from agnoload.formats.store.reader import Store
from agnoload.formats.store.writer import ShardWriter, check_folder, explain_full_disk, publish
from agnoload.preparing.corpus import Corpus, PathLike
from agnoload.preparing.inputs.reading import nothing_found
from agnoload.preparing.job import Encoder, Job, check_something_is_trained, count_oddities, warn_of
from agnoload.preparing.texts import Block, regroup
from agnoload.sources.cache import digest
from agnoload.sources.workers import num_cores, progress_bar

if TYPE_CHECKING:
    from apache_beam.options.pipeline_options import PipelineOptions

log = logging.getLogger(__name__)

SHARD_BYTES = 256 << 20
WORK_FOLDER = f"{SCRATCH_PREFIX}prepare"
CHECKPOINT = "checkpoint.json"
CHECKPOINT_SECONDS = 1.0
BLOCK_BYTES_PER_CORE = 1 << 18
# The tokenisers spread a block over all cores themselves. A second block keeps the cores busy
# while the first one's ids are collected, which needs the GIL.
THREADS = 2


def prepare(
    corpus: Corpus | PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    tokenizer: PathLike,
    bos: bool | str | None = None,
    eos: bool | str | None = None,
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
        eos: The same for the end. The tokeniser adds no special tokens of its own. If it would,
            or if an answer would have no end token, True or False must be given.
        overwrite: Whether to replace a store that is already at `output`.
        progress: Whether to show a progress bar on standard error.
        storage_options: For URLs, as in `open_source`.
    """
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
        progress_bar("Tokenising", job.size, "B", is_shown=progress) as bar,
        _collecting_seldom(),
    ):
        work = UnfinishedStore(folder, job.encoder)
        blocks = work.resume(lambda: job.blocks(lambda done: bar.update(done - bar.n)))
        blocks = regroup(blocks, BLOCK_BYTES_PER_CORE * num_cores())
        due = time.monotonic() + CHECKPOINT_SECONDS
        for block, columns in _encoded(job.encoder, blocks):
            work.writer.append(columns)
            work.note(block)
            bar.set_postfix_str(f"{work.writer.num_examples:,} examples", refresh=False)
            if (began := time.monotonic()) >= due:
                work.save()
                # On a slow disk, checkpoints grow rarer rather than take over the run.
                due = began + CHECKPOINT_SECONDS * max(1, 20 * (time.monotonic() - began))
        if not work.writer.num_examples:
            raise nothing_found(job.parts)
        check_something_is_trained(work.oddities, work.writer.num_examples)
        if not isinstance(path, Path):
            work.save()  # An upload that fails must not cost the tokenising.
        publish(path, work.writer, overwrite=overwrite, tokenizer=job.tokeniser_name)
        (folder / CHECKPOINT).unlink(missing_ok=True)
    warn_of(work.oddities)
    return Store(path)


def prepare_on_beam(
    corpus: Corpus | PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    tokenizer: PathLike,
    bos: bool | str | None = None,
    eos: bool | str | None = None,
    overwrite: bool = False,
    options: "PipelineOptions | Sequence[str]" = (),
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Run `prepare` on Beam and wait for it: a sharded store, with the same examples in order.

    Paths may be of any file system that Beam has, such as gs:// or s3://. The tokeniser is loaded
    here and sent to the workers, which need agnoload and the same extras installed.

    Args:
        options: `PipelineOptions`, or a list of their flags, such as "--runner=DataflowRunner".
            With no runner, the pipeline runs in this process.
        shard_bytes: About how much text makes one shard. A worker holds that much in memory.
    """
    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ValueError(f"shard_bytes is {shard_bytes!r}. Pass a number of bytes, 1 or more.")
    if isinstance(options, str):
        raise ValueError(f"options is the string {options!r}. Pass a list with one flag an item.")
    with needs_extra("beam"):
        from agnoload.preparing import beam

    pipeline = beam.empty_pipeline(options)
    folder = beam.Output(str(beam.locate_on_beam(output)), overwrite)
    folder.check()
    job = Job.of(corpus, tokenizer, bos=bos, eos=eos, locate_input=beam.locate_on_beam)
    beam.run(pipeline, job, folder, shard_bytes)


def _encoded(
    encoder: Encoder, blocks: Iterable[Block]
) -> Iterator[tuple[Block, dict[str, Column]]]:
    """Encode a few blocks at a time, and yield each with its columns, in the order given."""
    with ThreadPoolExecutor(THREADS, "agnoload-prepare") as pool:
        started = ((block, pool.submit(encoder, block)) for block in blocks)
        running = deque(islice(started, THREADS))
        while running:
            running.extend(islice(started, 1))
            block, future = running.popleft()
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


class UnfinishedStore:
    """The unfinished store in `folder`, with a hash of its texts and counts of the odd ones.

    A checkpoint knows the text that it covers by its hash, not by file names or dates. So fixing a
    broken line near the end keeps the work before it, and a change to the finished part is noticed.
    """

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        self.folder, self._encoder = folder, encoder
        self._job = f"{VERSION}:{encoder.fingerprint()}"
        self._forget()

    def _forget(self) -> None:
        self.writer = ShardWriter(self.folder, self._encoder.aligned)
        self.oddities: Counter[str] = Counter()
        self._hashes = [hashlib.sha256() for _ in self._encoder.features]

    def note(self, block: Block) -> None:
        """Count and hash texts that are in the store. How they are cut into blocks is no matter."""
        self.oddities += count_oddities(block)
        for texts, sha in zip(block, self._hashes, strict=True):
            if self._encoder.has_masks:
                texts = [f"{sorted(vars(text).items())}{text}" for text in texts]
            sha.update(b"\xff".join([*map(str.encode, texts), b""]))  # UTF-8 has no 0xff.

    def _digests(self) -> list[str]:
        return [sha.hexdigest() for sha in self._hashes]

    def save(self) -> None:
        state = {"job": self._job, "text": self._digests(), "store": self.writer.checkpoint()}
        with write_atomically(self.folder / CHECKPOINT) as file:
            file.write(json.dumps(state).encode())

    def resume(self, read: Callable[[], Iterator[Block]]) -> Iterator[Block]:
        """Go on from the checkpoint if there is one that fits. Returns the text that is left."""
        if (self.folder / CHECKPOINT).exists():
            blocks = read()
            if (rest := self._restore(blocks)) is not None:
                log.info("Picking up after example %s.", f"{self.writer.num_examples:,}")
                return chain([rest], blocks)
            log.warning("Starting over: the unfinished work is for other text or options.")
        self._forget()
        for left in filter(Path.is_file, self.folder.iterdir()):
            left.unlink()
        return read()

    def _restore(self, blocks: Iterator[Block]) -> Block | None:
        """Read past the finished examples. Returns the rest of their last block, if all fits."""
        try:
            state = json.loads((self.folder / CHECKPOINT).read_bytes())
            if state["job"] != self._job:
                return None
            self.writer.restore(state["store"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        left = self.writer.num_examples
        for block in blocks:
            self.note([texts[:left] for texts in block])
            if len(block[0]) >= left:
                is_same = self._digests() == state.get("text")
                return [texts[left:] for texts in block] if is_same else None
            left -= len(block[0])
        return None
