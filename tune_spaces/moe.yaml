# Searches the period of the expert rotation and the coefficient of the load-balancing loss.
recipe: moe-tiny
metric: val/loss
settings: {model.width: 48, model.layers: 2, data.vocab_size: 1024, train.steps: 200, cluster.workers: 0}
search:
  model.rotation_steps: {grid: [0, 0.4, 2], times_recipe: true}
  model.balance_weight: {grid: [0.001, 0.1]}
# Early stopping would stop the trials with a long period before all their experts had trained.
sweep: {early_stopping: false}
