# moe-full for one H100 (80 GB), with the whole batch as one micro-batch.
model: {family: moe}
data: {tokenizer: bpe, vocab_size: 102400, seq_len: 2048, stride: 512}
train:
  steps: 50000
  batch_size: 8
  micro_batch_size: 8
  compile: auto
  log_every: 100
  eval_every: 1000
  eval_rows: 1600
  checkpoint_every: 5000
optim: {name: adamw, lr: 0.0003, schedule: cosine, warmup: 1000, warmup_from_zero: true, final_lr_scale: 0}
