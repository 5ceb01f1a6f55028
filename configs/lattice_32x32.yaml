# A large lattice near its critical point. Training starts itself on 16x16.
system: ../systems/lattice_32x32/system.yaml
reference: ../systems/lattice_32x32/reference.yaml
train:
  seconds: 240
sample:
  methods: [neural_is, flow_mcmc]
  draws: 100000
