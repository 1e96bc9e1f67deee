"""Other libraries' batching, under its own arguments."""

from agnoload.planning.boundaries import bucket_by_sequence_length
from agnoload.ports.megatron import MegatronPretrainingRandomSampler, MegatronPretrainingSampler
from agnoload.ports.t2t import tensor2tensor, tensor2tensor_scheme

__all__ = [
    "MegatronPretrainingRandomSampler",
    "MegatronPretrainingSampler",
    "bucket_by_sequence_length",
    "tensor2tensor",
    "tensor2tensor_scheme",
]
