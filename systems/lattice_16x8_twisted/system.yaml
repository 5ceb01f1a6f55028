kind: phi4
shape: [16, 8]
boundary: [antiperiodic, periodic]
convention: albergo
m2: -4
lambda: 3.5
