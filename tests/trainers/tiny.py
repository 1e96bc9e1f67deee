"""Tiny `transformers` models and trainers, and losses worked out with nothing of agnoload."""

import numpy as np
import peft
import torch
import transformers
from torch.nn.functional import cross_entropy

from agnoload.adapters.transformers import Trainer
from tests.trainers.ranks import LENGTHS, SOURCE, VOCABULARY

RATE = 0.2
_SIZES = {
    16: "hidden_size intermediate_size d_model n_embd d_ff ffn_dim decoder_ffn_dim n_inner "
    "encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size word_embed_proj_dim "
    "ffn_hidden_size attention_hidden_size",
    8: "head_dim d_kv",
    4: "num_experts num_local_experts rotary_dim state_size",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads num_experts_per_tok "
    "decoder_attention_heads encoder_attention_heads attention_heads",
    1: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_decoder_layers bos_token_id",
    0: "pad_token_id",
    64: "max_position_embeddings n_positions max_seq_len context_length",
    VOCABULARY: "vocab_size",
    VOCABULARY - 1: "eos_token_id",
}


def model_of(name, **changes):
    """A model of this class, with one small layer and no dropout."""
    kind = getattr(transformers, name)
    known = kind.config_class().to_dict()
    options = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in known}
    options |= {k: 0.0 for k, v in known.items() if "drop" in k and isinstance(v, float)}
    options |= {"decoder_start_token_id": 0} if name.startswith("T5") else {}
    torch.manual_seed(0)
    return kind(kind.config_class(**{**options, **changes}))


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    """For plain gradient descent, on the CPU and in silence."""
    descent = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    quiet = {"disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    local = {"use_cpu": True, "dataloader_pin_memory": False, "max_grad_norm": 0}
    if torch.distributed.is_initialized():
        local["ddp_backend"] = "gloo"
    return kind(str(folder), **{"num_train_epochs": 1, **descent, **quiet, **local, **changes})


def trainer_of(folder, model, batches, *, parts=1, kind=Trainer, options=None, **changes):
    args = arguments(folder, gradient_accumulation_steps=parts, **changes)
    return kind(model=model, args=args, train_dataset=batches, **(options or {}))


def next_token_losses(model, example):
    tokens = torch.as_tensor(example["tokens"])
    return cross_entropy(model(input_ids=tokens[None]).logits[0, :-1], tokens[1:], reduction="none")


def descend(model, steps, losses, source=SOURCE):
    """Trains on the mean of each step's losses, which are worked out one example at a time."""
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for ids in steps:
        optimizer.zero_grad()
        mean_loss(model, losses, [source[n] for n in ids]).backward()
        optimizer.step()
    return model


def mean_loss(model, losses, examples):
    return torch.cat([losses(model, example).flatten() for example in examples]).mean()


PAIRS = [{"inputs": e["tokens"], "targets": e["tokens"][: 1 + n % 5]} for n, e in enumerate(SOURCE)]
PAIR_LENGTHS = {"inputs": LENGTHS, "targets": np.array([len(pair["targets"]) for pair in PAIRS])}


def target_losses(model, pair):
    inputs, targets = (torch.as_tensor(pair[key])[None] for key in ("inputs", "targets"))
    logits = model(input_ids=inputs, labels=targets).logits
    return cross_entropy(logits[0], targets[0], reduction="none")
