# The rotation period and the balance coefficient.
recipe: moe-tiny
metric: val/loss
settings: {model.width: 48, model.layers: 2, data.vocab_size: 1024, train.steps: 200, cluster.workers: 0}
search:
  model.rotation_steps: {grid: [0, 0.4, 2], times_recipe: true}
  model.balance_weight: {grid: [0.001, 0.1]}
# Early stopping would judge the long periods before all experts had a turn.
sweep: {early_stopping: false}
