# Pairs of domain walls hold 1% of the weight and 40% of the susceptibility.
system: ../../systems/lattice_32x4/system.yaml
reference: ../../systems/lattice_32x4/reference.yaml
