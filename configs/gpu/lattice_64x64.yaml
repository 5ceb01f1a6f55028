# Sized for one large GPU. These sizes are estimates, and have not been run on one.
system: ../../systems/lattice_64x64/system.yaml
reference: ../../systems/lattice_64x64/reference.yaml
device: cuda
train:
  seconds: 1800
  walkers: 256
sample:
  methods: [neural_is, flow_mcmc]
  draws: 4000000
