kind: molecule
structure: structure.pdb
force_field: [amber96.xml, implicit/obc1.xml]
temperature: 300
