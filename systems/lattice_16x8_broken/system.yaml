kind: phi4
shape: [16, 8]
convention: hopping
kappa: 0.3
lambda: 0.022
