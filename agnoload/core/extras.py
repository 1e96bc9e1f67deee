"""Imports of optional libraries, with an error that names the extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into advice on what to install.

    >>> with needs_extra("arrow"):
    ...     import not_installed  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ModuleNotFoundError: 'not_installed' is not installed. It comes with agnoload[arrow]...
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name!r} is not installed. It comes with agnoload[{extra}]: "
            f'run pip install ".[{extra}]" in a clone of agnoload.',
            name=error.name,
        ) from error
