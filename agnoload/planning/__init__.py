"""From lengths to steps. Nothing here reads examples, and only NumPy is imported."""

# A saved plan names its planner, so every planner must be defined before one is loaded.
from agnoload.planning import balance, boundaries, bucket, chunk, fixed, pack

__all__ = ["balance", "boundaries", "bucket", "chunk", "fixed", "pack"]
