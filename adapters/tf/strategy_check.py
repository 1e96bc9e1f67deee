"""What keeps `tf.distribute` right: workers agree, and a wrong division of steps is refused."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from agnoload.adapters.call_stack import callers
from agnoload.adapters.meter import Stats
from agnoload.adapters.reading import Facts, Verdict
from agnoload.adapters.tf.passes import Passes
from agnoload.batching.building import Shard
from agnoload.core.extras import needs_extra

with needs_extra("tf"):
    import tensorflow as tf

Build = Callable[[int], tf.data.Dataset]

_ADVICE = (
    "In place of loader(batches).map(f), use distributed_loader(batches, strategy=strategy, "
    "transform=f), which is distributed already, and which Keras's fit takes too."
)
# The code of the two public methods by which every strategy distributes a data set.
_SPLITS = inspect.unwrap(tf.distribute.Strategy.experimental_distribute_dataset).__code__
_DEALS = inspect.unwrap(tf.distribute.Strategy.distribute_datasets_from_function).__code__


def compare_workers(facts: Facts, strategy: tf.distribute.Strategy) -> None:
    """Raise ValueError on every worker unless all have the same facts."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return
    local = len(strategy.extended.worker_devices)
    if strategy.num_replicas_in_sync == local:
        return
    # Every kind of collective takes floats, and the first axis may differ from worker to worker.
    text = np.frombuffer(json.dumps(facts).encode() + b"\n", np.uint8).astype(np.float32)
    with tf.init_scope():
        own = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(text))
        lines = strategy.gather(own, axis=0).numpy().astype(np.uint8).tobytes().splitlines()
    Verdict.on(dict(enumerate(map(json.loads, lines[::local]))), "worker").announce()


class _CheckedDataset(tf.data.Dataset):  # type: ignore[misc]
    """The data set `build(start_step)`, with no operation added. Its methods keep this class."""

    def __init__(
        self, steps: tf.data.Dataset, build: Build, passes: Passes, *, is_cut: bool = False
    ) -> None:
        self._built, self._build, self._passes = {passes.start.step: steps}, build, passes
        self._is_cut = is_cut
        self._compared: tf.distribute.Strategy | None = None
        super().__init__(tf.data.experimental.to_variant(steps))

    def _from(self, step: int) -> tf.data.Dataset:
        if step not in self._built:
            with tf.init_scope():
                self._built[step] = self._build(step)
        return self._built[step]

    @property
    def _steps(self) -> tf.data.Dataset:
        return self._from(self._passes.start.step)

    # Every data set must have this. If TensorFlow renames it, creating one is a TypeError.
    def _inputs(self) -> list[tf.data.Dataset]:
        return [next(iter(self._built.values()))]

    @property
    def element_spec(self) -> Any:
        # A data set is not told that it is being distributed, but the strategy must ask for this.
        spec, start = self._steps.element_spec, self._passes.start
        if problem := _problem(spec, start.batches.shard):
            raise ValueError(f"{problem} {_ADVICE}")
        strategy = next((f.f_locals.get("self") for f in callers() if f.f_code is _DEALS), None)
        if strategy is not None and strategy is not self._compared:
            self._compared = strategy
            compare_workers(start.facts(), strategy)
        return spec

    def __iter__(self) -> tf.data.Iterator:
        return self._passes.watched(iter(self._steps), is_cut=self._is_cut)

    def as_numpy_iterator(self) -> Any:
        return self._passes.named(tf.data.Dataset.as_numpy_iterator(self))

    def stats(self) -> Stats:
        """Totals since the loader was built: batches, seconds, bytes and retries."""
        return self._passes.meter.stats()

    def repeat(self, count: Any = None, name: str | None = None) -> tf.data.Dataset:
        """Passes after the first are whole."""

        def build(step: int) -> tf.data.Dataset:
            if not step:
                return self._from(0).repeat(count, name)
            # A count of -1 or None stands for ever.
            times = tf.cast(-1 if count is None else count, tf.int64)
            later = self._from(0).repeat(times - tf.cast(times > 0, tf.int64), name)
            return self._from(step).repeat(tf.cast(times != 0, tf.int64)).concatenate(later)

        first = build(self._passes.start.step)
        return _CheckedDataset(first, build, self._passes, is_cut=self._is_cut)


def _keeping_check(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def checked(self: _CheckedDataset, /, *args: Any, **options: Any) -> Any:
        result = method(self._steps, *args, **options)
        if not isinstance(result, tf.data.Dataset):
            return result
        return _CheckedDataset(
            result,
            lambda step: method(self._from(step), *args, **options),
            self._passes,
            is_cut=self._is_cut or method.__name__ in ("take", "take_while"),
        )

    return checked


for _name, _method in vars(tf.data.Dataset).items():
    if inspect.isfunction(_method) and _name[0] != "_" and _name not in vars(_CheckedDataset):
        setattr(_CheckedDataset, _name, _keeping_check(_method))


def with_strategy_check(build: Build, passes: Passes) -> tf.data.Dataset:
    """The data set `build(start_step)`, with the check."""
    if not _check_works():
        raise ValueError(
            f"With TensorFlow {tf.__version__}, agnoload cannot tell when a strategy distributes "
            f"this data set, which could repeat or lose rows. {_ADVICE} On one device, the "
            "strategy is tf.distribute.get_strategy()."
        )
    return _CheckedDataset(build(passes.start.step), build, passes)


@functools.cache
def _check_works() -> bool:
    """Whether both ways of distributing a data set are noticed, tried once on one CPU.

    The check rests on what TensorFlow does inside those two methods, which any release may change.
    """
    noticed = []

    class Probe(tf.data.Dataset):  # type: ignore[misc]
        def __init__(self, steps: tf.data.Dataset) -> None:
            self._steps = steps
            super().__init__(tf.data.experimental.to_variant(steps))

        def _inputs(self) -> list[tf.data.Dataset]:
            return [self._steps]

        @property
        def element_spec(self) -> Any:
            noticed.append(_distributing_caller())
            return self._steps.element_spec

    with tf.init_scope():
        strategy = tf.distribute.OneDeviceStrategy("CPU:0")
        steps = Probe(tf.data.Dataset.from_tensors([0]))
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
    for frame in callers():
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
