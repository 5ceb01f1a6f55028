# A periodic lattice near its critical point, beside cluster updates.
system: ../systems/lattice_14x14/system.yaml
reference: ../systems/lattice_14x14/reference.yaml
train:
  seconds: 120
sample:
  methods: [neural_is, flow_mcmc]
  draws: 1000000
