"""Whether two definitions describe the same molecule, whatever their force fields."""

import networkx as nx

from fieldflow.core.errors import InputError
from fieldflow.core.system import Definition
from fieldflow.molecule.definition import Molecule
from fieldflow.molecule.scope import label


def require_same_molecule(first: Definition, second: Definition) -> None:
    """The same atoms in the same order, the same stereoisomer, and the same isomers kept.

    Like atoms, such as a methylene's hydrogens, may be labelled either way. That changes no energy.
    """
    if not (isinstance(first, Molecule) and isinstance(second, Molecule)):
        raise InputError("a molecule can be compared only with another molecule")
    if _listed_graph(first) != _listed_graph(second):
        raise InputError(
            "the two molecules differ in their atoms, their bonds or the order of their atoms. "
            "Build both from the same structure"
        )
    atoms = list(first.model.listing.topology.atoms())
    if odd := _kept(first) ^ _kept(second):
        raise InputError(
            f"only one of the two molecules keeps its isomer at "
            f"{' - '.join(label(atoms[atom]) for atom in min(odd))}, so they cover different "
            "geometries. Give both the same free_amides"
        )
    mechanics, stereo = first.mechanics, first.mechanics.stereo
    theirs = mechanics.from_listed(second.mechanics.to_listed(second.mechanics.relaxed))
    flipped = (stereo.signs(theirs) != stereo.reference)[:, 0].tolist()
    for site, is_flipped in zip(stereo.sites, flipped, strict=True):
        if is_flipped and _is_true_isomer(first, site):
            place = " - ".join(label(list(first.model.topology.atoms())[atom]) for atom in site)
            raise InputError(
                f"the two molecules are different stereoisomers, at {place}. Build both from the "
                "same structure"
            )


def _listed_graph(molecule: Molecule) -> tuple[list[int], set[frozenset[int]]]:
    """Elements and bonds, with the atoms as users count them."""
    graph, order = molecule.mechanics.graph, molecule.model.listing.order
    bonds = {frozenset(map(order.index, bond)) for bond in graph.edges}
    return [graph.nodes[atom]["z"] for atom in order], bonds


def _kept(molecule: Molecule) -> set[tuple[int, ...]]:
    order = molecule.model.listing.order
    return {tuple(sorted(map(order.index, site))) for site in molecule.mechanics.stereo.sites}


def _is_true_isomer(molecule: Molecule, site: tuple[int, ...]) -> bool:
    """A bond is not, if the two groups at one of its ends are alike, as in a primary amide."""
    graph = molecule.mechanics.graph
    if len(site) == 1:
        return site[0] in molecule.mechanics.stereocentres
    kinds = nx.weisfeiler_lehman_subgraph_hashes(graph, node_attr="z", iterations=len(graph) // 2)
    ends = ([kinds[other][-1] for other in graph[end] if other not in site] for end in site)
    return all(len(set(groups)) == len(groups) for groups in ends)
