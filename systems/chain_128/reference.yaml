system: system.yaml
method: transfer matrix on a grid
values:  # [value, standard error]
  log_z: [-261.37708, 0.00001]
  magnetization: [0, 0]
  abs_magnetization: [0.777262, 0.00001]
  magnetization_squared: [0.607697, 0.00001]
  delta_f.minus: [0, 0]
