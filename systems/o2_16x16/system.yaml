kind: phi4
shape: [16, 16]
components: 2
convention: albergo
m2: -4
lambda: 3.28
