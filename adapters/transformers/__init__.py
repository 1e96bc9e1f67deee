"""Token-budget batches for Hugging Face trainers."""

from agnoload.core.extras import needs_extra

with needs_extra("transformers"):
    import accelerate
    import transformers
    from packaging.version import Version

for _library, _oldest in (transformers, "5.17"), (accelerate, "1.14"):
    if Version(_library.__version__).release < Version(_oldest).release:
        raise ImportError(
            f"{_library.__name__} {_library.__version__} is installed, and agnoload's trainers "
            f"need {_oldest} or later. Run pip install '{_library.__name__}>={_oldest}'."
        )

from agnoload.adapters.transformers.mixin import TokenBudgetMixin  # noqa: E402
from agnoload.adapters.transformers.trainer import Trainer  # noqa: E402

__all__ = ["TokenBudgetMixin", "Trainer"]
