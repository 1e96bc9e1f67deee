"""JSON records that hold token ids, durations, or anything that a transform makes tokens of."""
