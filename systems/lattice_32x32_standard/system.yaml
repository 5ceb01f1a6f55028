kind: phi4
shape: [32, 32]
convention: standard
m2: -0.7
lambda: 0.5
