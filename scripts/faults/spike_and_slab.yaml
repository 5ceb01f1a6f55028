# Half of the weight lies in a broad Gaussian that has no peak of its own.
system:
  kind: python
  log_prob: "densities.py:spike_and_slab"
  dim: 20
  observables: {square: "densities.py:mean_square"}
reference: {log_z: [0, 0], square: [0.52, 0]}
