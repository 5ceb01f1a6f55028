kind: phi4_chain
sites: 256
a: 0.1
b: 0.01
beta: 20
