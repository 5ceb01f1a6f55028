kind: u1
shape: [64, 64]
beta: 28
