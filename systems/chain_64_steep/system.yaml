kind: phi4_chain
sites: 64
a: 0.1
beta: 20
b: 0.1
