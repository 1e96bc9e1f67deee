"""Small runs that each adapter of a release stopped part way.

Both the tests and `write_goldens.py` import this file, so it must run under the releases too.
"""

import hashlib
from pathlib import Path

import numpy as np

import agnoload as ag

KINDS = ["plain", "mixture"]
"""The runs of the first release, from lists."""
STORED = "4c63ed1/run"
"""The run of the second release: a mixture of stores with loss masks, which has been changed."""
START, STOP = 2, 5
"""Loaders with a `start_step` began at `START`. All were saved with `STOP` as the next step."""

_LENGTHS = {
    "web": np.arange(90) * 7 % 15 + 1,
    "code": np.arange(40) * 5 % 16 + 1,
    "chat": np.arange(9) % 4 + 2,
}
_KEYS = ["step", "example_ids", "tokens", "tokens_segment_ids", "tokens_positions"]


def batches(kind):
    """As the program builds them at every start, under whichever release it runs."""
    sources = {
        name: [{"tokens": (np.arange(n, dtype=np.int32) + k) % 29 + 1} for k, n in enumerate(sizes)]
        for name, sizes in _LENGTHS.items()
    }
    options = {"max_tokens": 96, "max_shapes": 3, "row_multiple": 2, "seed": 4, "num_steps": 16}
    if kind == STORED:
        files = Path(__file__).parent / "golden/4c63ed1/files"
        stores = {
            "web": ag.open_source(files / "answers-sharded"),
            "chat": ag.open_source(files / "answers", eos=2),
        }
        plan = ag.bucket(ag.mix({name: s.lengths for name, s in stores.items()}), **options)
        return ag.Batches(stores, plan.remix(at_step=1, weights=[1, 3]).skip(at_step=3, steps=2))
    if kind == "plain":
        return ag.Batches(sources["web"], ag.bucket(_LENGTHS["web"], **options))
    return ag.Batches(sources, ag.bucket(ag.mix(_LENGTHS, weights=[3, 2, 2]), **options))


def marks(stream, keys=_KEYS):
    """A short hash for each batch of any framework."""
    listed = (repr([np.asarray(batch[key]).tolist() for key in keys]) for batch in stream)
    return [hashlib.sha256(text.encode()).hexdigest()[:8] for text in listed]


def torch_loader(kind):
    from agnoload.adapters.torch import loader

    return loader(batches(kind), START)


def torchdata_loader(kind):
    from agnoload.adapters.torchdata import loader

    return loader(batches(kind), START)


def grain_loader(kind):
    from agnoload.adapters.grain import loader

    return iter(loader(batches(kind), START))


def grain_dataset(kind):
    from agnoload.adapters.grain import dataset

    return iter(dataset(batches(kind))[START:].map(dict).to_iter_dataset())


def grain_processes(kind):
    import grain
    from absl import flags

    from agnoload.adapters.grain import loader

    flags.FLAGS.mark_as_parsed()
    options = grain.MultiprocessingOptions(num_workers=2)
    return iter(loader(batches(kind), START).mp_prefetch(options))


def jax_loader(kind):
    import jax

    from agnoload.adapters.jax import loader

    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    return loader(batches(kind), START, sharding=jax.NamedSharding(mesh, jax.P("data")))


def tf_iterator(kind):
    from agnoload.adapters.tf import loader

    return iter(loader(batches(kind), START))


TORCH_LOADERS = {"torch": torch_loader, "torchdata": torchdata_loader}
GRAIN_ITERATORS = {
    "grain": grain_loader,
    "grain dataset": grain_dataset,
    "grain mp_prefetch": grain_processes,
}


def trainer(kind, folder, **arguments):
    """A `Trainer` of a tiny model, and the list to which it adds the inputs that it trains on."""
    from agnoload.adapters.transformers import Trainer

    return _recording([Trainer], folder, arguments, train_dataset=batches(kind))


def mixin_trainer(kind, folder, **arguments):
    """The same with `TokenBudgetMixin`, over two epochs of one source's examples."""
    import transformers

    from agnoload.adapters.transformers import TokenBudgetMixin

    examples = [example["tokens"].tolist() for example in batches(kind).source["web"]]
    return _recording(
        [TokenBudgetMixin, transformers.Trainer],
        folder,
        {"num_train_epochs": 2, **arguments},
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in examples],
        data_collator=_padded,
        max_tokens=32,
    )


def _padded(examples):
    import torch

    def column(name, fill):
        rows = [torch.tensor(example[name]) for example in examples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)

    ids = column("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": column("labels", -100)}


def _recording(bases, folder, arguments, **options):
    import transformers

    seen = []

    class Recording(*bases):
        def training_step(self, model, inputs, *args, **options):
            seen.append({"input_ids": inputs["input_ids"]})
            return super().training_step(model, inputs, *args, **options)

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    settings = transformers.TrainingArguments(
        str(folder), gradient_accumulation_steps=2, **{"num_train_epochs": 1, **quiet, **arguments}
    )
    model = transformers.LlamaForCausalLM(config)
    return Recording(model=model, args=settings, **options), seen
