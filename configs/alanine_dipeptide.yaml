# The free energy of the left-handed helical state, which holds 0.2% of the population.
system: ../systems/alanine_dipeptide/system.yaml
reference: ../systems/alanine_dipeptide/reference.yaml
