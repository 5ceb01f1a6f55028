system: system.yaml
method: Metropolis sweeps with Wolff clusters, and log Z from an integral over the hopping parameter
values:  # [value, standard error]
  abs_magnetization: [0.142158, 0.00011]
  binder: [0.209108, 0.00072]
  action_density: [0.098758, 0.000086]
  log_z: [15.986165, 0.0031]
  magnetization_squared: [0.029601, 0.000042]
  magnetization: [0, 0]
  delta_f.minus: [0, 0]
