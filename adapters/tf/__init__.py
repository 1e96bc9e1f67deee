"""Batches as `tf.data` data sets, for one device or under `tf.distribute`."""

from agnoload.adapters.tf.loading import PlanState, distributed_loader, loader

__all__ = ["PlanState", "distributed_loader", "loader"]
