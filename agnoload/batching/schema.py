"""What each feature of a source is: planned, aligned with a planned one, or one value an example.

All hosts must agree, even one whose rows are all filler. So this is decided once, from a few
examples that the plan alone picks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnoload.batching.examples import shape_mismatch
from agnoload.batching.made_features import JOIN_MASK, declared_masks
from agnoload.batching.mask_names import named_feature
from agnoload.batching.options import Options, require_among
from agnoload.batching.samples import Samples


@dataclass(frozen=True)
class Feature:
    """How one feature of the source is laid out in a batch.

    Attributes:
        follows: the planned feature whose lengths it has, or None for a per-example value.
        dtype: its type in the batch.
        trailing: the shape of one token, or of one example's value.
        pad: what padding and filler hold.
    """

    follows: str | None
    dtype: np.dtype[Any]
    trailing: tuple[int, ...]
    pad: Any


@dataclass(frozen=True)
class Schema:
    """What the batches of a run hold. Adapters get it from `batches.schema`.

    Attributes:
        features: the features that are read from the source, in sorted order.
        planned: the features whose padded lengths are in `batches.shapes`.
        id_type: the type of `example_ids`.
        with_segments: the planned features that have segment ids and positions.
        with_lengths: the planned features `f` that have `f_lengths`.
        missing_counts: the keys of the global counts that cannot be known, and are absent.
    """

    features: Mapping[str, Feature]
    planned: tuple[str, ...]
    id_type: np.dtype[Any]
    with_segments: tuple[str, ...]
    with_lengths: tuple[str, ...]
    missing_counts: tuple[str, ...] = ()

    @property
    def pad_values(self) -> str:
        """What each feature is padded with, as text by which hosts can compare it."""
        return ", ".join(f"{name}: {feature.pad}" for name, feature in self.features.items())

    @property
    def per_example_keys(self) -> set[str]:
        """The keys whose arrays have no axis of tokens, so that only their rows can be sharded."""
        values = (name for name, feature in self.features.items() if feature.follows is None)
        lengths = (f"{name}_lengths" for name in self.with_lengths)
        added = {"example_ids", "example_starts", "source_ids", *lengths} - set(self.features)
        return {*added, *values}


def find_features(
    samples: Samples,
    parts: Sequence[Any],
    planned: Sequence[str],
    names: Sequence[str],
    options: Options,
) -> dict[str, Feature]:
    pad_value, dtypes = options.pad_value, options.dtypes
    pads = pad_value if isinstance(pad_value, Mapping) else dict.fromkeys(names, pad_value)
    for option, given in (("aligned", options.aligned), ("pad_value", pads), ("dtypes", dtypes)):
        require_among(option, list(given), names, "feature")
    known = {**declared_masks(parts), **getattr(parts[0], "aligned", {})}
    known |= {JOIN_MASK: planned[0]} if options.join else {}
    aligned = {**{k: v for k, v in known.items() if v in planned}, **options.aligned}
    features = {}
    for name in names:
        sample = samples.first(name)
        follows = name if name in planned else _follows(samples, name, planned, aligned)
        if follows and not sample.ndim:
            raise ValueError(
                f"{name!r} is a single number in example {samples.ids[0]}, so it has no length. "
                "Plan and align sequences only."
            )
        is_tokens = follows and sample.ndim == 1 and (sample.dtype.kind in "iu" or not sample.size)
        # Stores hold tokens as uint16 or less, which embeddings reject, and JAX has no int64.
        dtype = np.dtype(
            dtypes.get(name, np.int32 if is_tokens else sample.dtype.newbyteorder("="))
        )
        trailing = sample.shape[1:] if follows or not sample.ndim else samples.whole_shape(name)
        features[name] = Feature(follows, dtype, trailing, _pad(name, pads.get(name, 0), dtype))
    return features


def _follows(
    samples: Samples, name: str, planned: Sequence[str], aligned: Mapping[str, str | None]
) -> str | None:
    if name in aligned:
        if aligned[name] is not None and aligned[name] not in planned:
            raise ValueError(
                f"{name!r} is aligned with {aligned[name]!r}, which the plan does not have. "
                f"Align it with one of {list(planned)}, or leave it out with features=[...]."
            )
        return aligned[name]
    if not samples.first(name).ndim:
        return None
    if alike := [other for other in planned if samples.are_as_long(name, other)]:
        return named_feature(name, alike) or alike[0]
    shapes = samples.shapes(name)
    for number, shape in zip(samples.ids, shapes, strict=True):
        if shape != shapes[0]:
            raise ValueError(shape_mismatch(name, number, shape, shapes[0], False))
    return None


def _pad(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    given = np.asarray(value)
    if given.ndim == 0 and given.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            pad = given.astype(dtype)
        if dtype.kind not in "biu" or pad.item() == given.item():
            return pad[()]
    raise ValueError(
        f"pad_value={value!r} does not fit {name!r}, which is {dtype}. "
        "Give pad values by feature, as a dict, or set its type in dtypes={...}."
    )
