data:
  path: corpus.jsonl
  seq_len: 16
  tokenizer: byte
  validation_fraction: 0.1
model:
  family: gpt
  heads: 2
  layers: 1
  width: 16
train:
  batch_size: 5
