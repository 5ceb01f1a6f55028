kind: phi4
shape: [32, 4]
convention: hopping
kappa: 0.29
lambda: 0.022
