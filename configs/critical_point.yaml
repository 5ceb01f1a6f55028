# The critical coupling and exponents of phi^4 in two dimensions, by cluster updates alone.
system: {kind: phi4, convention: hopping, lambda: 1}
scan:
  shape: [[8, 8], [16, 16], [32, 32], [64, 64]]
  kappa: [0.338, 0.34, 0.342]
sample:
  methods: [local_mcmc]
  draws: 400000
estimates: [binder, magnetization_squared, susceptibility]
