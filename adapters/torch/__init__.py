"""Batches as a PyTorch `DataLoader`."""

from agnoload.adapters.torch.building import loader
from agnoload.adapters.torch.data_loader import Loader
from agnoload.adapters.torch.sampler import TokenBatchSampler

__all__ = ["Loader", "TokenBatchSampler", "loader"]
