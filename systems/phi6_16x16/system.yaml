kind: lattice
shape: [16, 16]
action: model.py:action
parameters: {m2: -4, quartic: 5.3, sextic: 1, diagonal: 0.25}
