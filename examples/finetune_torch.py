"""Train a Hugging Face causal language model on answers, packed, and compare with no packing.

    python examples/finetune_torch.py chats.jsonl --chat messages  # conversations
    python examples/finetune_torch.py chats.jsonl --chat messages --pretrained
    python examples/finetune_torch.py pairs.jsonl      # lines of {"prompt": ..., "answer": ...}
    python examples/finetune_torch.py gsm8k.jsonl --prompt-key question

Conversations go through the chat template of --model, whose tokeniser is downloaded. For prompts
and answers a tokeniser is made on the spot. Without --pretrained, the model is a small Llama with
random weights. Without a file, the prompts are functions of Python's standard library and the
answers their docstrings.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from parallel_text import is_shown, library_pairs, read_lines
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import agnoload as ag
from agnoload import views
from agnoload.adapters.model_check import check_model
from agnoload.adapters.torch import loader
from agnoload.preparing import Corpus, prepare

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


def is_chat(path, args):
    """Whether the file holds `messages`, and not the prompts that were asked for."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        line = file.readline()
    return '"messages"' in line and f'"{args.prompt_key}"' not in line


def chat_examples(args):
    """The conversations with the assistant's turns marked, and the size of their vocabulary."""
    corpus = Corpus(args.file, chat=args.chat or "messages", chat_template=args.chat_template)
    with tempfile.TemporaryDirectory() as folder:
        store = prepare(corpus, Path(folder, "store"), tokenizer=args.model, progress=False)
        examples = [
            {"tokens": np.array(each["tokens"]), "is_answer": np.array(each["loss_mask"])}
            for each in store
        ]
    return examples, max(int(example["tokens"].max()) for example in examples) + 1


def pair_examples(args):
    keys = [args.prompt_key, args.answer_key]
    pairs = read_pairs(args.file, keys) if args.file else library_pairs()
    tokenizer = make_tokenizer(split(pairs, args)[0], args.vocab_size)
    return [encode(tokenizer, *pair) for pair in pairs], tokenizer.get_vocab_size()


def split(examples, args):
    """Those to train on, and every twentieth to test on."""
    if len(examples) < 2:
        raise SystemExit(
            f"{args.file} has {len(examples)} examples. Training and testing need two."
        )
    return [example for n, example in enumerate(examples) if n % 20], examples[::20]


def make_batches(source, args, *, packed=True, **options):
    lengths = [len(example["tokens"]) for example in source]
    options |= {"max_tokens": args.max_tokens, "row_multiple": args.microbatches}
    if packed:
        plan = ag.pack(lengths, row_length=args.row_length, too_long="truncate", **options)
    else:
        plan = ag.bucket(lengths, max_length=args.row_length, too_long="truncate", **options)
    counts = ag.count_loss_tokens(source, "is_answer")
    return ag.Batches(source, plan, loss_mask="is_answer", loss_counts=counts)


def model_inputs(batch, count):
    """For each microbatch. The model's losses on them add up to the mean over answer tokens."""
    # With flash attention, packed batches take views.hf_padding_free.
    view = views.hf_packed if batch["example_ids"].ndim == 2 else views.hf_padded
    return [view(part) for part in views.microbatches(batch, count)]


def loss_share(model, batch):
    return model(**model_inputs(batch, 1)[0]).loss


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
    add("--chat", metavar="FIELD", help="that holds conversations; `messages` is found by itself")
    add("--chat-template", type=Path, help="a Jinja file, in place of the tokeniser's template")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for conversations")
    add("--pretrained", action="store_true", help="train that model, and not a small random one")
    add("--epochs", type=int, default=3)
    add("--max-tokens", type=int, default=4096, help="of a step")
    add("--row-length", type=int, default=512, help="longer examples are cut, and counted")
    add("--microbatches", type=int, default=8, help="into which a step is split")
    add("--vocab-size", type=int, default=2000)
    add("--width", type=int, default=64, help="of the model")
    args = parser.parse_args()

    chats = args.chat or (args.file and is_chat(args.file, args))
    if args.pretrained and not chats:
        parser.error("--pretrained needs conversations, which go through its own tokeniser.")
    examples, vocab_size = chat_examples(args) if chats else pair_examples(args)
    seen, unseen = split(examples, args)
    batches = make_batches(seen, args, num_epochs=args.epochs)
    held_out = make_batches(unseen, args, shuffle=False)
    print(batches.plan.report(), end="\n\n")

    torch.manual_seed(0)
    if args.pretrained:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    else:
        model = make_model(vocab_size, args.width)
    check_model(model, loss_share, batches)
    for name, packed in [("packed", True), ("unpacked", False)]:
        some = make_batches(seen[:100], args, packed=packed)
        print(f"training loss before, {name}: {evaluate(model, some, args.microbatches):.5f}")

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5 if args.pretrained else 3e-3)
    print(f"held-out loss before: {evaluate(model, held_out, args.microbatches):.4f}")
    for batch in loader(batches):
        loss, step = train_step(model, optimizer, batch, args.microbatches), int(batch["step"])
        if is_shown(step, batches.plan):
            print(f"step {step}: loss {loss:.4f}", flush=True)
    print(f"held-out loss after: {evaluate(model, held_out, args.microbatches):.4f}")


if __name__ == "__main__":
    main()
