system: system.yaml
method: V <m^2> = 0.75(1), published by Albergo et al. with arXiv 2101.08176
values:  # [value, standard error]
  magnetization_squared: [0.011719, 0.000156]
