system: system.yaml
method: transfer matrix on a grid
values:  # [value, standard error]
  log_z: [-119.870214, 0.00001]
  magnetization: [0, 0]
  abs_magnetization: [0.784883, 0.00001]
  magnetization_squared: [0.61962, 0.00001]
  delta_f.minus: [0, 0]
