model: {family: gpt, style: llama, width: 16, layers: 1, heads: 2, mlp_width: 32}
data:
  mixture:
    chats: {path: chats.jsonl}
    pairs: {path: pairs.jsonl, prompt_field: q, field: a}
  tokenizer: char
  seq_len: 32
  validation_fraction: 0
  cache_dir: cache
train: {steps: 600, batch_size: 12, sample_every: 0}
optim: {lr: 0.01}
cluster: {workers: 0}
