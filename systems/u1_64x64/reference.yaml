system: system.yaml
method: The exact solution, by scripts/exact_lattices.py
values:  # [value, standard error]
  log_z: [119174.1869836, 0]
  plaquette: [0.9819773803127, 0]
  topological_susceptibility: [0.0009214720537752, 0]
  wilson_loop.1x2: [0.9642795754459, 0]
  wilson_loop.2x2: [0.9298350996221, 0]
  wilson_loop.2x3: [0.8966209950982, 0]
  wilson_loop.3x3: [0.849011076034, 0]
