"""Single molecules in vacuum or implicit solvent, with energies defined by OpenMM."""
