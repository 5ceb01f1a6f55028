system: system.yaml
method: transfer matrix on a grid
values:  # [value, standard error]
  log_z: [-2988.258887, 0.00001]
  magnetization: [0, 0]
  abs_magnetization: [0.770608, 0.00001]
  magnetization_squared: [0.59738, 0.00001]
  delta_f.minus: [0, 0]
