system: system.yaml
method: transfer matrix on a grid
values:  # [value, standard error]
  log_z: [-14716.550055, 0.00001]
