kind: phi4_chain
sites: 4096
a: 0.1
b: 0
beta: 20
