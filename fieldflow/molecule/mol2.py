"""A MOL2 file beside a topology. RDKit cannot read the force field's atom types that it may have.

The file gives the bond orders, the topology gives the elements, and formal charges follow.
"""

import networkx as nx
import numpy as np
from rdkit import Chem, rdBase

BondTypes = dict[frozenset[int], str]

ORDERS = {"2": 2, "3": 3}  # any other type starts as a single bond
HYPERVALENT = {15: [5], 16: [4, 6]}  # by atomic number
# What raising a bond is worth to an atom that lacks one, and to one that gives up a lone pair.
TO_CARBON, TO_OTHERS, TO_DONOR = 4, 2, -3


def read_mol2(text: str) -> tuple[np.ndarray, BondTypes]:
    """Positions in nm, and the Tripos type of each bond."""

    def rows(section: str) -> list[list[str]]:
        lines = text.partition(f"@<TRIPOS>{section}")[2].partition("@<TRIPOS>")[0].splitlines()
        return [words for line in lines if (words := line.split()) and words[0][0] != "#"]

    if not (atoms := rows("ATOM")):
        raise ValueError("it has no @<TRIPOS>ATOM records")
    index = {row[0]: place for place, row in enumerate(atoms)}
    bonds = {frozenset(index.get(end, -1) for end in row[1:3]): row[3] for row in rows("BOND")}
    return np.array([row[2:5] for row in atoms], dtype=float) / 10, bonds


def molecule_of(graph: nx.Graph, types: BondTypes, positions: np.ndarray) -> Chem.Mol | None:
    """For a topology's bond graph, unless the file has other bonds or impossible ones."""
    if types.keys() != set(map(frozenset, graph.edges)) or not all(dict(graph.nodes("z")).values()):
        return None
    graph, molecule = _with_orders(graph, types), Chem.RWMol()
    for index, element in graph.nodes("z"):
        atom = Chem.Atom(element)
        atom.SetFormalCharge(_excess(graph, index))
        atom.SetNoImplicit(True)
        molecule.AddAtom(atom)
    for first, second, order in graph.edges(data="order"):
        molecule.AddBond(first, second, Chem.BondType.values[order])
    conformer = Chem.Conformer(len(graph))
    conformer.SetPositions(10 * positions)
    molecule.AddConformer(conformer)
    with rdBase.BlockLogs():
        if Chem.SanitizeMol(molecule, catchErrors=True):
            return None
    Chem.AssignStereochemistryFrom3D(molecule)
    return molecule.GetMol()


def _with_orders(graph: nx.Graph, types: BondTypes) -> nx.Graph:
    """Aromatic rings, and groups such as a carboxylate, come without their double bonds."""
    graph, choices = graph.copy(), nx.Graph()
    aromatic = {atom for bond, kind in types.items() if kind == "ar" for atom in bond}
    for bond, kind in types.items():
        graph.edges[*bond]["order"] = ORDERS.get(kind, 1)
    for atom in graph:
        _bind_oxygens(graph, atom)
    for bond, kind in types.items():
        if kind == "ar" or not bond & aromatic:
            choices.add_edge(*bond, weight=sum(_worth(graph, atom) for atom in bond))
    choices.remove_edges_from([(a, b) for a, b, worth in choices.edges(data="weight") if worth < 1])
    for bond in nx.max_weight_matching(choices):
        graph.edges[bond]["order"] += 1
    return graph


def _bind_oxygens(graph: nx.Graph, atom: int) -> None:
    """Those of a nitro group, a phosphate or a sulfonate, whose centre takes extra bonds."""
    oxygens = [n for n in graph[atom] if graph.nodes[n]["z"] == 8 and _excess(graph, n) < 0]
    bonds, element = graph.degree(atom, weight="order"), graph.nodes[atom]["z"]
    valences = [4] if element == 7 and len(oxygens) > 1 else HYPERVALENT.get(element, [])
    most = max((v for v in valences if bonds <= v <= bonds + len(oxygens)), default=bonds)
    for oxygen in oxygens[: most - bonds]:
        graph.edges[atom, oxygen]["order"] += 1


def _worth(graph: nx.Graph, atom: int) -> int:
    element, excess = graph.nodes[atom]["z"], _excess(graph, atom)
    if excess < 0:
        return TO_CARBON if element == 6 else TO_OTHERS
    return TO_DONOR if element in (7, 8, 16) and not excess else -TO_CARBON


def _excess(graph: nx.Graph, atom: int) -> int:
    """Its bonds beyond those of the neutral atom, or minus those that it lacks."""
    usual = list(Chem.GetPeriodicTable().GetValenceList(graph.nodes[atom]["z"]))
    bonds = graph.degree(atom, weight="order")
    return bonds - max((valence for valence in usual if valence <= bonds), default=usual[0])
