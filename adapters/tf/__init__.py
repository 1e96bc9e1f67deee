"""Batches as `tf.data` data sets, for one device or under `tf.distribute`."""

from agnoload.adapters.tf.loading import distributed_loader, loader
from agnoload.adapters.tf.state import BatchesState, PlanState

__all__ = ["BatchesState", "PlanState", "distributed_loader", "loader"]
