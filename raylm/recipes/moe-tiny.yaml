# A mixture of four experts that train one at a time, with latent attention. It trains in about a minute on two cores.
model:
  family: moe
  width: 96
  layers: 3
  dense_layers: 1
  heads: 3
  mlp_width: 256
  experts: 4
  expert_width: 96
  kv_rank: 48
  plain_head_size: 16
  rotary_head_size: 16
  value_head_size: 32
  rotation_steps: 25
data: {path: builtin, tokenizer: bpe, vocab_size: 2048, seq_len: 64}
train: {steps: 500, batch_size: 16, eval_every: 100, eval_rows: 128, sample_prompt: ""}
optim: {name: adamw, lr: 0.005, warmup: 20}
