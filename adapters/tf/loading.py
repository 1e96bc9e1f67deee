"""Batches as `tf.data` data sets, for one device or under `tf.distribute`."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.adapters.reading import Place, checked_prefetch, require_batches
from agnoload.adapters.tf.checkpoints import Positions
from agnoload.adapters.tf.passes import Passes
from agnoload.adapters.tf.strategy_check import compare_workers, with_strategy_check
from agnoload.batching.batches import Batches
from agnoload.core.extras import needs_extra
from agnoload.planning.step import rows_of

with needs_extra("tf"):
    import tensorflow as tf
    from tensorflow.python.data.ops.map_op import _MapDataset

Tensors = dict[str, tf.Tensor]


def loader(
    batches: Batches, start_step: int = 0, *, num_threads: int = 1, prefetch: int = 4
) -> tf.data.Dataset:
    """A `tf.data.Dataset` of the steps from `start_step` on, with `stats()`.

    Its cardinality is exact, auto-sharding is off, and a dimension is static where all of the
    plan's shapes agree. Python reads the batches in this process, so they cannot go to the tf.data
    service or to remote workers. An error in the source is raised at its step, as a
    `tf.errors.OpError`. So is reaching step 2^30 of a mixture.

    A checkpoint of its iterator holds a state and no batches. A restore onto another plan or other
    data is refused, also if the plan only lacks one of the run's changes. Inside another data set,
    as under `Dataset.zip`, only the position is saved: keep a `BatchesState` beside it.

    A strategy of several replicas divides it correctly in two cases. One is
    `experimental_distribute_dataset` on one worker, once a `map` has removed the scalars. The other
    is `distribute_datasets_from_function` with one replica on each worker, and
    `shard=(input_pipeline_id, num_input_pipelines)`. Otherwise a ValueError names
    `distributed_loader`. That check follows the data set through its own methods, but not into
    another data set or through the arguments of a `tf.function`.

    Args:
        batches: this host's batches.
        start_step: the first step to read. Nothing before it is read, unlike with `skip`. A Python
            loop after a finished one starts at 0.
        num_threads: threads that read. Raise it for sources that wait on a disk or a network.
        prefetch: how many steps are read early. With 0, each is read when it is asked for.
    """
    passes = Passes(Place.at(batches, start_step))

    def build(step: int) -> tf.data.Dataset:
        return _with_options(_steps(passes.positions, step, num_threads, prefetch))

    return with_strategy_check(build, passes)


def distributed_loader(
    batches: Batches,
    start_step: int = 0,
    *,
    strategy: tf.distribute.Strategy,
    transform: Callable[[Tensors], object] | None = None,
    num_threads: int = 1,
    prefetch: int = 4,
) -> tf.distribute.DistributedDataset:
    """A distributed data set in which replica i has shard i of every step.

    Each worker reads only its replicas' rows, whatever shard `batches` was built with. Every worker
    must make this call: they compare their plans, data and start steps.

    Args:
        batches: the run's batches.
        start_step: the first step to read.
        strategy: a synchronous one, such as `MirroredStrategy` or `MultiWorkerMirroredStrategy`.
        transform: mapped over each replica's batch, say to make Keras's `(x, y, sample_weight)`.
        num_threads: as for `loader`.
        prefetch: as for `loader`.
    """
    require_batches(batches)
    if not isinstance(strategy, tf.distribute.Strategy):
        raise ValueError(
            f"strategy={strategy!r} is no tf.distribute.Strategy. Pass one, or call loader."
        )

    try:
        checked_prefetch(num_threads, prefetch)
        start = Place.at(batches.with_shard(0, strategy.num_replicas_in_sync), start_step)
    except ValueError as error:
        with contextlib.suppress(ValueError):  # The others must not wait for this one.
            compare_workers({"failure": str(error)}, strategy)
        raise
    compare_workers(start.facts(), strategy)
    passes = Passes(start)

    def for_worker(step: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        count = context.num_replicas_in_sync
        replicas, uneven = divmod(count, context.num_input_pipelines)
        if uneven:
            raise ValueError(
                f"{count} replicas do not divide among {context.num_input_pipelines} workers. "
                "Use a synchronous strategy, with as many devices on every worker."
            )
        first = context.input_pipeline_id * replicas
        local = batches.with_shard(range(first, first + replicas), count)
        passes.positions = Positions(local, passes.meter)
        steps = _by_replica(_steps(passes.positions, step, num_threads, prefetch), replicas)
        return _with_options(steps if transform is None else steps.map(transform))

    def build(step: int) -> tf.distribute.DistributedDataset:
        distributed = strategy.distribute_datasets_from_function(lambda c: for_worker(step, c))
        if isinstance(distributed, tf.data.Dataset):  # The default strategy leaves it as it is.
            return distributed
        # TensorFlow counts an element for each replica, and Keras takes that for the number of
        # steps. There is no public way to correct it.
        distributed._cardinality = len(batches) - step
        if distributed.cardinality != len(batches) - step:
            raise ValueError(
                f"With TensorFlow {tf.__version__}, agnoload cannot make the data set's "
                "cardinality its number of steps, so Keras would miscount. Use an earlier version."
            )
        return distributed

    return passes.distributed(build)


def _steps(
    positions: Positions, start_step: int, num_threads: int, prefetch: int
) -> tf.data.Dataset:
    batches = positions.batches
    numbers = positions.from_step(batches.check_start(start_step))
    threads, depth = checked_prefetch(num_threads, prefetch)
    spec = _element_spec(batches)
    # Each value that TensorFlow is handed costs it tens of microseconds, so the scalars that have
    # the type of `step` cross as one.
    counts = [name for name, each in spec.items() if each == spec["step"]]
    arrays = [name for name in spec if name not in counts]
    dtypes = [spec[name].dtype for name in (*arrays, counts[0])]

    def read(number: np.int64) -> list[NDArray[Any]]:
        batch = positions.read(int(number))
        return [*(batch[name] for name in arrays), np.array([batch[name] for name in counts])]

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def tensors(number: tf.Tensor) -> Tensors:
        # TensorFlow can save an iterator only if its functions are declared stateless.
        *values, joined = tf.numpy_function(read, [number], dtypes, stateful=False)
        found = dict(zip(arrays + counts, values + tf.unstack(joined, len(counts)), strict=True))
        for name, value in found.items():
            value.set_shape(spec[name].shape)
        return {name: found[name] for name in spec}

    if threads > 1 and depth:
        return numbers.map(tensors, num_parallel_calls=threads, deterministic=True).prefetch(depth)
    # The public `map` would hand each call to the threads that run the model.
    steps = _MapDataset(numbers, tensors, use_inter_op_parallelism=False)
    return steps.prefetch(depth) if threads and depth else steps


def _element_spec(batches: Batches) -> dict[str, tf.TensorSpec]:
    """The spec that fits every step of the run, so that a resume traces the same functions."""
    spec: dict[str, tf.TensorSpec] = {}
    for shape in batches.plan.shapes:
        if rows_of(shape) % batches.shard[1]:
            continue  # Such steps come before a rebudget onto these hosts, and are never read.
        for name, array in batches.dummy(shape).items():
            dims = array.shape
            if name in spec:
                dims = tuple(
                    a if a == b else None for a, b in zip(dims, spec[name].shape, strict=True)
                )
            spec[name] = tf.TensorSpec(dims, tf.as_dtype(array.dtype))
    return spec


def _by_replica(steps: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
    """A strategy hands consecutive elements to its replicas, so each step becomes one for each."""
    if replicas == 1:
        return steps

    def stack(value: tf.Tensor) -> tf.Tensor:
        parts = tf.split(value, replicas) if value.shape.rank else [value] * replicas
        return tf.stack(parts)

    stacked = steps.map(lambda batch: tf.nest.map_structure(stack, batch))
    size = tf.data.experimental.assert_cardinality(len(steps) * replicas)
    return stacked.unbatch().apply(size)


def _with_options(steps: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_symbolic_checkpoint = True
    # Left on, these start a reader for every core, which then queue for the interpreter's lock.
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.inject_prefetch = False
    return steps.with_options(options)
