import math

import networkx as nx
import pytest
import torch
from helpers import catalogue, seeded, starts

from fieldflow.molecule.coordinates import Coordinates
from fieldflow.molecule.geometry import atom_indices, dihedral
from fieldflow.molecule.tree import Tree

GRAPHS = {
    "three atoms": nx.path_graph(3),
    "star": nx.star_graph(4),
    "bare ring": nx.cycle_graph(6),
    "branched": nx.balanced_tree(3, 2),
    "fused rings": nx.ladder_graph(4),
    "cage": nx.cubical_graph(),
    "long chain": nx.path_graph(19),
}


def coordinates_of(name):
    graph = GRAPHS[name].copy()
    nx.set_node_attributes(graph, 6, "z")
    positions = torch.randn(len(graph), 3, 1, dtype=torch.float64, generator=seeded())
    return Coordinates(graph, Tree(graph), positions, rigid=()), positions


@pytest.mark.parametrize("name", GRAPHS)
def test_the_reference_point_rebuilds_the_geometry(name):
    coordinates, positions = coordinates_of(name)
    rebuilt = coordinates(coordinates.reference[None])
    torch.testing.assert_close(torch.pdist(rebuilt[..., 0]), torch.pdist(positions[..., 0]))
    quartets = atom_indices([range(4)] * (len(positions) > 3), 4)
    torch.testing.assert_close(dihedral(rebuilt, quartets), dihedral(positions, quartets))


@pytest.mark.parametrize("name", GRAPHS)
def test_jacobian_matches_autograd(name):
    coordinates, _ = coordinates_of(name)

    def place(point, shift, turn):
        """With a small rigid motion, whose rotations fill a volume of 8 pi^2."""
        positions = coordinates(point[None])[..., 0]
        return (positions + shift + torch.linalg.cross(turn[None], positions)).flatten()

    zero = torch.zeros(3, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(place, (coordinates.reference, zero, zero))
    expected = torch.cat(jacobian, 1).slogdet().logabsdet + math.log(8 * math.pi**2)
    torch.testing.assert_close(coordinates.log_jacobian(coordinates.reference[None])[0], expected)


def test_soft_torsions_come_from_the_graph():
    alanine, proline = (catalogue(f"{name}_dipeptide") for name in ("alanine", "proline"))
    coordinates = alanine.mechanics.coordinates
    assert (coordinates.chained, coordinates.rotors) == (2, 3)
    coordinates = proline.mechanics.coordinates
    assert (coordinates.chained, coordinates.rotors) == (4, 2)  # the amide, psi and two puckers


def test_mirror_images_and_other_isomers_are_forbidden():
    molecule = catalogue("alanine_dipeptide")
    coordinates = molecule.mechanics.coordinates
    point = coordinates.reference[None]
    assert molecule.log_prob(point).isfinite()

    mirrored = molecule.system.space.configurations(point) * torch.tensor([1, 1, -1])
    torch.testing.assert_close(
        molecule.energy(mirrored), molecule.energy(molecule.system.space.configurations(point))
    )
    assert not molecule.mechanics.stereo(mirrored.permute(1, 2, 0))

    # Half a turn in any stiff torsion of a heavy atom flips an amide or a stereocentre.
    turned = point + 2.5 * torch.eye(molecule.dim)[coordinates.soft : coordinates.first_angle]
    omega = molecule.system.observables.measure(turned, molecule.log_prob(turned))["omega_2"]
    assert (omega.abs() < 90).any()
    assert molecule.log_prob(turned)[omega.abs() < 90].isneginf().all()


def test_starting_points_reach_every_state():
    molecule = catalogue("proline_dipeptide")
    points = starts(molecule, 64)
    assert molecule.log_prob(points).isfinite().all()
    assert (molecule.system.states.contain(points).sum(0) >= 4).all()
