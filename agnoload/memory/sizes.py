"""Amounts of memory, read and written."""

import re
from fractions import Fraction

from agnoload.core.checks import whole_number


def limit_in_bytes(limit: int | str | None) -> int:
    """A limit, from bytes or from text with a unit.

    >>> limit_in_bytes("12GB"), limit_in_bytes("1.5 KiB")
    (12000000000, 1536)
    """
    if limit is None:
        raise ValueError(
            "This device does not say how much memory it has. Pass limit='12GiB', say."
        )
    if not isinstance(limit, str):
        return whole_number("limit", limit)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?)B|B)?", limit.strip().upper())
    if not match:
        raise ValueError(
            f"limit={limit!r} is no amount of memory. Pass bytes, or text like '12GiB' or '500MB'."
        )
    unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    return whole_number("limit", int(Fraction(match[1]) * unit))


def format_bytes(size: int) -> str:
    """Bytes for people.

    >>> format_bytes(3 << 29), format_bytes(12)
    ('1.50 GiB', '12 B')
    """
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:,.2f} {' KMGT'[power]}iB" if power else f"{size} B"
