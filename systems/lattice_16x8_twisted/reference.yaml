system: system.yaml
method: Metropolis sweeps with Swendsen-Wang clusters, 600,000 draws; zero by symmetry
values:  # [value, standard error]
  abs_magnetization: [0.289907, 0.0009]
  magnetization_squared: [0.110787, 0.00053]
  binder: [0.412691, 0.0019]
  action_density: [-0.37549, 0.00019]
  magnetization: [0, 0]
