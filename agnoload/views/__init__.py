"""Small functions that turn a batch into what a model takes, and its outputs back into examples.

They take NumPy, JAX or torch arrays, packed or not. Only NumPy is imported.
"""

from agnoload.views.attention import (
    causal_mask,
    cross_mask,
    cu_seqlens,
    max_sequences,
    prefix_mask,
    self_mask,
    splash_segment_ids,
)
from agnoload.views.examples import Piece, in_dataset_order, per_token, unpack, unpack_examples
from agnoload.views.huggingface import (
    hf_classification,
    hf_generation,
    hf_packed,
    hf_padded,
    hf_padding_free,
    hf_seq2seq,
)
from agnoload.views.layout import (
    microbatches,
    pad_left,
    pad_right,
    stack_microbatches,
    without_filler,
    zigzag,
)
from agnoload.views.loss import add_counts
from agnoload.views.targets import (
    Shifted,
    ShiftedRows,
    maxtext,
    next_tokens,
    shift_right,
    shift_rows,
    t2t,
)

__all__ = [
    "Piece",
    "Shifted",
    "ShiftedRows",
    "add_counts",
    "causal_mask",
    "cross_mask",
    "cu_seqlens",
    "hf_classification",
    "hf_generation",
    "hf_packed",
    "hf_padded",
    "hf_padding_free",
    "hf_seq2seq",
    "in_dataset_order",
    "max_sequences",
    "maxtext",
    "microbatches",
    "next_tokens",
    "pad_left",
    "pad_right",
    "per_token",
    "prefix_mask",
    "self_mask",
    "shift_right",
    "shift_rows",
    "splash_segment_ids",
    "stack_microbatches",
    "t2t",
    "unpack",
    "unpack_examples",
    "without_filler",
    "zigzag",
]
