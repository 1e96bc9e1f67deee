"""Temporary folders, which are often on a smaller disk than the store."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def temporary_folder(purpose: str) -> Iterator[Path]:
    """A folder that is gone after the block. If its disk fills up, the error says which disk."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno not in NO_ROOM or error.__cause__:  # That one is explained already.
            raise
        raise OSError(
            f"There is no room for {purpose} in the temporary folder {tempfile.gettempdir()} "
            f"({error.strerror}). Free some space there, or set TMPDIR to a larger disk."
        ) from error
