"""The smallest model whose weights show a wrong batch or a wrong loss denominator."""

import torch

from agnoload.views import next_tokens
from tests.trainers.ranks import VOCABULARY, weights


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 8), torch.nn.Linear(8, VOCABULARY))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9, foreach=False)


def loss_share(model, batch):
    view = next_tokens(batch)
    logits = model(view.inputs).transpose(1, 2)
    return view.loss(
        torch.nn.functional.cross_entropy(logits, view.targets.long(), reduction="none")
    )


def reference_weights(batches):
    """After plain training on whole steps, in one process and with no loader."""
    model = make_model()
    optimizer = make_optimizer(model)
    for batch in batches:
        optimizer.zero_grad()
        loss_share(model, {k: torch.from_numpy(v) for k, v in batch.items()}).backward()
        optimizer.step()
    return weights(model)
