"""Batches as Grain data sets."""

from agnoload.adapters.grain.loading import loader
from agnoload.adapters.grain.random_access import dataset

__all__ = ["dataset", "loader"]
