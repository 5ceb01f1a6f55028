# How much of the time is the peptide folded up? The run searches for folds as it trains.
system: ../systems/alanine_hexapeptide/system.yaml
reference: ../systems/alanine_hexapeptide/reference.yaml
sample:
  errors: {population.compact: 0.01}
