model:
  family: srcn
  columns: 4
  neurons: 4
  partners: 2
  substeps: 3
  width: 4
  mlp_width: 8
  window: 8
data:
  path: /tmp/samples/dataset
  validation_path: null
  test_path: null
  mixture: {}
  validation_fraction: 0.2
  test_fraction: 0.0
  field: text
  encoding: null
  separator: null
  bad_records: stop
  min_length: 0
  deduplicate: false
  max_tokens: null
  tokenizer: char
  vocab_size: null
  tokenizer_sample: 32000000
  seq_len: 16
  stride: null
  seed: 1337
  shuffle_shards: null
  cache_dir: /tmp/samples/cache
train:
  steps: 6
  tokens: null
  epochs: null
  batch_size: 4
  micro_batch_size: null
  seed: 0
  precision: fp64
  compile: false
  recompute: false
  parallel: ddp
  max_skips: 0
  log_every: 1
  eval_every: 2
  eval_rows: 512
  eval_at_start: false
  sample_every: 0
  sample_prompt: Once upon a time
  checkpoint_every: 10m
  keep_checkpoints: 1
  init_from: null
  resume_from: null
optim:
  name: adamw
  lr: 0.01
  embedding_lr_scale: 1.0
  muon_lr_scale: 5.0
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  momentum: 0.9
  schedule: cosine
  warmup: 0.0
  warmup_from_zero: false
  decay: 0.2
  final_lr_scale: 0.1
  clip: 1.0
cluster:
  workers: 0
  device: auto
  gpus_per_worker: 1.0
  threads: null
  address: null
  autoscales: false
  max_failures: 3
  timeout: 30m
wandb:
  project: null
  name: null
  entity: null
  group: null
