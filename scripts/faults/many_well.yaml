# There are 65,536 modes, far more than a search can list. log Z is from quadrature.
system:
  kind: python
  log_prob: "densities.py:many_well"
  dim: 32
reference: {log_z: [164.695675, 0]}
