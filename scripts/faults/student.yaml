# The mean square is 5, and has no finite variance.
system:
  kind: python
  log_prob: "densities.py:student"
  dim: 1
  observables: {square: "densities.py:mean_square"}
reference: {log_z: [0, 0]}
