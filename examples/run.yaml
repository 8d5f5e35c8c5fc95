# The run of docs/runs.md. Paths start from this file's folder.
sources:
  web: ../out/web
  code: ../out/code
stages:
  - {tokens: 1M, seq_len: 4096, global_batch_size: 8, weights: {web: 0.8, code: 0.2}}
  - {tokens: 12M, global_batch_size: 32}
  - {tokens: 4M, seq_len: 32768, global_batch_size: 4, weights: {web: 0.5, code: 0.5}}
seed: 0
max_repeats: {web: 1, code: 4}
