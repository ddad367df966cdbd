# The llama baseline of epfml/llm-baselines: 124M parameters, 1.6B tokens of SlimPajama-6B.
# It is set up for A100s.
model: {family: gpt, style: llama, width: 768, layers: 12, heads: 12, vocab_multiple: 64}
data: {tokenizer: openai-community/gpt2, vocab_size: 50257, seq_len: 512, validation_fraction: 0.0005}
train: {steps: 25000, batch_size: 128, micro_batch_size: 32, compile: auto, eval_every: 200, eval_rows: 768}
optim: {name: adamw, lr: 0.001, weight_decay: 0.1, schedule: one-cycle, warmup: 0.05, clip: 0}
