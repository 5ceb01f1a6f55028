system: system.yaml
method: Metropolis sweeps with Wolff clusters, and log Z from an integral over the hopping parameter
values:  # [value, standard error]
  abs_magnetization: [0.103816, 0.00011]
  binder: [0.002752, 0.0017]
  action_density: [0.477343, 0.0001]
  log_z: [80.102826, 0.0038]
  magnetization_squared: [0.016913, 0.000034]
  magnetization: [0, 0]
  delta_f.minus: [0, 0]
