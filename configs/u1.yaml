# U(1) gauge theory at a coupling where HMC seldom changes the topological charge.
system: ../systems/u1_16x16/system.yaml
reference: ../systems/u1_16x16/reference.yaml
