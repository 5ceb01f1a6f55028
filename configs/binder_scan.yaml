# Three sizes at five couplings around the critical point, by cluster updates alone.
system: {kind: phi4, convention: albergo, m2: -4}
scan:
  shape: [[8, 8], [16, 16], [32, 32]]
  lambda: [4.05, 4.15, 4.25, 4.35, 4.45]
sample:
  methods: [local_mcmc]
  draws: 30000
estimates: [binder, susceptibility, correlation_length]
