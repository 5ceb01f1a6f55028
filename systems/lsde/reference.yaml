system: system.yaml
method: tempering with no flow, 140,000 draws on each of 14 rungs to 1519 K, in 16 ladders
values:  # [value, standard error]
  population.both_extended: [0.1420, 0.0068]
  population.ser_helical: [0.1034, 0.0087]
  population.asp_helical: [0.550, 0.015]
  population.both_helical: [0.205, 0.016]
  energy: [-925.92, 0.42]
