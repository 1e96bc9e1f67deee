import numpy as np

import agnoload as ag

LENGTHS = np.random.default_rng(0).integers(4, 65, 120)
SOURCE = [{"tokens": np.arange(length) % 32} for length in LENGTHS]


def bucketed(shard=(0, 1), **options):
    plan = ag.bucket(LENGTHS, **{"max_tokens": 512, "max_shapes": 3, **options})
    return ag.Batches(SOURCE, plan, shard=shard)
