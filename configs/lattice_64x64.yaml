# Training starts itself on 16x16 and 32x32. Flow-MCMC leans on its cluster updates.
system: ../systems/lattice_64x64/system.yaml
reference: ../systems/lattice_64x64/reference.yaml
train:
  seconds: 280
  walkers: 32
sample:
  methods: [neural_is, flow_mcmc]
  draws: 50000
  flow_mcmc: {flow_steps: 2, local_steps: 2}
