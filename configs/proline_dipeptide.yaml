# The amide's cis and trans isomers and the ring's puckers, beside biased dynamics.
system: ../systems/proline_dipeptide/system.yaml
reference: ../systems/proline_dipeptide/reference.yaml
trajectory: {format: dcd, frames: 1000}
