"""Batches as a PyTorch `DataLoader`."""

from agnoload.adapters.torch.loading import Loader
from agnoload.adapters.torch.sampler import TokenBatchSampler
from agnoload.adapters.torch.steps import loader

__all__ = ["Loader", "TokenBatchSampler", "loader"]
