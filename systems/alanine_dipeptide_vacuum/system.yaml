kind: molecule
structure: ../alanine_dipeptide/structure.pdb
force_field: [amber96.xml]
temperature: 300
states:  # split at phi = 0 and 2 radians
  main: {phi_2: [114.5916, 360]}
  alpha_l: {phi_2: [0, 114.5916]}
