kind: phi4_chain
sites: 64
a: 0.1
b: 0
beta: 20
