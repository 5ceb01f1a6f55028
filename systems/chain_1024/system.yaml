kind: phi4_chain
sites: 1024
a: 0.1
b: 0
beta: 20
