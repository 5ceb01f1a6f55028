system: system.yaml
method: A transfer matrix, by scripts/exact_lattices.py
values:  # [value, standard error]
  log_z: [-104.208098, 0]
  delta_f.minus: [-31.119865, 0]
  magnetization: [-0.8482, 0]
  abs_magnetization: [0.8482, 0]
  magnetization_squared: [0.722278, 0]
  susceptibility: [0.181491, 0]
  binder: [0.6615, 0]
