"""A data set that refuses the ways in which `tf.distribute` would divide its steps wrongly."""

import functools
import inspect
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from agnoload.adapters.tf.checkpoints import ending_normally
from agnoload.batching.building import Shard
from agnoload.core.extras import needs_extra

with needs_extra("tf"):
    import tensorflow as tf

_ADVICE = (
    "In place of loader(batches).map(f), use distributed_loader(batches, strategy=strategy, "
    "transform=f), which is distributed already, and which Keras's fit takes too."
)
# The code of the two public methods by which every strategy distributes a data set.
_SPLITS = inspect.unwrap(tf.distribute.Strategy.experimental_distribute_dataset).__code__
_DEALS = inspect.unwrap(tf.distribute.Strategy.distribute_datasets_from_function).__code__


class _CheckedDataset(tf.data.Dataset):  # type: ignore[misc]
    """The same data set as `steps`, with no operation added. Its methods keep this class."""

    def __init__(self, steps: tf.data.Dataset, shard: Shard) -> None:
        self._steps, self._shard = steps, shard
        super().__init__(tf.data.experimental.to_variant(steps))

    # Every data set must have this. If TensorFlow renames it, creating one is a TypeError.
    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._steps]

    @property
    def element_spec(self) -> Any:
        # A data set is not told that it is being distributed, but the strategy must ask for this.
        spec = self._steps.element_spec
        if problem := _problem(spec, self._shard):
            raise ValueError(f"{problem} {_ADVICE}")
        return spec

    def __iter__(self) -> tf.data.Iterator:
        return ending_normally(super().__iter__())


def _keeping_check(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def checked(self: _CheckedDataset, /, *args: Any, **options: Any) -> Any:
        result = method(self._steps, *args, **options)
        return (
            _CheckedDataset(result, self._shard) if isinstance(result, tf.data.Dataset) else result
        )

    return checked


for _name, _method in vars(tf.data.Dataset).items():
    if inspect.isfunction(_method) and not _name.startswith("_"):
        setattr(_CheckedDataset, _name, _keeping_check(_method))


def with_strategy_check(steps: tf.data.Dataset, shard: Shard) -> tf.data.Dataset:
    """`steps` with the check, and a warning if the check cannot work in this TensorFlow."""
    if not _check_works():
        warnings.warn(
            f"With TensorFlow {tf.__version__}, agnoload cannot tell when a strategy distributes "
            f"this data set, which could repeat or lose rows. Under tf.distribute: {_ADVICE}",
            RuntimeWarning,
            stacklevel=3,
        )
    return _CheckedDataset(steps, shard)


@functools.cache
def _check_works() -> bool:
    """Whether both ways of distributing a data set are noticed, tried once on one CPU.

    The check rests on what TensorFlow does inside those two methods, which any release may change.
    """
    noticed = []

    class Probe(_CheckedDataset):
        @property
        def element_spec(self) -> Any:
            noticed.append(_distributing_caller())
            return self._steps.element_spec

    with tf.init_scope():
        strategy = tf.distribute.OneDeviceStrategy("CPU:0")
        steps = Probe(tf.data.Dataset.from_tensors([0]), (0, 1))
        strategy.experimental_distribute_dataset(steps)
        split = strategy in noticed
        noticed.clear()
        strategy.distribute_datasets_from_function(lambda _: steps)
    return split and any(isinstance(each, tf.distribute.InputContext) for each in noticed)


def _distributing_caller() -> tf.distribute.Strategy | tf.distribute.InputContext | None:
    """Who is distributing a data set further up the stack, if anyone is.

    That is the strategy if it splits batches, or the worker's context if it deals them out.
    """
    context = None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is _SPLITS:
            return frame.f_locals.get("self")
        if frame.f_code is _DEALS:
            return context
        if context is None and frame.f_globals.get("__name__", "").startswith("tensorflow."):
            values = frame.f_locals.values()
            context = next((v for v in values if isinstance(v, tf.distribute.InputContext)), None)
    # A parameter server's workers build their data sets later, outside of either method.
    return context


def _problem(spec: Any, shard: Shard) -> str | None:
    """What would go wrong, if this data set is being distributed."""
    found = _distributing_caller()
    if isinstance(found, tf.distribute.Strategy):
        return _splitting_problem(found, spec)
    return None if found is None else _dealing_problem(found, shard)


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
