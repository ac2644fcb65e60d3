"""The elements and the physical groups of a Gmsh file, as a mesh of simplices with named solids and faces."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probpde.io.inputs.cell_splitting import list_curved_edges, split_elements
from probpde.io.inputs.gmsh_groups import GmshGroups
from probpde.model.geometry.meshed_shapes import Face, MeshedShape, SimplexMesh, Solid, Surface
from probpde.model.geometry.polyhedra import merge_coincident_vertices
from probpde.model.geometry.shapes import AbstractShape
from probpde.model.geometry.simplices import Simplices
from probpde.model.geometry.untangling import untangle_mesh
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import get_exponents


class _Simplices:
    """The elements of one dimension, split into distinct simplices.

    Attributes:
        vertex_indices: Those of each simplex, in ascending order.
    """

    def __init__(self, mesh: Any, dimension: int, points: Floats, merged_indices: Indices) -> None:
        self._blocks = [block for block in mesh.cells if block.dim == dimension and len(block)]
        self._node_indices = [merged_indices[block.data] for block in self._blocks]
        self._points = points
        self._parts = [
            split_elements(block.type, nodes, points)
            for block, nodes in zip(self._blocks, self._node_indices, strict=True)
        ]
        rows = np.concatenate([np.empty((0, dimension + 1), dtype=int), *(part.vertex_indices for part in self._parts)])
        # Format 2.2 repeats an element for each group that it is in.
        self.vertex_indices, self._inverse = np.unique(np.sort(rows, axis=1), axis=0, return_inverse=True)

    def select_members(self, element_masks: Sequence[Mask]) -> Mask:
        """Return whether each simplex is part of an element that is selected in the mask of its block."""
        masks = [mask[part.element_indices] for mask, part in zip(element_masks, self._parts, strict=True)]
        return np.bincount(self._inverse.ravel(), np.concatenate(masks)) > 0

    def build_maps(self) -> Simplices:
        dimension = self.vertex_indices.shape[1] - 1
        corners = self._points[self.vertex_indices]
        curved_edges = [
            list_curved_edges(block.type, nodes, self._points)
            for block, nodes in zip(self._blocks, self._node_indices, strict=True)
        ]
        pairs, offsets = map(np.concatenate, zip(*curved_edges, strict=True))
        if not len(pairs):
            return Simplices(corners, dimension)
        nodes = []
        for exponents in get_exponents(dimension, 2):
            ends = np.repeat(np.arange(dimension + 1), exponents)
            edge_indices = _find_rows(self.vertex_indices[:, ends], np.sort(pairs, axis=1))
            nodes.append(corners[:, ends].mean(axis=1) + offsets[edge_indices] * (edge_indices >= 0)[:, None])
        return Simplices(np.stack(nodes, axis=1), dimension, 2)


def convert_gmsh_mesh(
    mesh: Any, groups: GmshGroups, points: Floats, build_faceted_shape: Callable[[], AbstractShape]
) -> AbstractShape:
    """Return the shape of a validated mesh, with its regions.

    Args:
        mesh: As meshio read it.
        groups: Those of the same file.
        points: The coordinates of its nodes, with as many columns as the shape has dimensions.
        build_faceted_shape: Returns the polygons or the polyhedron that the elements cover. It is used if they are
            not the cells of a valid mesh.
    """
    dimension = points.shape[1]
    merged_indices = merge_coincident_vertices(points)
    facets = _Simplices(mesh, dimension - 1, points, merged_indices)
    cells = _Simplices(mesh, dimension, points, merged_indices)
    regions: list[Solid | Face] = []
    simplex_mesh = None
    if len(cells.vertex_indices):
        members = {label: cells.select_members(masks) for label, masks in groups.list_groups(mesh, dimension, "solid")}
        solid_labels = np.zeros(len(cells.vertex_indices), dtype=int)
        for is_member in members.values():
            _, solid_labels = np.unique(2 * solid_labels + is_member, return_inverse=True)
        simplex_mesh, parents = untangle_mesh(SimplexMesh(cells.vertex_indices, cells.build_maps()), solid_labels)
        regions += [Solid(label, simplex_mesh, is_member[parents]) for label, is_member in members.items()]
        boundary = simplex_mesh.boundary
        facet_rows = _find_rows(simplex_mesh.boundary_vertex_indices, facets.vertex_indices)
    else:
        boundary = Surface(Simplices(points[facets.vertex_indices], dimension - 1))
        facet_rows = np.arange(len(facets.vertex_indices))
    for label, masks in groups.list_groups(mesh, dimension - 1, "face"):
        regions.append(Face(label, boundary, facets.select_members(masks)[facet_rows] & (facet_rows >= 0)))
    if simplex_mesh and not simplex_mesh.defect:
        return MeshedShape(simplex_mesh, tuple(regions))
    return build_faceted_shape().with_regions(tuple(regions))


def _find_rows(rows: Indices, table: Indices) -> Indices:
    """Return the index in `table` of each of `rows`, or -1 if it is absent."""
    _, labels = np.unique(np.concatenate([rows, table]), axis=0, return_inverse=True)
    labels = labels.ravel()
    indices = np.full(len(labels), -1)
    indices[labels[len(rows) :]] = np.arange(len(table))
    return indices[labels[: len(rows)]]
