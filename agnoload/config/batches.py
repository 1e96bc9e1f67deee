"""`from_config`, and the batches that it gives."""

from collections.abc import Mapping
from typing import Any, Self

from agnoload.batching.batches import Batches
from agnoload.config.building import Config, ConfigLike
from agnoload.config.resuming import Script
from agnoload.planning.progress import PLAIN
from agnoload.planning.state import State


def from_config(
    config: ConfigLike, *, storage_options: Mapping[str, Any] | None = None, **options: Any
) -> Batches:
    """The batches that a config describes. Its keys are the arguments of the Python calls.

    Args:
        config: the path or URL of a YAML or JSON file, or a mapping, such as OmegaConf's. It has
            `sources` or one `source`, and `mix`, `plan`, `changes` and `batches`.
        storage_options: for the config's URL, and for sources at URLs that have none of their own.
        **options: arguments of the planner or of `Batches`, such as `row_multiple` or `shard`. They
            replace those in the config.

    >>> data = [{"tokens": [7, 8, 9]}, {"tokens": [5]}]
    >>> plan = {"planner": "pack", "max_tokens": "1K", "row_length": 4}
    >>> from_config({"source": data, "plan": plan}, shuffle=False)[0]["tokens"].tolist()
    [[7, 8, 9, 5]]
    """
    return ConfigBatches(Config.read(config, options, storage_options))


class ConfigBatches(Batches):
    """Batches whose states say which changes the config had, so that a resume sees its edits."""

    def __init__(self, config: Config) -> None:
        sources = config.open()
        plan = config.plan({name: config.lengths_of(source) for name, source in sources.items()})
        source = sources if plan.outline.source_names else sources[PLAIN]
        with (config.place / "batches").named_in_errors():
            super().__init__(source, plan, **config.batch_options)
        self._script = Script(config, plan)

    def state(self, step: int) -> State:
        return self._script.noted(super().state(step))

    def resume(self, state: Mapping[str, Any]) -> tuple[Self, int]:
        plan, step = self._script.resume(self.plan, state)
        return self.with_plan(plan), step
