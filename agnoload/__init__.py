"""Token-budget batches for sequences of varying length, on any number of hosts."""

from agnoload import views
from agnoload.batching.batches import Batches
from agnoload.batching.counting import count_loss_tokens
from agnoload.config.batches import from_config
from agnoload.formats.opening import open_source
from agnoload.formats.store.writer import write_store
from agnoload.planning.balance import balance
from agnoload.planning.bucket import bucket
from agnoload.planning.chunk import chunk
from agnoload.planning.fixed import fixed
from agnoload.planning.inputs.mixture import mix
from agnoload.planning.inputs.options import Schedule
from agnoload.planning.pack import pack
from agnoload.planning.plan import Plan
from agnoload.planning.step import Step

__version__ = "0.3.0"

__all__ = [
    "Batches",
    "Plan",
    "Schedule",
    "Step",
    "balance",
    "bucket",
    "chunk",
    "count_loss_tokens",
    "fixed",
    "from_config",
    "mix",
    "open_source",
    "pack",
    "views",
    "write_store",
]
