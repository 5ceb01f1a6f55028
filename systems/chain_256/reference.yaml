system: system.yaml
method: transfer matrix on a grid
values:  # [value, standard error]
  log_z: [-587.884285, 0.00001]
  magnetization: [0, 0]
  abs_magnetization: [0.773458, 0.00001]
  magnetization_squared: [0.601788, 0.00001]
  delta_f.minus: [0, 0]
