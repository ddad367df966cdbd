# A modern GPT of 124M parameters, trained with Muon on 20 tokens per parameter.
# It is set up for H100s, and fits an L40S too.
model: {family: gpt, style: modern, width: 768, layers: 12, heads: 6, tied: true, logit_cap: 15, vocab_multiple: 64}
data: {tokenizer: openai-community/gpt2, vocab_size: 50257, seq_len: 1024, validation_fraction: 0.001}
train: {tokens: 2500000000, batch_size: 512, micro_batch_size: 32, compile: true, eval_every: 250}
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
