"""Trying a model on a tiny made-up step, before it is trained on wrong losses."""

from agnoload.adapters.model_check.checking import check_model

__all__ = ["check_model"]
