kind: phi4
shape: [64, 64]
convention: albergo
m2: -4
lambda: 4.398
