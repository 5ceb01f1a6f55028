# Sized for one large GPU. These sizes are estimates, and have not been run on one.
system: ../../systems/lattice_32x32/system.yaml
reference: ../../systems/lattice_32x32/reference.yaml
device: cuda
train:
  seconds: 480
  walkers: 512
sample:
  methods: [neural_is, flow_mcmc]
  draws: 10000000
