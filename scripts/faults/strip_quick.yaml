# The same lattice with a rough flow and one sampler.
system: ../../systems/lattice_32x4/system.yaml
reference: ../../systems/lattice_32x4/reference.yaml
train: {steps: 200}
sample: {methods: [neural_is], draws: 50000}
estimates: [log_z, magnetization_squared, susceptibility, binder, correlation_length]
