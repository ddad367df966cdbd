# The defaults of sensen02/SNN: 396M parameters, on Chinese characters.
# It is set up for a GPU with 24 GB, such as an RTX 4090.
model: {family: srcn}
data:
  tokenizer: char
  # The size of the original's alphabet. Only `raylm plan` uses it, until a corpus has been prepared.
  vocab_size: 8455
  seq_len: 511
train:
  epochs: 20
  batch_size: 64
  compile: auto
  recompute: true
  max_skips: 20
  log_every: 1
  checkpoint_every: 30m
optim: {name: adamw, lr: 0.0003, betas: [0.9, 0.999], weight_decay: 0.0001, schedule: constant, warmup: 0, clip: 0.3}
