# Searches how training sequences are masked. Every trial is scored on the same validation masks.
recipe: denoiser-tiny
metric: val/loss
settings: {data.seq_len: 16, train.steps: 700, train.eval_every: 350, cluster.workers: 0}
search:
  model.mask_rate_min: {uniform: [0.02, 0.3]}
  model.mask_rate_max: {uniform: [0.5, 1.0]}
  model.suffix_share: {grid: [0, 0.25, 0.5]}
sweep: {trials: 6}
