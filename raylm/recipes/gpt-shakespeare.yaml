# Characters, a context of 64, and nanoGPT's loss on Tiny Shakespeare in seconds.
model: {family: gpt, style: modern, width: 64, layers: 2, heads: 2, mlp_width: 192}
data: {tokenizer: char, seq_len: 64}
train: {steps: 300, batch_size: 16, eval_every: 0, eval_rows: 2048, sample_prompt: ""}
optim:
  name: muon
  lr: 0.006
  embedding_lr_scale: 30
  weight_decay: 0
  betas: [0.8, 0.95]
  momentum: 0.85
  schedule: wsd
  warmup: 0
  decay: 0.6
  final_lr_scale: 0
  clip: 0
