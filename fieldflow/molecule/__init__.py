"""Single molecules in vacuum or implicit solvent, with energies defined by OpenMM."""

from fieldflow.registry import Domain

DOMAIN = Domain(
    kinds={"molecule": ".definition:Molecule"},
    layers={
        "ring_angles": ".ring_angles:RingAngles",
        "ring_forms": ".ring_forms:RingForms",
        "torsions": "fieldflow.flows.angles:AngleSplines",
        "vibrations": "fieldflow.flows.given_angles:GivenAngles",
    },
    sections={"trajectory": ".products:Trajectory"},
    files=".products:write_files",
    pictures=".pictures:pictures",
    library=".library:members",
    reweighting=".reweighting:REWEIGHTING",
    libraries=("openmm", "mdtraj", "rdkit"),
)
