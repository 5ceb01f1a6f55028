# A field with two wells, one 23 times as likely as the other. A transfer matrix solves it exactly.
system: ../systems/chain_64_tilted/system.yaml
reference: ../systems/chain_64_tilted/reference.yaml
train:
  steps: 400
