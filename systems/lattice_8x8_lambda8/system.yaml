kind: phi4
shape: [8, 8]
convention: albergo
m2: -4
lambda: 8
