# A recurrent RWKV-7, for text or speech tokens. It trains in about a minute on two cores.
model: {family: rwkv7, width: 64, layers: 2, head_size: 32}
data: {path: builtin, tokenizer: bpe, vocab_size: 2048, seq_len: 128}
train: {steps: 300, batch_size: 16, max_skips: 10, eval_every: 50, eval_rows: 128, sample_prompt: ""}
optim: {name: adamw, lr: 0.005, warmup: 10}
