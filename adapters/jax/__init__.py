"""Batches as global `jax.Array`s, on any number of hosts."""

from agnoload.adapters.jax.loading import Loader, loader
from agnoload.adapters.jax.placement import Placement

__all__ = ["Loader", "Placement", "loader"]
