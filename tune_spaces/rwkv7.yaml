# Searches the learning rate and the head size, with early stopping.
recipe: rwkv7-tiny
metric: val/loss
settings: {data.vocab_size: 1024, data.seq_len: 64, train.steps: 100, train.eval_every: 10, cluster.workers: 0}
search:
  optim.lr: {log_uniform: [0.2, 5], times_recipe: true}
  model.head_size: {choice: [16, 32, 64]}
sweep: {trials: 8, early_stopping: true}
