"""Which implicit solvent a System has, in words."""

import re

import openmm

from fieldflow.molecule.parameters import plain
from fieldflow.molecule.solvent import NUMBER

# A CustomGBForce carries no name, so OpenMM's own models are known by their expressions.
BORN_RADII = {
    "1/(1/or-I)": "hct",
    "1/(1/or-tanh(0.8*psi+2.909125*psi^3)/radius)": "obc1",
    "1/(1/or-tanh(psi-0.8*psi^2+4.85*psi^3)/radius)": "obc2",
    "1/(1/or-tanh(1.09511284*psi-1.907992938*psi^2+2.50798245*psi^3)/radius)": "gbn",
    "1/(1/or-tanh(alpha*psi-beta*psi^2+gamma*psi^3)/radius)": "gbn2",
}
SURFACE = "28.3919551*(radius+0.14)^2*(radius/B)^6"
POLAR = re.compile(r"-(0\.5\*)?138\.935485\*\(1/soluteDielectric-.*/solventDielectric\)\*charge")
CONSTANTS = ("solventDielectric", "soluteDielectric", "kappa")
KINDS = (openmm.GBSAOBCForce, openmm.CustomGBForce, openmm.AmoebaGeneralizedKirkwoodForce)


def solvent_forces(system: openmm.System) -> list[openmm.Force]:
    return [force for force in system.getForces() if isinstance(force, KINDS)]


def solvent_name(force: openmm.Force) -> str:
    if isinstance(force, openmm.GBSAOBCForce):
        return "obc2 as OpenMM's built-in GBSAOBCForce"
    if isinstance(force, openmm.AmoebaGeneralizedKirkwoodForce):
        return "generalized Kirkwood"
    polar = [term for term in _terms(force) if not term.startswith(f"{SURFACE};")]
    standard = len(polar) == 2 and all(map(POLAR.match, polar)) and len(_constants(force)) == 3
    if not standard or force.getNumComputedValues() != 2:
        return "custom"
    return BORN_RADII.get(force.getComputedValueParameters(1)[1].partition(";")[0], "custom")


def describe_solvent(system: openmm.System) -> str:
    lcpo = any(type(force).__name__ == "LCPOForce" for force in system.getForces())
    return " and ".join(_describe(force, lcpo) for force in solvent_forces(system)) or "vacuum"


def _describe(force: openmm.Force, lcpo: bool) -> str:
    if (name := solvent_name(force)) == "custom":
        return "custom, a CustomGBForce that is none of OpenMM's models"
    if isinstance(force, openmm.CustomGBForce):
        outside, inside, kappa = _constants(force)
        surface = "ACE" if force.getNumEnergyTerms() == 3 else ""
    else:
        outside, inside, kappa = force.getSolventDielectric(), force.getSoluteDielectric(), 0
        if isinstance(force, openmm.GBSAOBCForce):
            tension = plain(force.getSurfaceAreaEnergy())
            surface = f"ACE ({tension:g} kJ/mol/nm^2)" if tension else ""
        else:
            surface = "a" if force.getIncludeCavityTerm() else ""
    salt = f"salt with a Debye length of {1 / kappa:.3g} nm" if kappa else "no salt"
    surface = " and ".join(filter(None, [surface, "LCPO" if lcpo else ""])) or "no"
    return f"{name}; dielectric {outside:g} (solute {inside:g}), {salt}, {surface} surface term"


def _terms(force: openmm.CustomGBForce) -> list[str]:
    return [force.getEnergyTermParameters(index)[0] for index in range(force.getNumEnergyTerms())]


def _constants(force: openmm.CustomGBForce) -> list[float]:
    named = dict(re.findall(rf"(\w+)=({NUMBER})(?=;|$)", ";".join(_terms(force))))
    return [float(named[name]) for name in CONSTANTS if name in named]
