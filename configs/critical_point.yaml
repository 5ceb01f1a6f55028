# The critical coupling and exponents of phi^4 in two dimensions, by cluster updates alone.
# The window of couplings narrows as the lattice grows.
system: {kind: phi4, convention: hopping, lambda: 1}
scan:
  shape: [[16, 16], [16, 16], [16, 16], [32, 32], [32, 32], [32, 32], [64, 64], [64, 64], [64, 64]]
  kappa: [0.332, 0.34, 0.348, 0.336, 0.34, 0.344, 0.338, 0.34, 0.342]
paired: [shape, kappa]
sample:
  methods: [local_mcmc]
  draws: 150000
estimates: [binder, magnetization_squared, susceptibility]
