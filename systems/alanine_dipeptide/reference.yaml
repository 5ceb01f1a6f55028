system: system.yaml
method: 23 ns of OpenMM Langevin dynamics under a fixed bias on phi, reweighted
values:  # [value, standard error]
  delta_f.alpha_l: [6.077, 0.033]
