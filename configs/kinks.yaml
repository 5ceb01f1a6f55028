# A warm chain, on which a tenth of the fields have kinks.
system: ../systems/chain_128_warm/system.yaml
reference: ../systems/chain_128_warm/reference.yaml
