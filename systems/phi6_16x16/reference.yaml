system: system.yaml
method: Fourier-accelerated HMC with no flow, 256,000 draws; zero by symmetry
values:  # [value, standard error]
  abs_magnetization: [0.179441, 0.00088]
  magnetization_squared: [0.0422825, 0.00032]
  binder: [0.401028, 0.0029]
  action_density: [0.0829152, 0.00042]
  magnetization: [0, 0]
