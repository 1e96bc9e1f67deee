"""Train a small Transformer with PyTorch's DistributedDataParallel, over gloo.

    python examples/train_torch.py                     # 2 processes on this machine
    python examples/train_torch.py train.en train.de --pack

Without files, it learns to write docstrings for the functions of Python's standard library.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from launching import launch
from parallel_text import BOS, is_shown, load, make_parser
from torch import nn
from torch.nn.functional import cross_entropy

import agnoload as ag
from agnoload import views
from agnoload.adapters.torch import loader

HEADS = 2


class Transformer(nn.Module):
    def __init__(self, vocab_size, width, max_length):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(max_length, width)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.encoder = nn.TransformerEncoderLayer(width, HEADS, 4 * width, **options)
        self.decoder = nn.TransformerDecoderLayer(width, HEADS, 4 * width, **options)
        self.encoder_norm = nn.LayerNorm(width)
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, batch, decoder_inputs):
        def blocked(mask):
            """torch.nn takes [rows * heads, queries, keys], True where attention is barred."""
            return ~mask.expand(-1, HEADS, -1, -1).flatten(0, 1)

        inputs = self.tokens(batch["inputs"]) + self.positions(batch["inputs_positions"])
        memory = self.encoder_norm(self.encoder(inputs, blocked(views.self_mask(batch, "inputs"))))
        x = self.tokens(decoder_inputs) + self.positions(batch["targets_positions"])
        causal = blocked(views.causal_mask(batch, "targets"))
        cross = blocked(views.cross_mask(batch, queries="targets", keys="inputs"))
        return self.output(self.decoder(x, memory, tgt_mask=causal, memory_mask=cross))


def train_step(model, optimizer, batch):
    """Update the model, and return the mean loss over all target tokens of the global step."""
    view = views.shift_right(batch, "targets", bos=BOS)
    logits = model(batch, view.inputs)
    losses = cross_entropy(logits.flatten(0, 1), view.targets.flatten().long(), reduction="none")
    share = view.loss(losses.view_as(view.weights))
    optimizer.zero_grad()
    # The ranks' shares add up to the mean, but DDP averages their gradients.
    (share * dist.get_world_size()).backward()
    optimizer.step()
    loss = share.detach()
    dist.all_reduce(loss)
    return loss.item()


def train(args):
    rank = dist.get_rank()
    source, plan = load(args)
    if rank == 0:
        print(f"{plan.report()}\n\n{dist.get_world_size()} processes", flush=True)
    torch.manual_seed(0)
    model = Transformer(args.vocab_size, args.width, args.max_length)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for batch in loader(ag.Batches(source, plan, shard=(rank, dist.get_world_size()))):
        loss, step = train_step(model, optimizer, batch), int(batch["step"])
        if rank == 0 and is_shown(step, plan):
            print(f"step {step}: loss {loss:.4f}", flush=True)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--init-method", help="where the processes meet, as a URL")
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    if (args.init_method is None) != (args.process_id is None):
        parser.error("pass --init-method and --process-id together")
    if args.init_method is None:
        with tempfile.TemporaryDirectory() as folder:
            launch(args.processes, f"--init-method={Path(folder, 'group').as_uri()}")
        return
    dist.init_process_group(
        "gloo", init_method=args.init_method, rank=args.process_id, world_size=args.processes
    )
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
