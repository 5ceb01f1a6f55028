system: system.yaml
method: Published by D. Schaich with the code at github.com/daschaich/2d_phi4
values:  # [value, standard error]
  action_density: [0.359, 0.001]
  abs_magnetization: [0.4346, 0.0064]
