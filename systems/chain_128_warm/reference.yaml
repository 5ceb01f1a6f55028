system: system.yaml
method: A transfer matrix, by scripts/exact_lattices.py
values:  # [value, standard error]
  log_z: [-113.549987, 0]
  delta_f.minus: [0, 0]
  magnetization: [0, 0]
  abs_magnetization: [0.838572, 0]
  magnetization_squared: [0.731053, 0]
  susceptibility: [3.564927, 0]
  binder: [0.642861, 0]
