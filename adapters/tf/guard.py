"""A data set that refuses the ways in which `tf.distribute` would divide its steps wrongly."""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from agnoload.batching.shards import Shard
from agnoload.extras import needs_extra

with needs_extra("tf"):
    import tensorflow as tf

_ADVICE = (
    "In place of loader(batches).map(f), use distributed_loader(batches, strategy=strategy, "
    "transform=f), which is distributed already, and which Keras's fit takes too."
)


class Guarded(tf.data.Dataset):  # type: ignore[misc]
    """The same data set as `steps`, with no operation added. What its methods return is guarded."""

    def __init__(self, steps: tf.data.Dataset, shard: Shard) -> None:
        self._steps, self._shard = steps, shard
        super().__init__(tf.data.experimental.to_variant(steps))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._steps]

    @property
    def element_spec(self) -> Any:
        # A strategy does not tell a data set that it distributes it, but it must ask for this.
        spec = self._steps.element_spec
        if problem := _problem(spec, self._shard):
            raise ValueError(f"{problem} {_ADVICE}")
        return spec


def _keeping_guard(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def guarded(self: Guarded, /, *args: Any, **options: Any) -> Any:
        result = method(self._steps, *args, **options)
        return Guarded(result, self._shard) if isinstance(result, tf.data.Dataset) else result

    return guarded


for _name, _method in vars(tf.data.Dataset).items():
    if inspect.isfunction(_method) and not _name.startswith("_"):
        setattr(Guarded, _name, _keeping_guard(_method))


def _problem(spec: Any, shard: Shard) -> str | None:
    """What would go wrong, if a strategy further up the stack is distributing this data set."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith("tensorflow.python.distribute"):
            continue
        name = frame.f_code.co_name
        for value in frame.f_locals.values():
            if isinstance(value, tf.distribute.Strategy):
                if name == "experimental_distribute_dataset":
                    return _splitting_problem(value, spec)
            elif isinstance(value, tf.distribute.InputContext) and "from_function" in name:
                return _dealing_problem(value, shard)
    return None


def _splitting_problem(strategy: tf.distribute.Strategy, spec: Any) -> str | None:
    """`experimental_distribute_dataset` splits every tensor's first axis, on each worker."""
    count = strategy.num_replicas_in_sync
    if count == 1:
        return None
    if count > (local := len(strategy.extended.worker_devices)):
        return (
            f"This worker has {local} of {count} replicas, but the strategy would run all rows of "
            "each batch through them, so that rows would be repeated or steps torn apart."
        )
    specs = [each for each in tf.nest.flatten(spec) if isinstance(each, tf.TensorSpec)]
    if scalars := sum(each.shape.rank == 0 for each in specs):
        return (
            f"A batch holds {scalars} scalar(s), such as its step or token counts, which the "
            f"strategy cannot split among {count} replicas."
        )
    return None


def _dealing_problem(context: tf.distribute.InputContext, shard: Shard) -> str | None:
    """`distribute_datasets_from_function` hands consecutive elements to a worker's replicas."""
    count, own = context.num_replicas_in_sync, context.input_pipeline_id
    if count == 1 or (count == context.num_input_pipelines and shard == (own, count)):
        return None
    return (
        f"{count} replicas would not each get their part of one step from batches with "
        f"shard={shard}."
    )
