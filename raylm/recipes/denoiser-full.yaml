# The defaults of OthmaneW37/DiffuThink: 13M parameters, on TinyStories.
# It is set up for one RTX 4090, on which the whole batch is one micro-batch.
model: {family: denoiser}
data:
  tokenizer: bpe
  vocab_size: 8189  # The model adds its pad, start and mask ids, which makes 8,192.
  seq_len: 192
  min_length: 100
  deduplicate: true
  validation_fraction: 0.01
  test_fraction: 0.01
train:
  steps: 6000
  batch_size: 32
  compile: auto
  seed: 42
  log_every: 25
  eval_every: 500
  eval_rows: 128
  eval_at_start: true
optim: {name: adamw, lr: 0.0006, schedule: cosine, warmup: 300}
