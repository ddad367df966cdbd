# A modern GPT of 350M parameters, trained with Muon on 20 tokens per parameter.
# It is set up for H100s, and fits an L40S too.
model: {family: gpt, style: modern, width: 1024, layers: 20, heads: 8, logit_cap: 15, vocab_multiple: 64}
data: {tokenizer: openai-community/gpt2, vocab_size: 50257, seq_len: 1024, validation_fraction: 0.001}
train: {tokens: 7000000000, batch_size: 512, micro_batch_size: 16, compile: true, eval_every: 250}
optim:
  name: muon
  lr: 0.004
  embedding_lr_scale: 50
  weight_decay: 0
  betas: [0.8, 0.95]
  momentum: 0.95
  schedule: wsd
  warmup: 40
  decay: 0.4
  final_lr_scale: 0
