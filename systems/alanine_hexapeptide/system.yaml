kind: molecule
structure: structure.pdb
force_field: [amber96.xml, implicit/obc1.xml]
temperature: 300
variables:
  size: {radius_of_gyration: element != H}
states:
  extended: {size: [0.45, 10]}
  compact: {size: [0, 0.45]}
