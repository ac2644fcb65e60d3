"""The mesh in the form that plots and output files use."""

import numpy as np

from probpde.numerics.arrays import Indices
from probpde.numerics.cell_mesh import CellMesh
from probpde.solvers.galerkin.base_mesh import BaseMesh


def export_cell_mesh(geometry: BaseMesh, material_labels: Indices, order: int) -> CellMesh:
    """Return `geometry`, with any integer label of each cell's material, for a solution of polynomial `order`."""
    _, materials = np.unique(material_labels, return_inverse=True)
    geometry_order = geometry.geometry_order if len(geometry.curved_cells) else 1
    return CellMesh(_separate_periodic_vertices(geometry), materials, max(order, geometry_order), geometry.map_points)


def _separate_periodic_vertices(geometry: BaseMesh) -> Indices:
    """Return the cells, with an index of its own for each position that a vertex has."""
    positions = np.empty((geometry.cells.max() + 1, geometry.dimension))
    positions[geometry.cells] = geometry.corners
    distances = np.abs(geometry.corners - positions[geometry.cells])
    is_image = distances > np.ptp(geometry.corners, axis=(0, 1)) / 2
    image_numbers = is_image @ 2 ** np.arange(geometry.dimension)
    return geometry.cells + len(positions) * image_numbers
