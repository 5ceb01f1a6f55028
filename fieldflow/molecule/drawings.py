"""A molecule drawn on axes: its formula with the atoms' names, or one conformer in space."""

import io

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import imread
from rdkit import Chem
from rdkit.Chem.Draw import rdMolDraw2D

from fieldflow.molecule.chemistry import atom_name

ELEMENT_COLOURS = {1: "#eeeeee", 6: "#777777", 7: "#3050f8", 8: "#e02020", 16: "#d4b000"}
OTHER_ELEMENTS = "#20a050"


def formula(molecule: Chem.Mol, axes: Axes) -> None:
    molecule = Chem.Mol(molecule)
    for atom in molecule.GetAtoms():
        atom.SetProp("atomNote", atom_name(atom))
    molecule = Chem.RemoveHs(molecule)
    molecule.RemoveAllConformers()
    canvas = rdMolDraw2D.MolDraw2DCairo(1400, 700)
    options = canvas.drawOptions()
    options.addStereoAnnotation, options.annotationFontScale, options.bondLineWidth = True, 0.8, 4
    rdMolDraw2D.PrepareAndDrawMolecule(canvas, molecule)
    canvas.FinishDrawing()
    axes.imshow(imread(io.BytesIO(canvas.GetDrawingText())))
    axes.set_axis_off()


def balls_and_sticks(graph: nx.Graph, positions: np.ndarray, title: str, axes: Axes) -> None:
    """Seen from a little above its flattest side, with nearer atoms drawn over farther ones."""
    centred = positions - positions.mean(0)
    frame = np.linalg.svd(centred).Vh
    frame[2] *= np.linalg.det(frame)  # a mirror would show the other enantiomer
    cos, sin = np.cos(0.6), np.sin(0.6)
    x, y, z = np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]]) @ frame @ centred.T
    for bond in map(list, graph.edges):
        axes.plot(x[bond], y[bond], color="#555555", linewidth=2, zorder=z[bond].min() - 0.01)
    for atom, element in graph.nodes(data="z"):
        colour, size = ELEMENT_COLOURS.get(element, OTHER_ELEMENTS), 4.5 if element == 1 else 8
        style = {"markersize": size, "markeredgecolor": "#333333", "markeredgewidth": 0.5}
        axes.plot(x[atom], y[atom], "o", color=colour, zorder=z[atom], **style)  # type: ignore[arg-type]
    axes.set(title=title, aspect="equal")
    axes.set_axis_off()
