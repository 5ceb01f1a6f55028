system: {kind: molecule, smiles: CC1CCCCC1, temperature: 300}
