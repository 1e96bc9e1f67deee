"""Token-budget batches for Hugging Face trainers."""

from agnoload.adapters.transformers.mixin import TokenBudgetMixin
from agnoload.adapters.transformers.trainer import Trainer

__all__ = ["TokenBudgetMixin", "Trainer"]
