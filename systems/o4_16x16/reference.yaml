system: system.yaml
method: Metropolis sweeps with Swendsen-Wang clusters, 300,000 draws; zero by symmetry
values:  # [value, standard error]
  abs_magnetization: [0.324194, 0.00023]
  magnetization_squared: [0.11338, 0.00015]
  binder: [0.577517, 0.00026]
  action_density: [0.046229, 0.00022]
  magnetization: [0, 0]
