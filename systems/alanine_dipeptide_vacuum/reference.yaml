system: system.yaml
method: 73 ns of OpenMM Langevin dynamics under a fixed bias on phi, reweighted
values:  # [value, standard error]
  delta_f.alpha_l: [4.775, 0.045]
