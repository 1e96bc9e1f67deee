"""Train a small translation model in JAX: TFDS -> tokeniser -> plan -> Grain -> JAX.

    python examples/tfds_to_jax.py

It needs the extras tfds, text, grain and jax, and downloads nothing: it builds a TFDS data set
that spells numbers out in English and in German, and trains a tokeniser on it.
"""

import argparse
import hashlib
import random
import tempfile

import jax
import jax.numpy as jnp
import tensorflow_datasets as tfds
import tokenizers

import agnoload as ag
from agnoload.adapters.grain import loader as grain_loader
from agnoload.adapters.jax import loader

DIGITS = {
    "en": ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"],
    "de": ["null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"],
}


class SpelledNumbers(tfds.core.GeneratorBasedBuilder):
    """Stands in for your data set."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Translation(list(DIGITS))})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        dice = random.Random(0)
        for key in range(500):
            digits = dice.choices(range(10), k=dice.randint(1, 30))
            text = {name: " ".join(words[d] for d in digits) for name, words in DIGITS.items()}
            yield key, {"text": text}


def train_tokeniser(texts):
    tokeniser = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    tokeniser.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["<pad>", "<unk>"])
    tokeniser.train_from_iterator(texts, trainer)
    return tokeniser


@jax.jit
def train_step(table, batch):
    """Learn to translate word for word. This is compiled once for each of the plan's shapes."""

    def loss_of(table):
        log_probabilities = jax.nn.log_softmax(table[batch["inputs"]])
        scores = jnp.take_along_axis(log_probabilities, batch["targets"][..., None], axis=-1)
        real = batch["targets_segment_ids"] > 0
        return -(scores[..., 0] * real).sum() / batch["targets_num_tokens"]

    loss, gradient = jax.value_and_grad(loss_of)(table)
    return table - 10 * gradient, loss


def main(data_dir):
    builder = SpelledNumbers(data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    data = builder.as_data_source(split="train")

    tokeniser = train_tokeniser(text.decode() for e in data for text in e["text"].values())
    encoder = tokeniser.compile() if hasattr(tokeniser, "compile") else tokeniser
    source = ag.open_source(
        data,
        features={"inputs": "text/en", "targets": "text/de"},
        transform=lambda pair: {k: encoder.encode(text.decode()).ids for k, text in pair.items()},
        # With a key the lengths are measured only once. This one changes with the tokeniser.
        cache_key=hashlib.sha256(tokeniser.to_str().encode()).hexdigest(),
    )
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    plan = ag.bucket(
        source.lengths, max_tokens=1024, max_shapes=3, row_multiple=mesh.size, num_epochs=3
    )
    print(f"{len(source)} examples, {len(plan)} steps, {len(plan.shapes)} shapes")

    by_row, replicated = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P()))
    table = jnp.zeros((tokeniser.get_vocab_size(),) * 2, device=replicated)
    steps = loader(ag.Batches(source, plan), sharding=by_row, pipeline=grain_loader)
    for step, batch in enumerate(steps):
        table, loss = train_step(table, batch)
        if step % 10 == 0 or step == len(plan) - 1:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="where to keep the data set (default: nowhere)")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().data_dir or scratch)
