# A masked denoiser that fills gaps. It trains in about a minute on two cores.
# The loss stays at the unigram baseline until the model learns to attend to neighbouring tokens.
# Short sequences and low mask rates make that happen sooner.
model: {family: denoiser, width: 64, layers: 2, heads: 4, mask_rate_max: 0.6, suffix_share: 0.1}
data: {path: builtin, tokenizer: bpe, vocab_size: 1024, seq_len: 24, test_fraction: 0.02}
train: {steps: 1200, batch_size: 32, eval_every: 200, eval_rows: 256, eval_at_start: true, sample_prompt: ""}
optim: {name: muon, lr: 0.002, muon_lr_scale: 5, weight_decay: 0.01, schedule: wsd, warmup: 20, decay: 0.5}
