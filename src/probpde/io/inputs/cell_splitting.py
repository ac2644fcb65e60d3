"""The division of a mesh's elements into simplices that meet face to face.

Each element and each of its faces is divided by connecting its vertex of the lowest index to everything opposite
(a pulling triangulation). Two elements therefore divide a shared face alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probpde.numerics.arrays import Floats, Indices

FACES_BY_CELL_TYPE = {
    "triangle": [[0, 1, 2]],
    "quad": [[0, 1, 2, 3]],
    "tetra": [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]],
    "pyramid": [[0, 1, 2, 3], [0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]],
    "wedge": [[0, 1, 2], [3, 4, 5], [0, 1, 4, 3], [1, 2, 5, 4], [2, 0, 3, 5]],
    "hexahedron": [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 5, 4], [1, 2, 6, 5], [2, 3, 7, 6], [3, 0, 4, 7]],
}
"""The corners of each face, in order around it. Cells of any order list their corners first."""

_QUAD_EDGES = "01 12 23 30"
_HEXAHEDRON_EDGES = "01 12 23 30 45 56 67 74 04 15 26 37"
# The corners between which each node after the corners lies. meshio leaves the types 14 and 18 in Gmsh's order.
_EDGES_BY_CELL_TYPE = {
    "triangle6": "01 12 20",
    "quad8": _QUAD_EDGES,
    "quad9": _QUAD_EDGES,
    "tetra10": "01 12 02 03 13 23",
    "pyramid14": "01 03 04 12 14 23 24 34",
    "wedge18": "01 02 03 12 14 25 34 35 45",
    "hexahedron20": _HEXAHEDRON_EDGES,
    "hexahedron27": _HEXAHEDRON_EDGES,
}
# A node that is within this fraction of its edge's length from the midpoint differs from it only by rounding.
_MAX_STRAIGHT_OFFSET = 1e-6


class SplitCells(NamedTuple):
    """Simplices, and for each the index of the element that it is part of."""

    vertex_indices: Indices
    element_indices: Indices


def get_family(cell_type: str) -> str:
    """Return meshio's `cell_type` without its node count."""
    return cell_type.rstrip("0123456789")


def split_elements(cell_type: str, nodes: Indices, points: Floats) -> SplitCells:
    """Return the simplices of the elements, each of which has a row of `nodes` with its indices in `points`."""
    all_rows = np.arange(len(nodes))
    if get_family(cell_type) == "line":
        return SplitCells(nodes[:, :2], all_rows)
    faces = FACES_BY_CELL_TYPE[get_family(cell_type)]
    apices = nodes[:, : max(map(max, faces)) + 1].min(axis=1)
    parts = []
    for face in faces:
        corners = nodes[:, face]
        starts = _find_widest_corners(points[corners]) if points.shape[1] == 2 else corners.argmin(axis=1)
        rotated = corners[all_rows[:, None], (starts[:, None] + np.arange(len(face))) % len(face)]
        for index in range(1, len(face) - 1):
            simplices = rotated[:, [0, index, index + 1]]
            if len(faces) > 1:
                simplices = np.column_stack([apices, simplices])
            # A face that contains the apex, or a collapsed edge, gives a simplex with a repeated vertex.
            is_proper = np.diff(np.sort(simplices, axis=1), axis=1).all(axis=1)
            parts.append((simplices[is_proper], all_rows[is_proper]))
    return SplitCells(*map(np.concatenate, zip(*parts, strict=True)))


def _find_widest_corners(corners: Floats) -> Indices:
    """Return the corner of each plane polygon that has the largest interior angle.

    No neighbour shares the diagonal of a plane quadrilateral, and from this corner it is valid even if it is concave.
    """
    vertices = corners @ [1, 1j]
    edges = np.roll(vertices, -1, axis=1) - vertices
    turns = np.angle(edges * np.roll(edges, 1, axis=1).conj())
    return (turns * np.sign(turns.sum(axis=1, keepdims=True))).argmin(axis=1)


def list_curved_edges(cell_type: str, nodes: Indices, points: Floats) -> tuple[Indices, Floats]:
    """Return the curved edges and diagonals of second-order elements.

    Returns:
        The two vertices of each, and the offset of its middle from the midpoint of those vertices.
    """
    edges = [(int(pair[0]), int(pair[1])) for pair in _EDGES_BY_CELL_TYPE.get(cell_type, "").split()]
    if not edges:
        return np.empty((0, 2), dtype=int), np.empty((0, points.shape[1]))
    faces = FACES_BY_CELL_TYPE[get_family(cell_type)]
    corner_count = max(map(max, faces)) + 1
    corners = points[nodes[:, :corner_count]]
    offsets = {}
    for index, (start, end) in enumerate(edges, start=corner_count):
        vectors = corners[:, end] - corners[:, start]
        offset = points[nodes[:, index]] - corners[:, start] - vectors / 2
        is_curved = np.linalg.norm(offset, axis=1) > _MAX_STRAIGHT_OFFSET * np.linalg.norm(vectors, axis=1)
        offsets[start, end] = offset * is_curved[:, None]

    def add_diagonals(vertices: Sequence[int], diagonals: Sequence[tuple[int, int]]) -> None:
        """Make the diagonals of a quadrilateral or a hexahedron meet at its centre, if it has a curved edge."""
        edge_offsets = np.stack([offsets[edge] for edge in edges if set(edge) <= set(vertices)], axis=1)
        is_curved = edge_offsets.any(axis=(1, 2))
        # The centre of the serendipity element, which is as accurate as the edges.
        centres = corners[:, vertices].mean(axis=1) + 2 * edge_offsets.sum(axis=1) / len(vertices)
        for start, end in diagonals:
            offsets[start, end] = (centres - (corners[:, start] + corners[:, end]) / 2) * is_curved[:, None]

    for face in faces:
        if len(face) == 4:
            add_diagonals(face, [(face[0], face[2]), (face[1], face[3])])
    if corner_count == 8:
        add_diagonals(range(8), [(0, 6), (1, 7), (2, 4), (3, 5)])
    pairs = np.concatenate([nodes[:, edge] for edge in offsets])
    all_offsets = np.concatenate(list(offsets.values()))
    is_curved = all_offsets.any(axis=1)
    return pairs[is_curved], all_offsets[is_curved]
