system: system.yaml
method: Metropolis sweeps with Wolff clusters, and log Z from an integral over the hopping parameter
values:  # [value, standard error]
  abs_magnetization: [2.087473, 0.00041]
  binder: [0.663014, 0.000013]
  action_density: [-0.150009, 0.00013]
  log_z: [135.064673, 0.061]
  magnetization_squared: [4.369652, 0.0017]
  magnetization: [0, 0]
  delta_f.minus: [0, 0]
