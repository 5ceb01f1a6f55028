system: system.yaml
method: The exact solution, by scripts/exact_lattices.py
values:  # [value, standard error]
  log_z: [2253.631244268, 0]
  plaquette: [0.9255322108543, 0]
  topological_susceptibility: [0.003931305304733, 0]
  wilson_loop.1x2: [0.8566098734312, 0]
  wilson_loop.2x2: [0.7337804756263, 0]
  wilson_loop.2x3: [0.6285636010269, 0]
  wilson_loop.3x3: [0.4983378145377, 0]
