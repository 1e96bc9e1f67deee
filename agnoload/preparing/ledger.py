"""Which units are done and which processes are alive, as the notes in the store's folder say.

There is no coordinator. Every process lists the notes now and then, and draws the same conclusions.
Two that disagree for a moment only do some work twice.
"""

import json
import logging
import math
import os
import shutil
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from agnoload.files.locations import Location
from agnoload.formats.store.manifest import MANIFEST, Manifest
from agnoload.formats.store.reader import read_manifest
from agnoload.formats.store.writer import make_manifest, publish, refresh, remove, remove_unused
from agnoload.preparing.inputs.reading import nothing_found
from agnoload.preparing.job import Job, check_something_is_trained, warn_of
from agnoload.preparing.units import Output, Unit, Writer, drawn, units_of
from agnoload.sources.cache import digest
from agnoload.sources.workers import map_files

log = logging.getLogger(__name__)

# A process says this often that it is alive, and is taken for dead after missing so many times.
BEAT_SECONDS, MISSED_BEATS = 2.0, 10
BEATS_A_SECOND = 200  # Of all processes together, which is well within what a bucket takes.


def _listed(*folders: Location) -> list[Location]:
    """What these folders hold now. They are of one store."""
    refresh(folders[0])
    found: list[Location] = []
    for folder in folders:
        with suppress(FileNotFoundError):
            found += folder.iterdir()
    return found


def _version_of(path: Location) -> object:
    try:
        if not isinstance(path, Path):
            return path.stat()
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    except FileNotFoundError:
        return None


class Ledger:
    """The units of one job, what has become of each, and the store that they make.

    Attributes:
        order: The units as they are to be taken: largest first, or with `stop_after`, as seeded.
        key: A digest of all that decides the store.
        done: By the key of a unit, the name of its note and its tokens.
        failed: By the key of a unit, the error that it has met in this run.
    """

    def __init__(self, job: Job, output: Output, shard_bytes: int, stop_after: int | None) -> None:
        self.job, self.output, self.stop_after = job, output, stop_after
        self.writer = Writer(job.options, job.recipe, job.encoder, output, shard_bytes)
        self.units = units_of(job, shard_bytes, may_group=stop_after is None)
        self.order = sorted(self.units, key=lambda unit: -unit.size)
        if stop_after is not None:
            places = sorted(range(len(self.units)), key=lambda place: drawn(str(place)))
            self.order = [self.units[place] for place in places]
        self.key = digest([unit.key for unit in self.units], stop_after)
        self.done: dict[str, tuple[str, int]] = {}
        self.failed: dict[str, str] = {}
        self._seen: set[str] | None = None
        self._lost: set[str] = set()
        self._sizes = {unit.key: unit.size for unit in self.units}
        self._other_manifest: object = None

    @property
    def tokens(self) -> int:
        return sum(count for _, count in self.done.values())

    def is_finished(self) -> bool:
        """Whether the folder holds this job's store."""
        refresh(path := self.output.path)
        with suppress(ValueError, NotADirectoryError):
            if (version := _version_of(path / MANIFEST)) not in (None, self._other_manifest):
                if Manifest.from_bytes(read_manifest(path), path).job == self.key:
                    return True
                self._other_manifest = version
        return False

    def look(self) -> list[Location]:
        """Take in the notes that are there now, and return them."""
        notes, is_first = _listed(self.output.work), self._seen is None
        if self._seen is None:  # An error of an earlier run may have been fixed since.
            self._seen = {note.name for note in notes if note.name.endswith(".failed")}
        self.done.clear()
        for note in notes:
            self.take(note.name)
        if is_first and self.done:
            files = sum(len(unit.parts) for unit in self.units if unit.key in self.done)
            log.info("Picking up: %s of the files are done.", f"{files:,}")
        elif is_first and any(note.name.endswith(".done") for note in notes):
            log.warning("Starting over: the unfinished work is for other files or options.")
        return notes

    def take(self, note: str) -> None:
        """Take in the note of this name."""
        key, *rest = note.split(".")
        if key not in self._sizes or len(rest) != 2:
            return
        if rest[1] == "done":
            self.done[key] = note, int(rest[0])
        elif self._seen is not None and note not in self._seen:
            self._seen.add(note)
            refresh(self.output.work)
            self.failed[key] = json.loads((self.output.work / note).read_bytes())

    def wanted(self, margin: float = 1) -> list[Unit]:
        """The units of the store, or until enough are done, those that it is likely to need."""
        if self.stop_after is None:
            return self.order
        size = sum(self._sizes[key] for key in self.done)
        rate, total = (self.tokens / size if self.tokens and size else 1) / margin, 0.0
        for count, unit in enumerate(self.order, 1):
            total += self.done[unit.key][1] if unit.key in self.done else rate * unit.size
            if total >= self.stop_after:
                return self.order[:count]
        return self.order

    def is_open(self, unit: Unit) -> bool:
        return unit.key not in self.done and unit.key not in self.failed

    def raise_errors(self) -> None:
        """Once no wanted unit is open: raise the error of the first that has a bad record."""
        keys = {unit.key for unit in self.wanted()}.difference(self.done)
        if errors := [self.failed[unit.key] for unit in self.units if unit.key in keys]:
            count = len(errors) - 1
            more = f" {count:,} more of the files have errors, the last of them: {errors[-1]}"
            raise ValueError(errors[0] + more * (errors[0] != errors[-1]))

    def publish(self, *, overwrite: bool) -> bool:
        """Make the wanted units the store. False if some have lost files, and are open again."""
        output, job, keys = self.output, self.job, {unit.key for unit in self.wanted()}
        notes = [self.done[unit.key][0] for unit in self.units if unit.key in keys]
        _listed(output.path, output.work)  # That saves a request for the size of each file.
        found = map_files(output.noted_shards, notes, remote=not isinstance(output.path, Path))
        if lost := [note for note, shards in zip(notes, found, strict=True) if shards is None]:
            for note in lost:
                if note in self._lost:
                    raise OSError(
                        f"Shards keep vanishing from {output.path}. Check that no other job "
                        "writes there, and run this one again."
                    )
                self._lost.add(note)
                with suppress(FileNotFoundError):
                    (output.work / note).unlink()
                del self.done[note.partition(".")[0]]
            return False
        written = [each for shards in found for each in shards or ()]
        if not written:
            self._remove_notes()
            raise nothing_found(job.parts)
        shards = [each.shard for each in written]
        counts = sum((each.counts for each in written), Counter[str]())
        check_something_is_trained(counts, sum(shard.num_examples for shard in shards))
        with output.scratch() as folder:
            manifest, lengths = make_manifest(
                shards,
                job.encoder.aligned,
                folder,
                lambda name: (output.path / name).open("rb"),
                tokenizer=job.tokeniser_name,
            )
            key = self.key if output.keeps_job else ""
            manifest = replace(manifest, separator=job.encoder.separator(counts), job=key)
            publish(
                output.path, manifest, lengths, overwrite=overwrite, replace=not output.is_shared
            )
        self._remove_notes()
        warn_of(counts)
        if counts["tokens"] < (self.stop_after or 0):
            tokens = f"{counts['tokens']:,}"
            log.warning("All the files hold only %s tokens, fewer than stop_after.", tokens)
        return True

    def tidy(self) -> None:
        """Remove what was written too late for the finished store."""
        path = self.output.path
        remove_unused(_listed(path), Manifest.from_bytes(read_manifest(path), path))
        self._remove_notes()

    def _remove_notes(self) -> None:
        if isinstance(work := self.output.work, Path):
            shutil.rmtree(work, ignore_errors=True)
        else:
            remove(_listed(work))


class Peers:
    """The processes of a job. Each keeps rewriting a note, so no clocks are compared.

    Attributes:
        alive: The indices of those that have written theirs lately, or may be yet to start.
    """

    def __init__(self, ledger: Ledger, index: int, count: int) -> None:
        self.index, self.count, self.alive = index, count, list(range(count))
        self._output, self._job = ledger.output, ledger.key
        self._beat = max(BEAT_SECONDS, count / BEATS_A_SECOND)
        self._began = time.monotonic()
        self._changes: dict[str, tuple[object, float]] = {}  # By note: its version, and since when.
        self._strangers: dict[str, object] | None = None

    def _note_of(self, index: int) -> str:
        return f"{self._job}.{index}-of-{self.count}.alive"

    def owner(self, place: int) -> int:
        """The process that is to write the unit at this place of the order."""
        turn, index = divmod(place, self.count)
        at = bisect_left(self.alive, index)
        is_alive = self.alive[at : at + 1] == [index]
        return index if is_alive else self.alive[(turn + index) % len(self.alive)]

    @contextmanager
    def beating(self) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        name, stop = self._note_of(self.index), threading.Event()

        def beat() -> None:
            while not stop.wait(self._beat):
                with suppress(OSError):  # The others then take over, which does no harm.
                    self._output.note(name, os.urandom(8).hex())

        self._output.note(name, os.urandom(8).hex())
        (thread := threading.Thread(target=beat, name="agnoload-prepare", daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join(self._beat)
            if not thread.is_alive():  # Else the bucket does not answer.
                remove([self._output.work / name])

    def look(self, notes: list[Location]) -> None:
        now = time.monotonic()
        versions = {note.name: _version_of(note) for note in notes if note.name.endswith(".alive")}
        if self._strangers is None:
            self._strangers = {n: v for n, v in versions.items() if not n.startswith(self._job)}
        if any(versions.get(name) not in (None, old) for name, old in self._strangers.items()):
            raise FileExistsError(
                f"Another process is preparing {self._output.path}, from other files or with "
                "other options. Wait for it, or choose another folder. If it is part of this job, "
                "give all the same options, and files in cloud storage or on a shared disk."
            )
        alive = []
        for index in range(self.count):
            version = versions.get(name := self._note_of(index))
            old, since = self._changes.get(name, (None, self._began))
            if version != old:  # One that has removed its note has ended, and is not waited for.
                since = -math.inf if version is None else now
                self._changes[name] = version, since
            if index == self.index or now - since < MISSED_BEATS * self._beat:
                alive.append(index)
        if silent := sorted(set(self.alive).difference(alive)):
            shown = ", ".join(map(str, silent[:10])) + ", ..." * bool(silent[10:])
            log.info("No word from process %s of %d. The others take over.", shown, self.count)
        self.alive = alive
