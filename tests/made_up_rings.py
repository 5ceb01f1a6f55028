"""Small ring molecules with made-up parameters."""

import math
from itertools import combinations

import networkx as nx
import numpy as np
import openmm
from openmm import app

import fieldflow as ff

SIX = list(nx.cycle_graph(6).edges)
VALENCE = {6: 4, 7: 3, 9: 1}


def build(bonds, elements=None, *, hydrogens=True, fluorines=(), tilt=0.0, barrier=0.7, **options):
    """A saturated molecule with made-up parameters.

    `fluorines` replace the hydrogens at (carbon, first or second). `tilt` times the sine of the
    first ring torsion is an energy that no mirror keeps.
    """
    graph = nx.Graph(bonds)
    numbers = dict.fromkeys(sorted(graph), 6) | (elements or {})
    for atom in sorted(graph) if hydrogens else ():
        for place in range(VALENCE[numbers[atom]] - graph.degree[atom]):
            numbers[len(graph)] = 9 if (atom, place) in fluorines else 1
            graph.add_edge(atom, len(graph))
    system, topology = openmm.System(), app.Topology()
    residue, atoms = topology.addResidue("MOL", topology.addChain()), []
    lengths, angles = openmm.HarmonicBondForce(), openmm.HarmonicAngleForce()
    torsions = openmm.PeriodicTorsionForce()
    for atom, number in numbers.items():
        system.addParticle(12.0)
        atoms.append(topology.addAtom(f"A{atom}", app.Element.getByAtomicNumber(number), residue))
        for first, last in combinations(graph[atom], 2):
            angles.addAngle(first, atom, last, math.radians(109.5), 500.0)
    for b, c in graph.edges:
        topology.addBond(atoms[b], atoms[c])
        lengths.addBond(b, c, 0.11 if 1 in (numbers[b], numbers[c]) else 0.15, 2.5e5)
        for a in set(graph[b]) - {c}:
            for d in set(graph[c]) - {b}:
                torsions.addTorsion(a, b, c, d, 3, 0.0, barrier)
    torsions.addTorsion(0, 1, 2, 3, 1, math.pi / 2, tilt)
    for force in (lengths, angles, torsions):
        system.addForce(force)
    layout = nx.kamada_kawai_layout(graph, pos=nx.random_layout(graph, dim=3, seed=0), dim=3)
    positions = np.array([layout[atom] for atom in numbers])
    context = openmm.Context(
        system, openmm.VerletIntegrator(0.001), openmm.Platform.getPlatformByName("Reference")
    )
    context.setPositions(0.15 * positions / np.linalg.norm(positions[0] - positions[1]))
    openmm.LocalEnergyMinimizer.minimize(context, 0.01)
    relaxed = context.getState(positions=True).getPositions(asNumpy=True)
    return ff.Molecule.from_openmm(system, topology, relaxed, temperature=300, **options)


def beads(**options):
    """With no atom of four neighbours, all its torsions count as stiff, as in an sp2 ring."""
    return build(SIX, hydrogens=False, barrier=8.0, **options)
