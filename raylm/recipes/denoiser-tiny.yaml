# A masked denoiser that fills gaps; about a minute on two cores.
model: {family: denoiser, width: 64, layers: 3, heads: 2}
data: {path: builtin, tokenizer: bpe, vocab_size: 1024, seq_len: 48, test_fraction: 0.02}
train: {steps: 600, batch_size: 32, eval_every: 150, eval_rows: 128, eval_at_start: true, sample_prompt: ""}
optim: {name: muon, lr: 0.004, muon_lr_scale: 2.5, weight_decay: 0.01, schedule: wsd, warmup: 20, decay: 0.5}
