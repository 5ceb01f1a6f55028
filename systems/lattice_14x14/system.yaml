kind: phi4
shape: [14, 14]
convention: albergo
m2: -4
lambda: 5.113
