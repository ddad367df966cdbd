# Searches the network's shape: the numbers of columns (C), neurons in a column (M) and partners (K).
recipe: srcn-tiny
metric: val/loss
settings: {train.steps: 40, train.eval_every: 20, data.validation_fraction: 0.02, cluster.workers: 0}
search:
  model.columns: {grid: [0.5, 1], times_recipe: true}
  model.neurons: {grid: [0.5, 1], times_recipe: true}
  model.partners: {grid: [0.5, 1], times_recipe: true}
