kind: phi4
shape: [16, 16]
components: 4
convention: albergo
m2: -4
lambda: 1.88
