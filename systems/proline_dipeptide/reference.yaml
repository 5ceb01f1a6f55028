system: system.yaml
method: 19 ns of biased OpenMM dynamics, reweighted, by scripts/proline_dynamics.py
values:  # [value, standard error]
  population.trans_endo: [0.1846, 0.0118]
  population.trans_exo: [0.1165, 0.0100]
  population.trans_helical: [0.5294, 0.0136]
  population.cis: [0.1695, 0.0085]
