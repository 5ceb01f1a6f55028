# Beyond what an hour on a CPU can do: the flow misses compact folds, and the run withholds its estimates.
system: ../systems/alanine_hexapeptide/system.yaml
train:
  seconds: 3600
  walkers: 256
sample:
  methods: [neural_is, flow_mcmc]
  draws: 1000000
