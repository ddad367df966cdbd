# Searches the learning rate and Muon's momentum with Optuna and early stopping.
recipe: gpt-tiny
metric: val/loss
settings: {model.width: 64, model.layers: 2, data.seq_len: 64, train.steps: 150, train.eval_every: 15, cluster.workers: 0}
search:
  optim.lr: {log_uniform: [0.1, 5], times_recipe: true}
  optim.momentum: {uniform: [0.7, 0.97]}
sweep: {method: optuna, trials: 10, early_stopping: true}
