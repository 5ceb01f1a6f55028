kind: molecule
structure: structure.pdb
force_field: [amber99sb.xml, amber99_obc.xml]
temperature: 300
free_amides: [omega_1]
states:  # the amide's isomer, the ring's pucker, and the helical basin of psi
  trans_endo: {omega_1: [90, 270], chi2_2: [-180, 0], psi_2: [50, 240]}
  trans_exo: {omega_1: [90, 270], chi2_2: [0, 180], psi_2: [50, 240]}
  trans_helical: {omega_1: [90, 270], psi_2: [-120, 50]}
  cis: {omega_1: [-90, 90]}
