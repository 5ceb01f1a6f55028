import networkx as nx
import pytest
import torch

from fieldflow.molecule.coordinates import Coordinates
from fieldflow.molecule.stereo import double_bonds, stereocentres
from fieldflow.molecule.tree import Tree


def graph_of(bonds, elements):
    graph = nx.Graph(bonds)
    nx.set_node_attributes(graph, {atom: elements.get(atom, 6) for atom in graph}, "z")
    return graph


@pytest.mark.parametrize(("length", "locked"), [(0.125, [(1, 2)]), (0.145, [])])
def test_an_azo_bond_is_locked_whatever_its_torsion_terms(length, locked):
    graph = graph_of([(0, 1), (1, 2), (2, 3)], {1: 7, 2: 7})
    cis = torch.tensor([[-0.06, 0.13, 0], [0, 0, 0], [length, 0, 0], [length + 0.06, 0.13, 0]])
    found = double_bonds(graph, Tree(graph), cis.double()[..., None], lambda x: torch.zeros(3))
    assert found == locked


def test_cis_and_trans_rings_have_stereocentres():
    ring = list(nx.cycle_graph(6).edges)
    one = graph_of([*ring, (0, 6), (0, 7)], {7: 1})
    two = graph_of([*ring, (0, 6), (0, 7), (3, 8), (3, 9)], {7: 1, 9: 1})
    assert stereocentres(one, [0]) == []
    assert stereocentres(two, [0, 3]) == [0, 3]


def test_an_amine_where_the_ring_closes_can_invert():
    graph = graph_of([*nx.cycle_graph(6).edges, (0, 6), (3, 7)], {3: 7, 7: 1})
    turn = torch.arange(6) * torch.pi / 3
    chair = torch.stack([0.145 * turn.cos(), 0.145 * turn.sin(), 0.025 * (3 * turn).cos()], 1)
    positions = torch.cat([chair, chair[[0, 3]] + torch.tensor([[0, 0, 0.15], [0, 0, -0.1]])])
    coordinates = Coordinates(graph, Tree(graph), positions.double()[..., None], rigid=())
    assert coordinates.column[2, 7] < coordinates.soft
