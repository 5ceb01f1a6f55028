# Sized for one large GPU. These sizes are estimates, and have not been run on one.
system: ../../systems/alanine_tetrapeptide/system.yaml
device: cuda
train:
  seconds: 900
  walkers: 4096
sample:
  methods: [neural_is, flow_mcmc]
  draws: 10000000
