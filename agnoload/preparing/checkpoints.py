"""How far an interrupted `prepare` got, and whether that is still of use.

A checkpoint knows the text that it covers by its hash, not by file names or dates. So mending a
broken line near the end keeps the work before it, and any change to the finished part is noticed.
"""

import hashlib
import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from agnoload.files.writing import write_atomically
from agnoload.formats.store.arrays import ShardWriter
from agnoload.formats.store.manifest import VERSION
from agnoload.preparing.encoding import Encoder
from agnoload.preparing.job import count_oddities
from agnoload.preparing.texts import Block, spans_of

log = logging.getLogger(__name__)

CHECKPOINT = "checkpoint.json"


class TextSoFar:
    """A hash of the texts so far, however they were cut into blocks, and counts of odd ones."""

    def __init__(self, encoder: Encoder) -> None:
        self._has_masks = encoder.has_masks
        self._hashes = [hashlib.sha256() for _ in encoder.features]
        self.oddities: Counter[str] = Counter()

    def add(self, block: Block) -> None:
        self.oddities += count_oddities(block)
        for texts, digest in zip(block, self._hashes, strict=True):
            texts = [f"{spans_of(text)}{text}" for text in texts] if self._has_masks else texts
            digest.update(b"\xff".join([*map(str.encode, texts), b""]))  # UTF-8 has no 0xff.

    def value(self) -> list[str]:
        return [digest.hexdigest() for digest in self._hashes]


class Work:
    """The unfinished store in `folder`, and the hash of the text that is in it."""

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        self.folder, self._encoder = folder, encoder
        self._job = f"{VERSION}:{encoder.fingerprint()}"
        self._forget()

    def _forget(self) -> None:
        self.writer = ShardWriter(self.folder, self._encoder.aligned)
        self.text = TextSoFar(self._encoder)

    def save(self) -> None:
        state = {"job": self._job, "text": self.text.value(), "store": self.writer.checkpoint()}
        with write_atomically(self.folder / CHECKPOINT) as file:
            file.write(json.dumps(state).encode())

    def resume(self, read: Callable[[], Iterator[Block]]) -> Iterator[Block]:
        """Go on from the checkpoint if there is one that fits. Returns the text that is left."""
        if (self.folder / CHECKPOINT).exists():
            saved_text = self._restore()
            blocks = read()
            rest = self._skip(blocks) if saved_text else None
            if rest is not None and self.text.value() == saved_text:
                log.info("Picking up after example %s.", f"{self.writer.num_examples:,}")
                return chain([rest], blocks)
            log.warning("Starting over: the unfinished work is for other text or options.")
            (self.folder / CHECKPOINT).unlink()
        self._forget()
        for left in self.folder.iterdir():
            if left.is_dir():
                shutil.rmtree(left)
            else:
                left.unlink()
        return read()

    def _restore(self) -> list[str] | None:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            state = json.loads((self.folder / CHECKPOINT).read_bytes())
            if state["job"] == self._job:
                self.writer.restore(state["store"])
                return list(state["text"])
        return None

    def _skip(self, blocks: Iterator[Block]) -> Block | None:
        """Read the finished examples into the hash. Returns the rest of their last block."""
        left = self.writer.num_examples
        for block in blocks:
            self.text.add([texts[:left] for texts in block])
            if len(block[0]) >= left:
                return [texts[left:] for texts in block]
            left -= len(block[0])
        return None
