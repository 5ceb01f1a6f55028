kind: phi4_chain
sites: 128
a: 0.02
beta: 8
b: 0
