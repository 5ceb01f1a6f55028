system: system.yaml
method: Metropolis sweeps with Wolff clusters, and log Z from an integral over the hopping parameter
values:  # [value, standard error]
  abs_magnetization: [0.300684, 0.00071]
  binder: [0.465276, 0.0012]
  action_density: [-0.269972, 0.00025]
  log_z: [587.265672, 0.025]
  magnetization_squared: [0.112132, 0.00043]
  magnetization: [0, 0]
  delta_f.minus: [0, 0]
