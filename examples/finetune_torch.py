"""Train a Hugging Face causal language model on the answers to prompts, packed, without padding.

    python examples/finetune_torch.py chats.jsonl      # lines of {"prompt": ..., "answer": ...}
    python examples/finetune_torch.py gsm8k.jsonl --prompt-key question

The model is a small Llama with random weights and a tokeniser made on the spot, so nothing is
downloaded. For a pretrained one, replace `make_tokenizer` and `make_model`. Without a file, the
prompts are functions of Python's standard library and the answers their docstrings.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from parallel_text import is_shown, library_pairs, read_lines
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM

import agnoload as ag
from agnoload import views
from agnoload.adapters.torch import loader

END = "<end>"


def read_pairs(path, keys):
    pairs = []
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                record = json.loads(line)
                pairs.append(tuple(str(record[key]) for key in keys))
            except (ValueError, KeyError, TypeError):
                raise SystemExit(
                    f"Line {number} of {path} is not a JSON object with the keys {keys}. "
                    "Name other keys with --prompt-key and --answer-key."
                ) from None
    return pairs


def make_tokenizer(pairs, vocab_size):
    tokenizer = ByteLevelBPETokenizer()
    texts = (text for pair in pairs for text in pair)
    tokenizer.train_from_iterator(texts, vocab_size, special_tokens=[END], show_progress=False)
    return tokenizer


def make_model(vocab_size, width):
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    return LlamaForCausalLM(config)


def encode(tokenizer, prompt, answer):
    prompt = tokenizer.encode(prompt + "\n").ids
    answer = [*tokenizer.encode(answer).ids, tokenizer.token_to_id(END)]
    return {"tokens": prompt + answer, "is_answer": [0] * len(prompt) + [1] * len(answer)}


def make_batches(source, args, **options):
    plan = ag.pack(
        [len(example["tokens"]) for example in source],
        max_tokens=args.max_tokens,
        row_length=args.row_length,
        row_multiple=args.microbatches,
        too_long="truncate",
        **options,
    )
    counts = ag.count_loss_tokens(source, "is_answer")
    return ag.Batches(source, plan, loss_mask="is_answer", loss_counts=counts)


def model_inputs(batch, count):
    """For each microbatch. The model's losses on them add up to the mean over answer tokens."""
    parts = views.microbatches(batch, count)
    return [views.hf_padding_free(part, loss_mask="is_answer") for part in parts]


def train_step(model, optimizer, batch, microbatches):
    optimizer.zero_grad()
    total = 0.0
    for inputs in model_inputs(batch, microbatches):
        loss = model(**inputs).loss
        loss.backward()
        total += loss.item()
    optimizer.step()
    return total


@torch.no_grad()
def evaluate(model, batches, microbatches):
    """The mean loss of an answer token, over every example once."""
    losses, counts = [], []
    for batch in loader(batches):
        losses.append(sum(model(**part).loss.item() for part in model_inputs(batch, microbatches)))
        counts.append(int(batch["is_answer_num_next_tokens"]))
    return np.dot(losses, counts) / max(sum(counts), 1)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="JSON lines")
    add("--prompt-key", default="prompt")
    add("--answer-key", default="answer")
    add("--epochs", type=int, default=3)
    add("--max-tokens", type=int, default=4096, help="of a step")
    add("--row-length", type=int, default=512, help="longer examples are cut, and counted")
    add("--microbatches", type=int, default=8, help="into which a step is split")
    add("--vocab-size", type=int, default=2000)
    add("--width", type=int, default=64, help="of the model")
    args = parser.parse_args()

    keys = [args.prompt_key, args.answer_key]
    pairs = read_pairs(args.file, keys) if args.file else library_pairs()
    if len(pairs) < 2:
        raise SystemExit(f"{args.file} has {len(pairs)} examples. Training and testing need two.")
    seen, unseen = [pair for n, pair in enumerate(pairs) if n % 20], pairs[::20]
    tokenizer = make_tokenizer(seen, args.vocab_size)
    batches = make_batches([encode(tokenizer, *p) for p in seen], args, num_epochs=args.epochs)
    held_out = make_batches([encode(tokenizer, *p) for p in unseen], args, shuffle=False)
    print(batches.plan.report(), end="\n\n")

    torch.manual_seed(0)
    model = make_model(tokenizer.get_vocab_size(), args.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    print(f"held-out loss before: {evaluate(model, held_out, args.microbatches):.4f}")
    for batch in loader(batches):
        loss, step = train_step(model, optimizer, batch, args.microbatches), int(batch["step"])
        if is_shown(step, batches.plan):
            print(f"step {step}: loss {loss:.4f}", flush=True)
    print(f"held-out loss after: {evaluate(model, held_out, args.microbatches):.4f}")


if __name__ == "__main__":
    main()
