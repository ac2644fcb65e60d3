"""A curved mesh as VTK's Lagrange cells, which represent its geometry and its polynomials exactly."""

import numpy as np

from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.cell_mesh import CellMesh, Patches

LAGRANGE_CELL_TYPES = {1: "VTK_LAGRANGE_CURVE", 2: "VTK_LAGRANGE_TRIANGLE", 3: "VTK_LAGRANGE_TETRAHEDRON"}

# In VTK's order and directions, by dimension.
_EDGES = {2: [(0, 1), (1, 2), (2, 0)], 3: [(0, 1), (1, 2), (2, 0), (0, 3), (1, 3), (2, 3)]}
_TETRAHEDRON_FACES = [[0, 1, 3], [2, 3, 1], [0, 3, 2], [0, 2, 1]]


def build_lagrange_cells(mesh: CellMesh) -> tuple[Floats, Indices]:
    """Return the nodes, of shape (nodes, d), and each positively oriented cell's indices of them, in VTK's order."""
    cells = Patches.from_cells(mesh)
    lattice = _list_nodes(mesh.dimension, mesh.order) / mesh.order
    return mesh.merge_nodes(cells.cell_indices, lattice @ cells.corners)


def _list_nodes(dimension: int, order: int) -> Indices:
    """Return the barycentric coordinates of the nodes, times `order`, with shape (nodes, dimension + 1).

    The vertices come first, and then the nodes inside each edge, each face and the cell. Those inside a face or a cell
    are ordered as a simplex of lower order.
    """
    if order <= 0:
        return np.zeros((int(order == 0), dimension + 1), dtype=int)
    units = np.eye(dimension + 1, dtype=int)
    steps = np.arange(1, order)[:, None]
    parts = [order * units]
    for start, stop in _EDGES.get(dimension, [(0, 1)]):
        direction = units[stop] - units[start]
        edge_nodes = order * units[start] + steps * direction
        parts.append(edge_nodes)
    if dimension == 3:
        face_nodes = _list_nodes(2, order - 3) + 1
        parts += [face_nodes @ units[face] for face in _TETRAHEDRON_FACES]
    if dimension > 1:
        parts.append(_list_nodes(dimension, order - dimension - 1) + 1)
    return np.vstack(parts)
