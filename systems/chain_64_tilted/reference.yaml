system: system.yaml
method: transfer matrix on a grid
values:  # [value, standard error]
  log_z: [-118.944109, 0.00001]
  magnetization: [-0.726784, 0.00001]
  abs_magnetization: [0.791344, 0.00001]
  magnetization_squared: [0.62972, 0.00001]
  delta_f.minus: [-3.139393, 0.00001]
