# A character-level GPT with a context of 64 that reaches nanoGPT's loss on Tiny Shakespeare in seconds.
model:
  family: gpt
  style: modern
  width: 64
  layers: 2
  heads: 2
  kv_heads: 1
  mlp_width: 128
  bias: true
  rope_base: 50
data: {tokenizer: char, seq_len: 64}
train: {steps: 290, batch_size: 16, eval_every: 0, eval_rows: 2048, sample_prompt: ""}
optim:
  name: muon
  lr: 0.009
  muon_lr_scale: 4
  embedding_lr_scale: 40
  weight_decay: 0
  betas: [0.85, 0.99]
  momentum: 0.85
  schedule: wsd
  warmup: 0
  decay: 0.5
  final_lr_scale: 0.03
  clip: 0
