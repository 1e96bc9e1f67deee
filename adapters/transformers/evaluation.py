"""The outputs of an evaluation, from the rows of all ranks to the order of the data set.

In generation, each prompt gets what it would get alone.
"""

from collections.abc import Mapping, Sequence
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
    from torch.nn.utils.rnn import pad_sequence
    from transformers import Seq2SeqTrainer
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
    from transformers.integrations.fsdp import is_fsdp_managed_module
    from transformers.trainer_utils import denumpify_detensorize

from agnoload.adapters.model_check.comparisons import Precision
from agnoload.adapters.model_check.torch_runs import on_trial
from agnoload.adapters.transformers.losses import Microbatch, is_causal, is_encoder_decoder


class Results:
    """Collects one rank's outputs, and in the end joins those of all ranks.

    Attributes:
        loss: this rank's summed loss.
        count: the labels or examples that it is summed over.
        predictions: after `finish`, an array with a row for each example, or a tuple of them.
            Rows are padded with -100, as `transformers` pads them.
        labels: the same for the labels.
    """

    def __init__(self, trainer: transformers.Trainer, num_examples: int) -> None:
        self._trainer, self._num_examples = trainer, num_examples
        self._pieces: dict[tuple[str, int], list[Piece]] = {}
        self.loss, self.count = 0.0, 0.0
        self.predictions: Any = None
        self.labels: Any = None

    def outputs_by_example(
        self, part: Microbatch, outputs: Any, ignore_keys: Sequence[str] | None, has_loss: bool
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
        is_aligned = not is_encoder_decoder(self._trainer.model)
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
        if values.shape[:2] == (1, sum(part.lengths)):  # all tokens in one row, without padding
            return list(torch.split(values[0], part.lengths))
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


def generation_options(
    args: transformers.TrainingArguments, given: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The arguments for `generate`, or None if neither the call nor `args` asks for generation."""
    if not given and not getattr(args, "predict_with_generate", False):
        return None
    options = {"num_beams": getattr(args, "generation_num_beams", None)}
    if "max_new_tokens" not in given:
        options["max_length"] = getattr(args, "generation_max_length", None)
    if (config := getattr(args, "generation_config", None)) is not None:
        options["generation_config"] = Seq2SeqTrainer.load_generation_config(config)
    return {key: value for key, value in {**options, **given}.items() if value is not None}


def generate(
    model: transformers.PreTrainedModel,
    inner: transformers.PreTrainedModel,
    part: Microbatch,
    options: dict[str, Any],
) -> list[torch.Tensor]:
    """Each entry's tokens, up to its end token. For a causal model, these are the new ones only.

    `inner` is the model without a wrapper of PEFT.
    """
    config = options.get("generation_config", model.generation_config)

    def setting(name: str) -> Any:
        return options.get(name, getattr(config, name, None))

    if (setting("num_return_sequences") or 1) > 1:
        raise ValueError(
            "num_return_sequences above 1 gives no row for each example. Leave it out."
        )
    options = {
        "synced_gpus": is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model),
        **options,
    }
    ends = torch.tensor(setting("eos_token_id") if setting("eos_token_id") is not None else [])
    if not is_causal(inner):
        unwanted = ("labels", "decoder_input_ids", "decoder_attention_mask")
        inputs = {key: value.to(model.device) for key, value in part.items() if key not in unwanted}
        rows = model.generate(**inputs, **options).cpu()
        # The decoder's first token may be the end token, as in BART.
        return [_until_end(rows[entry.row], ends, 1) for entry in part.entries]
    prompts = _prompts(part)
    sizes = [len(prompt) for prompt in prompts]
    limit = None if setting("max_new_tokens") else setting("max_length")
    if limit:
        # max_length counts the padding too, which would give short prompts fewer new tokens.
        options |= {"max_length": None, "max_new_tokens": max(limit - min(sizes), 1)}
    rows = model.generate(**_padded_left(prompts, model.device), **options).cpu()
    new = [
        row[max(sizes) :][: max(limit - size, 0) if limit else None]
        for row, size in zip(rows, sizes, strict=True)
    ]
    return [_until_end(tokens, ends, 0) for tokens in new[: len(part.entries)]]


def _prompts(part: Microbatch) -> list[torch.Tensor]:
    """Each example up to its last answer, if labels mark answers, and otherwise all of it."""
    if part.stands_in:
        return [part["input_ids"][0, :1]]
    is_shared = len({entry.row for entry in part.entries}) < len(part.entries)
    if not is_shared and "position_ids" in part:  # Another tool may have packed them.
        positions = by_example(part, part["position_ids"], per_token=True)
        is_shared = any((each[1:-1] == 0).any() for each in positions)
    if is_shared:
        raise ValueError(
            "Generation needs a row for each prompt, and these are packed. Use bucket."
        )
    examples = by_example(part, part["input_ids"], per_token=True)
    if "labels" not in part:
        return examples
    prompts = []
    for entry, tokens, labels in zip(
        part.entries, examples, by_example(part, part["labels"], per_token=True), strict=True
    ):
        is_answer = labels != IGNORED
        starts = (is_answer[1:] & ~is_answer[:-1]).nonzero().flatten() + 1
        # Without a mask every token but the first has a label.
        has_answer = len(starts) and (starts[-1] > 1 or entry.has_prompt)
        prompts.append(tokens[: starts[-1]] if has_answer else tokens)
    return prompts


def _padded_left(prompts: list[torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    def padded(rows: list[torch.Tensor]) -> torch.Tensor:
        return pad_sequence([row.flip(0) for row in rows], batch_first=True).flip(1).to(device)

    tokens, mask = padded(prompts), padded([torch.ones_like(prompt) for prompt in prompts])
    # A repetition penalty reads the padding too, so it holds a token that the prompt has anyway.
    firsts = torch.stack([prompt[:1] for prompt in prompts]).to(device)
    return {"input_ids": torch.where(mask > 0, tokens, firsts), "attention_mask": mask}


def check_left_padding(model: transformers.PreTrainedModel) -> None:
    """Raise ValueError if padding on the left changes what a causal model predicts."""
    if not is_causal(model):
        return
    short, long = torch.tensor([1, 0, 1]), torch.tensor([0, 1] * 3)
    options = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with on_trial(model, Precision()):
        alone, padded = (
            model.generate(**_padded_left(prompts, model.device), **options).logits[0][0].float()
            for prompts in ([short], [short, long])
        )
    if (alone - padded).nan_to_num(0).std() > 0.1 * alone.nan_to_num(0, 0, 0).std():
        raise ValueError(
            f"{type(model).__name__} predicts other tokens after padding on the left, so an "
            "output would depend on its batch. Generate for one prompt at a time, with "
            "model.generate, or pass check_model=False to accept that."
        )


def _until_end(tokens: torch.Tensor, ends: torch.Tensor, first: int) -> torch.Tensor:
    found = torch.isin(tokens[first:], ends.to(tokens.dtype)).nonzero()
    return tokens[: first + int(found[0]) + 1] if len(found) else tokens
