system: ../systems/alanine_tetrapeptide/system.yaml
train:
  seconds: 900
sample:
  methods: [neural_is, flow_mcmc]
  draws: 1000000
