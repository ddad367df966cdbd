# A small modern GPT with the parts that make it learn most from each token. It cannot be exported.
# It trains in a few minutes on two cores. docs/performance.md compares it with the plain modern style.
model:
  family: gpt
  style: modern
  width: 128
  layers: 4
  heads: 2
  value_embeddings: true
  residual_weights: true
  token_shift: true
  bigram_rows: 32768
data: {path: builtin, tokenizer: bpe, vocab_size: 4096, seq_len: 128}
train: {steps: 400, batch_size: 16, eval_every: 200, eval_rows: 256, sample_every: 2, sample_prompt: ""}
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
