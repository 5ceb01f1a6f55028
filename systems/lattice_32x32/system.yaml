kind: phi4
shape: [32, 32]
convention: albergo
m2: -4
lambda: 4.572
