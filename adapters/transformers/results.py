"""The outputs of an evaluation, from the rows of all ranks to the order of the data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED
from agnoload.views import Piece, in_dataset_order
from agnoload.views.arrays import to_numpy

with needs_extra("transformers"):
    import torch
    import transformers
    from accelerate.utils import gather_object, recursively_apply
    from transformers.trainer_utils import denumpify_detensorize

from agnoload.adapters.transformers.step_loss import Microbatch


class Results:
    """Collects one rank's outputs, and in the end joins those of all ranks.

    Attributes:
        loss: this rank's summed loss.
        count: the labels or examples that it is summed over.
        predictions: after `finish`, an array with a row for each example, or a tuple of them.
            Rows are padded with -100, as `transformers` pads them.
        labels: the same for the labels.
    """

    def __init__(self, trainer: Any, num_examples: int) -> None:
        self._trainer, self._num_examples = trainer, num_examples
        self._pieces: dict[tuple[str, int], list[Piece]] = {}
        self.loss, self.count = 0.0, 0.0
        self.predictions: Any = None
        self.labels: Any = None

    def outputs_by_example(
        self, part: Microbatch, outputs: Any, ignore_keys: Any, has_loss: bool
    ) -> list[tuple[torch.Tensor, ...]]:
        """The outputs that `transformers` keeps of a forward pass, cut up by entry."""
        if ignore_keys is None:
            config = getattr(self._trainer.model, "config", None)
            ignore_keys = getattr(config, "keys_to_ignore_at_inference", ())
        if isinstance(outputs, Mapping):
            outputs = [v for k, v in outputs.items() if k not in (*ignore_keys, "loss")]
        elif isinstance(outputs, torch.Tensor):
            outputs = [outputs]
        else:
            outputs = outputs[has_loss:]
        # Caches and auxiliary losses belong to no example.
        first, *others = [each for each in outputs if isinstance(each, torch.Tensor) and each.ndim]
        # What an encoder gives is not in the slots of the labels, even where it has their shape.
        is_aligned = not getattr(
            getattr(self._trainer.model, "config", None), "is_encoder_decoder", 0
        )
        columns = [by_example(part, first, per_token=first.ndim > 2)]
        columns += [
            by_example(part, each, per_token=is_aligned and each.ndim > 2) for each in others
        ]
        return list(zip(*columns, strict=True))

    def add(self, part: Microbatch, predictions: list[Any], mean_loss: float) -> None:
        """Keep each entry's predictions, and what else `compute_metrics` is to be given."""
        trainer = self._trainer
        columns = {"predictions": predictions}
        names = {"label_ids": [n for n in trainer.label_names or ["labels"] if n in part]}
        if "inputs" in trainer.args.include_for_metrics:
            names["inputs"] = [getattr(trainer.model, "main_input_name", "input_ids")]
        if "loss" in trainer.args.include_for_metrics:
            columns["losses"] = [(torch.tensor(mean_loss),)] * len(part.entries)
        for column, keys in names.items():
            cut = [
                by_example(part, part[k], per_token=not part[k].is_floating_point()) for k in keys
            ]
            columns[column] = list(zip(*cut, strict=True)) or [()] * len(part.entries)
        for number, entry in enumerate(part.entries):
            values = {column: each[number] for column, each in columns.items()}
            if trainer.preprocess_logits_for_metrics is not None:
                logits, labels = (
                    _untupled(tuple(each[None].to(trainer.args.device) for each in values[column]))
                    for column in ("predictions", "label_ids")
                )
                kept = trainer.preprocess_logits_for_metrics(logits, labels)
                kept = kept if isinstance(kept, tuple | list) else [kept]
                values["predictions"] = tuple(each[0] for each in kept)
            for column, arrays in values.items():
                for place, array in enumerate(arrays):
                    # A copy, since a view would keep the outputs of all its rows alive.
                    piece = Piece(
                        entry.example, entry.start, to_numpy(array).copy(), array.ndim > 0
                    )
                    self._pieces.setdefault((column, place), []).append(piece)

    def finish(self, *, is_prediction: bool) -> dict[str, Any]:
        """Join the outputs, and return what `compute_metrics` makes of them."""
        trainer, columns = self._trainer, dict[str, Any]()
        peers = trainer.get_tp_size() * trainer.get_cp_size()
        by_rank = gather_object([self._pieces])[::peers]
        for key in sorted({key for pieces in by_rank for key in pieces}):
            pieces = [piece for found in by_rank for piece in found.get(key, ())]
            # Predictions are matched to examples by their place, so none may be missing.
            expected = self._num_examples if is_prediction else [p.example for p in pieces]
            columns[key[0]] = (
                *columns.get(key[0], ()),
                _stacked(in_dataset_order(pieces, expected)),
            )
        columns = {name: _untupled(arrays) for name, arrays in columns.items()}
        self.predictions, self.labels = columns.get("predictions"), columns.get("label_ids")
        if trainer.compute_metrics is None or self.predictions is None or self.labels is None:
            return {}
        if trainer.args.batch_eval_metrics:
            tensors = recursively_apply(
                torch.tensor, columns, test_type=lambda x: hasattr(x, "shape")
            )
            metrics = trainer.compute_metrics(
                transformers.EvalPrediction(**tensors), compute_result=True
            )
        else:
            metrics = trainer.compute_metrics(transformers.EvalPrediction(**columns))
        return dict(denumpify_detensorize(metrics))


def by_example(part: Microbatch, values: torch.Tensor, *, per_token: bool) -> list[torch.Tensor]:
    """Each entry's slots of `values` if it has the shape of the rows, or else its whole row."""
    entries = part.entries
    if per_token and values.ndim > 1 and part.width is not None:
        sizes = [entry.slots.stop - entry.slots.start for entry in entries if entry.slots]
        if values.shape[:2] == (1, sum(sizes)):  # all tokens in one row, without padding
            return list(torch.split(values[0], sizes))
        if values.shape[1] == part.width:
            return [values[entry.row, entry.slots] for entry in entries]
    if len({entry.row for entry in entries if entry.row < len(values)}) < len(entries):
        raise ValueError(
            f"An output of shape {tuple(values.shape)} cannot be divided among the {len(entries)} "
            "examples of its batch. Plan with bucket, or leave it out with ignore_keys."
        )
    return [values[entry.row] for entry in entries]


def _untupled(arrays: tuple[Any, ...]) -> Any:
    return arrays if len(arrays) > 1 else next(iter(arrays), None)


def _stacked(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    shape = np.max([array.shape for array in arrays], axis=0).astype(int)
    stacked = np.full((len(arrays), *shape), np.array(IGNORED).astype(arrays[0].dtype))
    for number, array in enumerate(arrays):
        stacked[number, ...][tuple(slice(size) for size in array.shape)] = array
    return stacked
