system:
  kind: molecule
  smiles: CC(C)Cc1ccc(cc1)[C@H](C)C(=O)O
  implicit_solvent: obc2
  temperature: 300
