system: system.yaml
method: Metropolis sweeps with Wolff clusters, and log Z from an integral over the hopping parameter
values:  # [value, standard error]
  abs_magnetization: [0.122257, 0.00053]
  binder: [0.254746, 0.0029]
  action_density: [-0.090986, 0.00022]
  log_z: [1619.405004, 0.24]
  magnetization_squared: [0.021497, 0.00016]
  magnetization: [0, 0]
  delta_f.minus: [0, 0]
