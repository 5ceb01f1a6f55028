kind: u1
shape: [16, 16]
beta: 7
