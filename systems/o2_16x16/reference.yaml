system: system.yaml
method: Metropolis sweeps with Swendsen-Wang clusters, 400,000 draws; zero by symmetry
values:  # [value, standard error]
  abs_magnetization: [0.213749, 0.00022]
  magnetization_squared: [0.054491, 0.0001]
  binder: [0.466032, 0.00053]
  action_density: [0.0374592, 0.00016]
  magnetization: [0, 0]
