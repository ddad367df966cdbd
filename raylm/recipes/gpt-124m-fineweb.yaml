# gpt-124m on one pass over FineWeb-Edu's sample of 10B tokens, read from the hub. It is set up for H100s.
model: {family: gpt, style: modern, width: 768, layers: 12, heads: 6, tied: true, logit_cap: 15, vocab_multiple: 64}
data:
  path: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
  tokenizer: openai-community/gpt2
  vocab_size: 50257
  seq_len: 1024
  validation_fraction: 0.001
train: {epochs: 1, batch_size: 512, micro_batch_size: 32, compile: true, eval_every: 250}
optim:
  name: muon
  lr: 0.004
  weight_decay: 0
  betas: [0.8, 0.95]
  momentum: 0.95
  schedule: wsd
  warmup: 40
  decay: 0.4
  final_lr_scale: 0
