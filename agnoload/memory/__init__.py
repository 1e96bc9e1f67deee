"""Budgets fitted to a memory limit. `adapters.jax_memory` and `adapters.torch_memory` measure."""

from agnoload.memory.fit import Fit, bucket_options, pack_options
from agnoload.memory.report import MemoryReport, ShapeMemory
from agnoload.memory.search import fit_budget

__all__ = ["Fit", "MemoryReport", "ShapeMemory", "bucket_options", "fit_budget", "pack_options"]
