"""Batches as a PyTorch `DataLoader`."""

from agnoload.adapters.torch.loading import Loader, loader
from agnoload.adapters.torch.sampler import TokenBatchSampler

__all__ = ["Loader", "TokenBatchSampler", "loader"]
