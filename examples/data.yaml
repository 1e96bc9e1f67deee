# A small pre-training run for MaxText, torchtitan or `agnoload plan`: 12 steps of 8 rows, each with
# 64 inputs and 64 targets. The paths are stores, as `agnoload prepare` writes them.
sources:
  web: {path: data/web, weight: 3}
  code: {path: data/code, weight: 1}
plan: {planner: chunk, max_tokens: 520, row_length: 65, overlap: 1, num_steps: 12}
changes:
  - remix: {at_step: 8, weights: {web: 1, code: 1}}
