# A modern GPT of 7B parameters, trained with Muon on 20 tokens per parameter.
# It is sharded, and is set up for eight or more H100s.
model: {family: gpt, style: modern, width: 4096, layers: 32, heads: 32, logit_cap: 15, vocab_multiple: 64}
data: {tokenizer: openai-community/gpt2, vocab_size: 50257, seq_len: 2048, validation_fraction: 0.001}
train:
  tokens: 140000000000
  batch_size: 1024
  micro_batch_size: 2
  parallel: fsdp
  compile: true
  eval_every: 500
optim:
  name: muon
  lr: 0.002
  embedding_lr_scale: 50
  weight_decay: 0
  betas: [0.8, 0.95]
  momentum: 0.95
  schedule: wsd
  warmup: 400
  decay: 0.4
  final_lr_scale: 0
