"""MaxText's own training loop, on the batches of a config.

    python -m agnoload.adapters.maxtext data.yaml [--eval valid.yaml] [model.yml] key=value ...

MaxText has no plug-in for data, so `main` replaces four of its functions while it runs.
"""

import argparse
import functools
import json
import logging
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np

from agnoload.adapters.fixed_shape import (
    StepSize,
    for_evaluation,
    for_training,
    hooks_of,
    most_segments,
    num_shards,
    shifted,
)
from agnoload.adapters.jax.loading import STATE_FILE, Loader, loader
from agnoload.adapters.reading import Place, has_prepacked_rows
from agnoload.batching.batches import Batch, Batches
from agnoload.config.batches import from_config
from agnoload.config.building import ConfigLike
from agnoload.core.extras import needs_extra
from agnoload.planning.state import State

with needs_extra("jax"):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

__all__ = ["TESTED_WITH", "main", "train"]

TESTED_WITH = "0.2.7"

Settings = Any
"""MaxText's `HyperParameters`."""
Arrays = dict[str, jax.Array]

_NO_STATE = "would save checkpoints without the place in the data"
# For each setting that would lose or misread rows: its only safe value, and the reason.
_REFUSED = {
    "reuse_example_batch": (0, "would train on one batch again and again"),
    "enable_rampup_batch_size": (False, "would lose rows at a resume (plans have schedules)"),
    "num_epoch": (1, "would be ignored (the plan has num_epochs)"),
    "data_shuffle_seed": (0, "would be ignored (the plan has a seed)"),
    "enable_data_shuffling": (True, "would be ignored (the plan has shuffle)"),
    "enable_emergency_checkpoint": (False, _NO_STATE),
    "enable_multi_tier_checkpointing": (False, _NO_STATE),
    "grain_use_elastic_iterator": (False, "needs Grain's own iterator (checkpoints are elastic)"),
    "colocated_python_data_input": (False, "needs Grain's own iterator"),
    "num_data_replicas_per_process": (1, "would give every replica the same rows"),
    "use_multimodal": (False, "needs images, and these batches hold tokens"),
    "use_audio": (False, "needs audio, and these batches hold tokens"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """The command. `argv` defaults to the command line, and what it does not know is MaxText's."""
    parser = argparse.ArgumentParser(
        "python -m agnoload.adapters.maxtext",
        description=f"Train with MaxText (tested: {TESTED_WITH}) on the batches of a config.",
        epilog="MaxText's own arguments follow: [model.yml] key=value ...",
        allow_abbrev=False,
    )
    parser.add_argument("data", help="the config of the training data: a path or a URL")
    parser.add_argument("--eval", help="the config of the data for MaxText's eval_interval")
    parser.add_argument(
        "--new-data",
        action="store_true",
        help="begin at the plan's first step, though MaxText goes on from another run's checkpoint",
    )
    own, others = parser.parse_known_args(argv)
    train(own.data, others, eval_data=own.eval, new_data=own.new_data)


def train(
    data: ConfigLike,
    arguments: Sequence[str],
    *,
    eval_data: ConfigLike | None = None,
    new_data: bool = False,
) -> None:
    """Run MaxText's training loop on the batches of a config.

    With `per_device_batch_size` under 1, or `expansion_factor_real_data` over 1, MaxText trains on
    only some of the rows that it loads. The planned rows are put there, and filler in the rest.

    Args:
        data: what `from_config` takes.
        arguments: MaxText's command line.
        eval_data: a config for evaluation. Every evaluation reads all of it.
        new_data: begin at the plan's first step, though MaxText goes on from the checkpoint of a
            run on other data. This run's own checkpoints are still resumed.

    Raises:
        ValueError: for settings that do not fit the plan, with the reason. The plan decides epochs,
            shuffling and ramp-up. Also refused are settings that would lose or repeat rows,
            emergency and multi-tier checkpoints, Grain's elastic and colocated input, images and
            audio, `packing=False` on packed rows, and `sft_train_on_completion_only` without a
            mask.
    """
    run = _Run(data, eval_data, new_data)
    with ExitStack() as patches:
        with hooks_of("MaxText", TESTED_WITH):
            from absl import app
            from maxtext.common import grain_utility
            from maxtext.input_pipeline import input_pipeline_interface
            from maxtext.trainers.pre_train import train as trainer

            start, get_first_step = trainer.main, trainer.get_first_step
            for module, name, replacement in (
                (input_pipeline_interface, "create_data_iterator", run.create_iterators),
                (grain_utility, "for_save", lambda *_: run.training),
                (grain_utility, "for_restore", lambda *_: run.training),
                (trainer, "get_first_step", lambda *state: run.begin(get_first_step(*state))),
            ):
                patches.enter_context(patch.object(module, name, replacement))
        # Only under dataset_type=grain does MaxText save an iterator. It wants files to be named.
        ours = ["dataset_type=grain", "grain_train_files=agnoload", "grain_eval_files=agnoload"]
        try:
            app.run(start, [trainer.__file__, *arguments, *ours])
        except SystemExit as end:
            if end.code:
                raise
    # MaxText logs an error of its data iterator, and then ends as if it had succeeded.
    if run.training.error:
        raise run.training.error


class _Feed:
    """MaxText's six arrays for each step, padded to the rows that it loads.

    It trains on the first of those rows only, if `per_device_batch_size` is under 1 or under
    `expansion_factor_real_data`. So that is where the planned ones lie.
    """

    loader: Loader | None = None
    error: Exception | None = None
    restored: State | None = None

    def __init__(self, batches: Batches, settings: Settings, mesh: Mesh, loaded_rows: int) -> None:
        self.batches, self._settings, self._mesh = batches, settings, mesh
        self._rows = loaded_rows

    def start(self, place: Place, stop: int | None = None) -> None:
        settings, self.batches = self._settings, place.batches
        if not settings.packing and has_prepacked_rows(place.batches):
            _check_segments(2, settings)
        _check_segments(most_segments(place, stop), settings)
        if settings.sft_train_on_completion_only and not place.batches.schema.loss_masks:
            raise ValueError(
                "sft_train_on_completion_only is set, but the data has no loss mask, so prompts "
                "would be trained on too. Prepare it with a mask, or leave the setting out."
            )
        devices = self._mesh.devices.reshape(num_shards(place, self._mesh.size), -1)
        sharding = _by_rows(Mesh(devices, ("rows", "copies")), "rows")
        self.loader = loader(*place, sharding=sharding, transform=self._arrays)

    def _arrays(self, batch: Batch) -> Batch:
        settings = self._settings
        rows = shifted(batch, settings.max_target_length, settings.vocab_size)
        _check_segments(int(rows["segment_ids"].max()), settings)
        arrays = {
            "inputs": rows["inputs"],
            "inputs_segmentation": rows["segment_ids"],
            "inputs_position": rows["positions"],
            "targets": rows["targets"],
            "targets_segmentation": rows["segment_ids"] * rows["has_loss"],
            "targets_position": rows["positions"],
        }
        return {key: values.astype(np.int32, copy=False) for key, values in arrays.items()}

    def __iter__(self) -> Iterator[Arrays]:
        return self

    def __next__(self) -> Arrays:
        try:
            arrays = next(self._started())
            if len(arrays["inputs"]) < self._rows:
                everywhere = _by_rows(Mesh(self._mesh.devices.ravel(), "rows"), "rows")
                arrays = _padded(arrays, self._rows, everywhere)
            # The layout of MaxText's own iterators. It reshards and reorders rows from there.
            placed: Arrays = jax.device_put(arrays, _by_rows(self._mesh, self._mesh.axis_names))
        except StopIteration:
            raise
        except Exception as error:
            self.error = error
            raise
        return placed

    def _started(self) -> Loader:
        with hooks_of("MaxText", TESTED_WITH):
            if self.loader is None:
                raise AttributeError("its loop has not called get_first_step")
        return self.loader

    def reset(self) -> None:
        """MaxText calls this before each evaluation."""
        self._started().set_state(self.batches.state(0))

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax. One file holds the state, for any number of processes."""
        steps = self._started()
        logging.getLogger(__name__).info("The data loader so far: %s", steps.stats())
        return await steps.save(directory)

    async def load(self, directory: Any) -> Awaitable[None]:
        """For Orbax. The state is used once MaxText has said at which step it is."""

        async def read() -> None:
            if (directory / STATE_FILE).exists():
                self.restored = json.loads((directory / STATE_FILE).read_text())

        return read()


class _Run:
    """What the replaced functions share. MaxText calls `create_iterators`, and then `begin`."""

    training: _Feed

    def __init__(self, data: ConfigLike, eval_data: ConfigLike | None, new_data: bool) -> None:
        self._data, self._eval_data, self._new_data = data, eval_data, new_data
        self._settings: Settings = None

    def create_iterators(self, settings: Settings, mesh: Mesh) -> tuple[_Feed, _Feed | None]:
        with hooks_of("MaxText", TESTED_WITH):
            _check_settings(settings, has_eval_data=self._eval_data is not None)
        self._settings, loaded = settings, settings.global_batch_size_to_load
        self.training = _Feed(from_config(self._data), settings, mesh, loaded)
        if self._eval_data is None:
            return self.training, None
        size = _size(settings, settings.global_batch_size_to_eval_on, "eval_per_device_batch_size")
        batches = for_evaluation(
            from_config(self._eval_data), size, settings.eval_steps, "eval_steps"
        )
        evaluation = _Feed(batches, settings, mesh, settings.global_batch_size_to_load_eval)
        evaluation.start(Place(batches, 0))
        return self.training, evaluation

    def begin(self, done: int) -> int:
        with hooks_of("MaxText", TESTED_WITH):
            if (settings := self._settings) is None:
                raise AttributeError("its loop has not called create_data_iterator")
        place, state = Place(self.training.batches, 0), self.training.restored
        if done and not state and not self._new_data:
            state = _state_beside(settings.load_full_state_path, done)
        setting = "per_device_batch_size times devices times gradient_accumulation_steps"
        size = _size(settings, settings.global_batch_size_to_train_on, setting)
        place = place.resumed(state) if state else place
        place = for_training(place, size, done, settings.steps, "steps")
        self.training.start(place, place.step + settings.steps - done)
        return done


def _size(settings: Settings, rows: int, rows_setting: str) -> StepSize:
    return StepSize(rows, settings.max_target_length, rows_setting, "max_target_length")


def _state_beside(checkpoint: str, done: int) -> State:
    """The state in the checkpoint that `load_full_state_path` names. MaxText passes it by."""
    from etils import epath

    file = epath.Path(checkpoint.rstrip("/").removesuffix("/items"), "iter", STATE_FILE)
    if not checkpoint or not file.exists():
        raise ValueError(
            f"MaxText goes on after {done} steps, but its checkpoint has no place in a plan. If "
            "they were trained on other data, pass --new-data to begin at this plan's first step. "
            "Otherwise restore the checkpoint's folder `iter`."
        )
    state: State = json.loads(file.read_text())
    return state


def _check_settings(settings: Settings, *, has_eval_data: bool) -> None:
    for name, (safe, reason) in _REFUSED.items():
        if (value := getattr(settings, name)) != safe:
            raise ValueError(f"{name}={value} {reason}. Set {name}={safe}.")
    loaded, trained = settings.global_batch_size_to_load, settings.global_batch_size_to_train_on
    if 0 < settings.expansion_factor_real_data < 1 or (settings.enable_diloco and loaded > trained):
        raise ValueError(
            f"MaxText would load {loaded} rows for steps of {trained}, and not train on all "
            "alike. Leave out expansion_factor_real_data, and with enable_diloco, set a "
            "per_device_batch_size of 1 or more."
        )
    if (settings.eval_interval > 0) != has_eval_data:
        raise ValueError(
            f"eval_interval={settings.eval_interval}, with{'' if has_eval_data else 'out'} data "
            "to evaluate on. Pass both --eval CONFIG and a positive eval_interval, or neither."
        )


def _check_segments(count: int, settings: Settings) -> None:
    """Some of MaxText's kernels let examples past these limits attend to each other."""
    if count > 1 and not settings.packing:
        raise ValueError("packing=False, but rows hold several examples. Set packing=True.")
    if 0 < (limit := settings.max_segments_per_seq or 0) < count:
        raise ValueError(
            f"max_segments_per_seq={limit}, but a row can hold {count} examples. Raise it, or "
            f"plan with pack and max_segments: {limit}."
        )


def _by_rows(mesh: Mesh, axes: str | tuple[str, ...]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(axes))  # type: ignore[no-untyped-call]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _padded(arrays: Arrays, rows: int, sharding: NamedSharding) -> Arrays:
    padded = {key: jax.numpy.pad(x, ((0, rows - len(x)), (0, 0))) for key, x in arrays.items()}
    placed: Arrays = jax.lax.with_sharding_constraint(padded, sharding)  # type: ignore[no-untyped-call]
    return placed


if __name__ == "__main__":
    main()
