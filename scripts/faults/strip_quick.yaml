# The same lattice with one sampler, and a rough flow that is given no walls. The checks must catch that.
system: {kind: phi4, shape: [32, 4], convention: hopping, kappa: 0.29, lambda: 0.022, walls: false}
train: {steps: 200}
sample: {methods: [neural_is], draws: 50000}
estimates: [log_z, magnetization_squared, susceptibility, binder, correlation_length]
reference:
  log_z: [115.031569, 0.000001]
  magnetization_squared: [3.215202, 0.000001]
  binder: [0.656385, 0.000001]
  susceptibility: [4.346, 0.015]
  magnetization: [0, 0]
  delta_f.minus: [0, 0]
