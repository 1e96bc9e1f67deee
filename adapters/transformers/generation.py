"""Generating for a microbatch, so that each prompt gets what it would get alone."""

from collections.abc import Mapping
from typing import Any

from agnoload.core.extras import needs_extra
from agnoload.core.fields import IGNORED

with needs_extra("transformers"):
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import Seq2SeqTrainer
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
    from transformers.integrations.fsdp import is_fsdp_managed_module

from agnoload.adapters.transformers.results import by_example
from agnoload.adapters.transformers.step_loss import COUNT, Microbatch, is_causal


def generation_options(args: Any, given: Mapping[str, Any]) -> dict[str, Any] | None:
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
    model: Any, inner: Any, part: Microbatch, options: dict[str, Any]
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
        unwanted = ("labels", "decoder_input_ids", "decoder_attention_mask", COUNT)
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


def _padded_left(prompts: list[torch.Tensor], device: Any) -> dict[str, torch.Tensor]:
    def padded(rows: list[torch.Tensor]) -> torch.Tensor:
        return pad_sequence([row.flip(0) for row in rows], batch_first=True).flip(1).to(device)

    tokens, mask = padded(prompts), padded([torch.ones_like(prompt) for prompt in prompts])
    # A repetition penalty reads the padding too, so it holds a token that the prompt has anyway.
    firsts = torch.stack([prompt[:1] for prompt in prompts]).to(device)
    return {"input_ids": torch.where(mask > 0, tokens, firsts), "attention_mask": mask}


def check_left_padding(model: Any) -> None:
    """Raise ValueError if padding on the left changes what a causal model predicts."""
    if not is_causal(model):
        return
    short, long = torch.tensor([1, 0, 1]), torch.tensor([0, 1] * 3)
    options = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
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
