kind: phi4
shape: [8, 8, 8]
convention: hopping
kappa: 0.18755
lambda: 1.1
