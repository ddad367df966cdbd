candidates:
  small: recipe.yaml
compare:
  flops: 20000000.0
  lr_extensions: 0
  lr_trials: 1
  seeds: 1
