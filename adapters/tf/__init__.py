"""Batches as `tf.data` data sets, for one device or under `tf.distribute`."""

from agnoload.adapters.tf.checkpoints import BatchesState, PlanState
from agnoload.adapters.tf.loading import distributed_loader, loader

__all__ = ["BatchesState", "PlanState", "distributed_loader", "loader"]
