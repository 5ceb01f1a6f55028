system: system.yaml
method: Metropolis sweeps with Wolff clusters, and log Z from an integral over the hopping parameter
values:  # [value, standard error]
  abs_magnetization: [0.136814, 0.00017]
  binder: [0.224394, 0.0008]
  action_density: [0.036492, 0.000096]
  log_z: [62.317498, 0.0092]
  magnetization_squared: [0.02725, 0.00006]
  magnetization: [0, 0]
  delta_f.minus: [0, 0]
