"""The buckets and batch sizes that Tensor2Tensor derives from its hparams."""

import math
from numbers import Real

from agnoload.core.checks import whole_number

_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)


def tensor2tensor_scheme(
    *,
    batch_size: int = 4096,
    max_length: int = 0,
    min_length_bucket: int = 8,
    length_bucket_step: float = 1.1,
    shard_multiplier: int = 1,
    length_multiplier: int = 1,
) -> tuple[list[int], list[int]]:
    """The bucket boundaries and batch sizes that Tensor2Tensor derives from these hparams.

    >>> tensor2tensor_scheme(batch_size=64, max_length=32, length_bucket_step=2)
    ([8, 16], [8, 4, 2])
    """
    batch_size = whole_number("batch_size", batch_size, most=2**40)
    max_length = whole_number("max_length", max_length, 0) or batch_size
    shards = whole_number("shard_multiplier", shard_multiplier)
    stretch = whole_number("length_multiplier", length_multiplier)
    if not isinstance(length_bucket_step, Real) or not 1 < length_bucket_step < math.inf:
        raise ValueError(
            f"length_bucket_step={length_bucket_step!r} does not make buckets grow. "
            "Pass a number above 1, such as 1.1."
        )
    boundaries, length = [], whole_number("min_length_bucket", min_length_bucket)
    while length < max_length:
        boundaries.append(length * stretch)
        # A float product, as in Tensor2Tensor: exact arithmetic would move some boundaries.
        length = max(length + 1, int(length * length_bucket_step))
    sizes = [max(1, batch_size // bound) for bound in [*boundaries, max_length * stretch]]
    divisors = _divisors_of_window(3 * max(sizes))
    return boundaries, [max(d for d in divisors if d <= size) * shards for size in sizes]


def _divisors_of_window(limit: int) -> list[int]:
    """The divisors of the largest highly composite number up to `limit`.

    Tensor2Tensor rounds every batch size down to one of them. That number is the smallest of those
    with the most divisors. In such a number no prime has a higher power than the prime before it,
    so only numbers of that form are tried.

    >>> sorted(_divisors_of_window(20))
    [1, 2, 3, 4, 6, 12]
    """

    def candidates(number: int, powers: tuple[int, ...]) -> list[tuple[int, tuple[int, ...]]]:
        found = [(number, powers)]
        for prime in _PRIMES[len(powers) :][:1]:
            for power in range(1, (powers[-1] if powers else limit.bit_length()) + 1):
                if number * prime**power <= limit:
                    found += candidates(number * prime**power, (*powers, power))
        return found

    _, powers = min(candidates(1, ()), key=lambda c: (-math.prod(p + 1 for p in c[1]), c[0]))
    divisors = [1]
    for prime, power in zip(_PRIMES, powers, strict=False):
        divisors = [divisor * prime**k for divisor in divisors for k in range(power + 1)]
    return divisors
