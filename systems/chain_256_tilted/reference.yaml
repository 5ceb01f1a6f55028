system: system.yaml
method: transfer matrix on a grid
values:  # [value, standard error]
  log_z: [-586.979146, 0.00001]
  magnetization: [-0.71338, 0.00001]
  abs_magnetization: [0.779842, 0.00001]
  magnetization_squared: [0.611621, 0.00001]
  delta_f.minus: [-3.093694, 0.00001]
