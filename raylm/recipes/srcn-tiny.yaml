# A spiking network over characters. It trains in about a minute on two cores.
model: {family: srcn, columns: 8, neurons: 32, partners: 4, width: 64, mlp_width: 128}
data: {path: builtin, tokenizer: char, seq_len: 128}
train: {steps: 100, batch_size: 16, max_skips: 20, eval_every: 25, eval_rows: 64, sample_prompt: ""}
optim: {name: adamw, lr: 0.005, betas: [0.9, 0.999], weight_decay: 0.0001, schedule: wsd, warmup: 0, clip: 0.3}
