# The training masks. Every trial is scored on the same validation masks.
recipe: denoiser-tiny
metric: val/loss
settings: {model.layers: 2, train.batch_size: 16, train.steps: 200, train.eval_every: 50, cluster.workers: 0}
search:
  model.mask_rate_min: {uniform: [0.02, 0.3]}
  model.mask_rate_max: {uniform: [0.5, 1.0]}
  model.suffix_share: {grid: [0, 0.25, 0.5]}
sweep: {trials: 6}
