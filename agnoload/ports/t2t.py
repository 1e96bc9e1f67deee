"""Tensor2Tensor's input pipeline as a plan, from its hparams."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal, ParamSpec

from agnoload.core.checks import flag, one_of, whole_number
from agnoload.core.ragged import ceil_div
from agnoload.planning.boundaries import bucket_by_sequence_length
from agnoload.planning.inputs.items import TooLongOption
from agnoload.planning.inputs.lengths import LengthsLike
from agnoload.planning.inputs.mixture import Mixture
from agnoload.planning.pack import pack
from agnoload.planning.plan import Plan

_Arguments = ParamSpec("_Arguments")

# The hparams that decide batches. All others are about the model, or about buffers.
_HPARAMS = (
    *("batch_size", "use_fixed_batch_size", "min_length_bucket", "length_bucket_step"),
    *("min_length", "max_length", "max_input_seq_length", "max_target_seq_length"),
    *("split_to_length", "pack_dataset", "eval_drop_long_sequences"),
)
_PLAN_OPTIONS = ("remainder", "shuffle", "seed", "num_epochs", "num_steps", "ordering")
# Hparams that change the examples: the value that turns each off, and what to write instead.
_NOT_PORTED = {
    "prepend_mode": (
        "none",
        "Plan the sum of the two lengths, and join the features with "
        "Batches(source, plan, join=['inputs', 'targets']).",
    ),
    "split_targets_chunk_length": (
        0,
        "A plan does not keep the pieces of an example in consecutive steps. For pieces that need "
        "no memory of each other, pass split_to_length.",
    ),
}


def _taking_hparams(port: Callable[_Arguments, Plan]) -> Callable[_Arguments, Plan]:
    """Fill the keywords that the caller left out, from `hparams` and from each other.

    The port itself cannot tell a keyword that was left out from one that was given its default.
    """

    @functools.wraps(port)
    def filled(lengths: Any, hparams: Any = None, **given: Any) -> Plan:
        values = {} if hparams is None else hparams
        if not isinstance(values, Mapping):  # An HParams object gives a dict of its values.
            values = values.values() if callable(getattr(values, "values", None)) else None
        if not isinstance(values, Mapping):
            raise ValueError(
                f"hparams is a {type(hparams).__name__}. Pass a dict, such as the contents of a "
                "run's hparams.json, or an HParams object."
            )
        for name, (off, advice) in _NOT_PORTED.items():
            if (value := given.pop(name, values.get(name, off))) != off:
                raise ValueError(f"The port does not take {name}={value!r}. {advice}")
        known = [*inspect.signature(port).parameters, *_PLAN_OPTIONS]
        if unknown := [name for name in given if name not in known]:
            raise TypeError(
                f"tensor2tensor has no option {unknown[0]!r}. Pass a whole set of hparams as "
                f"hparams=, from which it takes {list(_HPARAMS)}."
            )
        keywords = {name: values[name] for name in _HPARAMS if name in values} | given
        is_eval = keywords.get("mode") == "eval"
        too_long = "keep" if is_eval and not keywords.get("eval_drop_long_sequences") else "drop"
        if keywords.get("split_to_length") or keywords.get("pack_dataset"):
            too_long = "split" if keywords.get("split_to_length") else "truncate"
        return port(lengths, **{"shuffle": not is_eval, "too_long": too_long, **keywords})

    return filled  # type: ignore[return-value]


@_taking_hparams
def tensor2tensor(
    lengths: LengthsLike | Mixture,
    hparams: object = None,
    *,
    batch_size: int = 4096,
    max_length: int = 0,
    min_length: int = 0,
    min_length_bucket: int = 8,
    length_bucket_step: float = 1.1,
    shard_multiplier: int = 1,
    length_multiplier: int = 1,
    too_long: TooLongOption | Literal["keep"] = "drop",
    use_fixed_batch_size: bool = False,
    max_input_seq_length: int = 0,
    max_target_seq_length: int = 0,
    split_to_length: int = 0,
    pack_dataset: bool = False,
    eval_drop_long_sequences: bool = False,
    mode: Literal["train", "eval"] = "train",
    length_multiple: int = 1,
    **options: Any,
) -> Plan:
    """A plan with exactly Tensor2Tensor's boundaries and batch sizes.

    Two hparams are refused. For `prepend_mode`, plan the sum of the lengths and use
    `Batches(join=["inputs", "targets"])`. `split_targets_chunk_length` needs an example's pieces in
    consecutive steps, which no plan gives.

    Args:
        lengths: `{feature: tokens per example}`, one array, or a `mix`.
        hparams: a dict or an `HParams` object, of any size. Keywords take precedence over it.
        batch_size: tokens for one device, or with `use_fixed_batch_size`, its examples.
        max_length: the longest example. With 0 it is `batch_size`.
        min_length: shorter examples are dropped, and counted.
        min_length_bucket: the first boundary.
        length_bucket_step: the ratio of neighbouring boundaries.
        shard_multiplier: the devices of all hosts.
        length_multiplier: a problem's `batch_size_multiplier`.
        too_long: by default, what Tensor2Tensor does. Training drops long examples, `pack_dataset`
            cuts them, and evaluation keeps them, here in further buckets with fewer rows.
        use_fixed_batch_size: `batch_size` examples on each device, padded to `max_length`, as on
            Tensor2Tensor's TPU path. It warns if `max_length` is 0.
        max_input_seq_length: `inputs` are cut to this before `max_length` applies, and the report
            counts the cuts. 0 and -1 cut nothing.
        max_target_seq_length: the same for `targets`, or for a lone feature not named `inputs`.
        split_to_length: every example is split into rows of this length, and its last piece is
            padded. It takes one planned feature, and neither of the two cuts.
        pack_dataset: several examples a row of `max_length`, planned by `pack`. A feature with a
            lower limit of its own gets rows of that length. It takes no `min_length`.
        eval_drop_long_sequences: with `mode="eval"`, drop long examples as training does.
        mode: `"eval"` also turns the shuffle off, unless `shuffle` is given.
        length_multiple: round padded lengths up to multiples of this, 128 for TPUs. Buckets that
            round to one length merge, and each takes as many rows as `batch_size` holds. At
            `max_length` there is one shape.
        **options: `remainder`, `shuffle`, `seed`, `ordering`, and `num_epochs` or `num_steps`.

    >>> hparams = {"batch_size": 32, "max_length": 16, "hidden_size": 512}
    >>> tensor2tensor([3, 5, 12, 40], hparams, length_multiple=8).shapes
    [{'tokens': (2, 16)}, {'tokens': (4, 8)}]
    """
    one_of("mode", mode, ["train", "eval"])
    flag("eval_drop_long_sequences", eval_drop_long_sequences)
    boundaries, sizes = tensor2tensor_scheme(
        batch_size=batch_size,
        max_length=max_length,
        min_length_bucket=min_length_bucket,
        length_bucket_step=length_bucket_step,
        shard_multiplier=shard_multiplier,
        length_multiplier=length_multiplier,
    )
    split = whole_number("split_to_length", split_to_length, 0)
    limit = split or (max_length or batch_size) * length_multiplier
    multiple = whole_number("length_multiple", length_multiple)
    source = next(iter(lengths.sources.values())) if isinstance(lengths, Mixture) else lengths
    features = list(source) if isinstance(source, Mapping) else ["tokens"]
    cuts = _cuts(features, max_input_seq_length, max_target_seq_length)
    is_packed = flag("pack_dataset", pack_dataset)
    widths = {name: min(cuts.get(name, limit), limit) if is_packed else limit for name in features}
    if uneven := [width for width in (limit, *widths.values()) if width % multiple]:
        raise ValueError(
            f"Rows would have {uneven[0]} tokens, which length_multiple={multiple} does not divide."
            " Choose max_length, split_to_length, or a packed feature's own limit, so that it does."
        )
    if split and (cuts or too_long != "split"):
        raise ValueError(
            f"split_to_length keeps every token. Leave too_long={too_long!r} out, and pass "
            "max_input_seq_length=0 and max_target_seq_length=0, or cut the examples in the source."
        )
    fixed = flag("use_fixed_batch_size", use_fixed_batch_size)
    if fixed and not (max_length or split):
        warnings.warn(
            f"batch_size={batch_size} counts examples here, but without a max_length it is their "
            "longest length too, as in Tensor2Tensor. Pass max_length.",
            stacklevel=3,
        )

    def rows(length: int) -> int:
        return (batch_size if fixed else max(1, batch_size // length)) * shard_multiplier

    if is_packed:
        truncates = too_long in ("truncate", dict.fromkeys(features, "truncate"))
        if min_length or too_long == "keep" or (cuts and not truncates):
            raise ValueError(
                "pack_dataset takes no min_length, keeps no example longer than a row, and with a "
                "max_input_seq_length or max_target_seq_length cuts all long ones. Leave out "
                "min_length, too_long and split_to_length, or call agnoload.pack."
            )
        return pack(
            lengths,
            max_tokens={name: rows(limit) * width for name, width in widths.items()},
            row_length=widths,
            row_multiple=shard_multiplier,
            too_long=too_long,
            **options,
        )

    if split or fixed:
        boundaries, sizes = [], [rows(limit)]
    elif multiple > 1:
        # A boundary is one more than the padded length of its bucket.
        padded = {ceil_div(boundary - 1, multiple) * multiple for boundary in boundaries} - {
            0,
            limit,
        }
        boundaries = [length + 1 for length in sorted(padded)]
        sizes = [rows(length) for length in [*sorted(padded), limit]]
    if too_long == "keep":
        # Each further bucket doubles the length, so that few shapes are added.
        for doublings in range(31 - limit.bit_length()):
            boundaries.append((limit << doublings) + 1)
            sizes.append(min(sizes[-1], rows(limit << doublings + 1)))
    return bucket_by_sequence_length(
        lengths,
        bucket_boundaries=boundaries,
        bucket_batch_sizes=sizes,
        row_multiple=shard_multiplier,
        min_length=min_length,
        max_length=None if too_long == "keep" else limit,
        too_long="error" if too_long == "keep" else too_long,
        truncate_to=cuts or None,
        **options,
    )


def _cuts(features: list[str], max_input: int, max_target: int) -> dict[str, int]:
    """The length to which each feature is cut, for the features that have one. -1 is as 0."""
    cuts = {
        "inputs": max(0, whole_number("max_input_seq_length", max_input, -1)),
        "targets": max(0, whole_number("max_target_seq_length", max_target, -1)),
    }
    if len(features) == 1 and features != ["inputs"]:
        # A language model has only targets, and Tensor2Tensor then ignores the limit on inputs.
        cuts = {features[0]: cuts["targets"]}
    if missing := [name for name, cut in cuts.items() if cut and name not in features]:
        raise ValueError(
            f"There is a limit on the length of {missing[0]!r}, but the features are {features}. "
            "Name them 'inputs' and 'targets', with open_source(features={new: old})."
        )
    return {name: cut for name, cut in cuts.items() if cut}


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

    Args:
        batch_size: tokens for one device.
        max_length: the longest example. With 0 it is `batch_size`.
        min_length_bucket: the first boundary.
        length_bucket_step: the ratio of neighbouring boundaries.
        shard_multiplier: the devices of all hosts.
        length_multiplier: a problem's `batch_size_multiplier`.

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

    Tensor2Tensor rounds every batch size down to one of them. Such a number has more divisors than
    any smaller one. So has its part without its largest prime, so they are built prime by prime.

    >>> sorted(_divisors_of_window(20))
    [1, 2, 3, 4, 6, 12]
    """
    records = [[1]]  # Each number is held as its divisors, with itself last.
    for prime in _PRIMES:
        candidates = [
            [divisor * prime**k for k in range(power + 1) for divisor in divisors]
            for divisors in records
            for power in range(limit.bit_length())
            if divisors[-1] * prime**power <= limit
        ]
        records = [[1]]
        for divisors in sorted(candidates, key=max):
            if len(divisors) > len(records[-1]):
                records.append(divisors)
    return records[-1]
