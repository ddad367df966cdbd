# moe-128m for one H100: in bf16, compiled, and with the whole batch as one micro-batch.
model:
  family: moe
  width: 512
  layers: 16
  experts: 4
  expert_width: 512
  kv_rank: 256
  plain_head_size: 64
  rotary_head_size: 32
  value_head_size: 64
  rotation_steps: 5000
data: {tokenizer: bpe, vocab_size: 32768, seq_len: 512}
train:
  steps: 100000
  batch_size: 16
  micro_batch_size: 16
  compile: auto
  log_every: 100
  eval_every: 1000
  eval_rows: 800
  checkpoint_every: 5000
optim: {name: adamw, lr: 0.00003, schedule: cosine, warmup: 1000, warmup_from_zero: true, final_lr_scale: 0}
