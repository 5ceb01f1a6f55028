system: system.yaml
method: Metropolis sweeps with Wolff clusters, and log Z from an integral over the hopping parameter
values:  # [value, standard error]
  abs_magnetization: [0.131274, 0.00032]
  binder: [0.248306, 0.0016]
  action_density: [-0.045077, 0.00017]
  log_z: [382.42296, 0.057]
  magnetization_squared: [0.024852, 0.00011]
  magnetization: [0, 0]
  delta_f.minus: [0, 0]
