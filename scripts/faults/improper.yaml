# A flat prior on a log scale, so Z is infinite.
system: {kind: python, log_prob: "densities.py:improper", dim: 2}
