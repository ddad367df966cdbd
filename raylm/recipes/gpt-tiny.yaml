# A modern GPT that learns on two cores in about a minute.
model: {family: gpt, style: modern, width: 128, layers: 3, heads: 4}
data: {path: builtin, tokenizer: bpe, vocab_size: 2048, seq_len: 128}
train: {steps: 400, batch_size: 16, eval_every: 100, eval_rows: 128, sample_every: 2, sample_prompt: ""}
optim:
  name: muon
  lr: 0.004
  embedding_lr_scale: 30
  weight_decay: 0
  momentum: 0.85
  schedule: wsd
  warmup: 0
  decay: 0.6
  final_lr_scale: 0
