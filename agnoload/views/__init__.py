"""Small functions that turn a batch into what a model takes, and its outputs back into examples.

They take NumPy, JAX or torch arrays, packed or not. Only NumPy is imported.
"""

from agnoload.views.accumulation import microbatches
from agnoload.views.attention import causal_mask, cross_mask, cu_seqlens, self_mask
from agnoload.views.conventions import hf_padded, hf_padding_free, maxtext, t2t
from agnoload.views.outputs import Piece, in_dataset_order, unpack, unpack_examples
from agnoload.views.shifting import Shifted, next_tokens, shift_right

__all__ = [
    "Piece",
    "Shifted",
    "causal_mask",
    "cross_mask",
    "cu_seqlens",
    "hf_padded",
    "hf_padding_free",
    "in_dataset_order",
    "maxtext",
    "microbatches",
    "next_tokens",
    "self_mask",
    "shift_right",
    "t2t",
    "unpack",
    "unpack_examples",
]
