"""Train a small Transformer with Keras, on a tf.data data set.

    python examples/train_keras.py
    python examples/train_keras.py train.en train.de --pack

Without files, it learns to write docstrings for the functions of Python's standard library.
"""

import keras
import tensorflow as tf
from keras import layers
from parallel_text import BOS, is_shown, load, make_parser

import agnoload as ag
from agnoload.adapters.tf import loader


def for_keras(batch):
    """Keras's (x, y, sample_weight). The weights turn a summed loss into the mean over tokens."""
    source, target = batch["inputs_segment_ids"], batch["targets_segment_ids"]
    x = {key: batch[key] for key in ("inputs", "inputs_positions", "targets_positions")}
    x["shifted"] = tf.where(x["targets_positions"] > 0, tf.roll(batch["targets"], 1, 1), BOS)
    x["self_mask"] = source[:, :, None] == source[:, None, :]
    x["causal_mask"] = tf.linalg.band_part(target[:, :, None] == target[:, None, :], -1, 0)
    x["cross_mask"] = target[:, :, None] == source[:, None, :]
    weights = tf.cast(target > 0, tf.float32) / tf.cast(batch["targets_num_tokens"], tf.float32)
    return x, batch["targets"], weights


def make_model(specs, args):
    x = {
        key: keras.Input([None] * (spec.shape.rank - 1), dtype=spec.dtype.name, name=key)
        for key, spec in specs.items()
    }
    tokens = layers.Embedding(args.vocab_size, args.width)
    positions = layers.Embedding(args.max_length, args.width)

    def attend(queries, keys, mask):
        attended = layers.MultiHeadAttention(2, args.width // 2)(queries, keys, attention_mask=mask)
        return layers.LayerNormalization()(queries + attended)

    def feed_forward(h):
        hidden = layers.Dense(4 * args.width, "relu")(h)
        return layers.LayerNormalization()(h + layers.Dense(args.width)(hidden))

    memory = tokens(x["inputs"]) + positions(x["inputs_positions"])
    memory = feed_forward(attend(memory, memory, x["self_mask"]))
    h = tokens(x["shifted"]) + positions(x["targets_positions"])
    h = feed_forward(attend(attend(h, h, x["causal_mask"]), memory, x["cross_mask"]))
    return keras.Model(x, layers.Dense(args.vocab_size)(h))


def main():
    args = make_parser(__doc__).parse_args()
    source, plan = load(args)
    print(plan.report(), end="\n\n")
    dataset = loader(ag.Batches(source, plan)).map(for_keras)
    keras.utils.set_random_seed(0)
    model = make_model(dataset.element_spec[0], args)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum")
    model.compile(keras.optimizers.Adam(3e-3), loss)

    def show(step, logs):
        if is_shown(step, plan):
            print(f"step {step}: loss {logs['loss']:.4f}", flush=True)
        model.reset_metrics()  # or Keras reports the mean of all steps so far

    progress = keras.callbacks.LambdaCallback(on_train_batch_end=show)
    model.fit(dataset, shuffle=False, verbose=0, callbacks=[progress])


if __name__ == "__main__":
    main()
