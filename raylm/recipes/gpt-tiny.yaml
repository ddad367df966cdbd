# A modern GPT that learns on two cores in about a minute.
model: {family: gpt, style: modern, width: 96, layers: 2, heads: 2}
data: {path: builtin, tokenizer: bpe, vocab_size: 2048, seq_len: 64}
train: {steps: 800, batch_size: 16, eval_every: 200, eval_rows: 256, sample_every: 2, sample_prompt: ""}
optim:
  name: muon
  lr: 0.005
  muon_lr_scale: 4
  embedding_lr_scale: 40
  weight_decay: 0
  betas: [0.85, 0.99]
  momentum: 0.85
  schedule: wsd
  warmup: 0
  decay: 0.5
  final_lr_scale: 0
