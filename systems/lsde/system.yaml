# Leu-Ser-Asp-Glu, with charged ends and side chains. The states are those of the middle residues.
kind: molecule
structure: structure.pdb
force_field: [amber14-all.xml, implicit/obc2.xml]
temperature: 300
states:
  both_extended: {psi_2: [60, 240], psi_3: [60, 240]}
  ser_helical: {psi_2: [-120, 60], psi_3: [60, 240]}
  asp_helical: {psi_2: [60, 240], psi_3: [-120, 60]}
  both_helical: {psi_2: [-120, 60], psi_3: [-120, 60]}
