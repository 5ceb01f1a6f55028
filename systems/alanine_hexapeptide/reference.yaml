system: system.yaml
method: tempering with no flow, 160,000 draws on each of 8 rungs to 675 K, in 16 ladders
values:  # [value, standard error]
  population.compact: [0.226, 0.013]
  energy: [-1.87, 0.26]
