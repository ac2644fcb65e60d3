"""NGSolve's hierarchical H1 space, as arrays: its degrees of freedom, shape functions and Gauss rules.

The vertices of every cell are in ascending order, so all cells have the same shape functions. Segments have the
same space in closed form, since importing NGSolve takes longer than most fits in one dimension.
"""

import itertools
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.polynomial import legendre

from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.simplex import evaluate_lagrange_basis, get_differentiation_matrix, get_lattice


@dataclass(frozen=True, eq=False)
class Element:
    """The shape functions of one order. Those of lower orders are among them, and the first d + 1 are linear.

    Attributes:
        nodal_values: Their values at the nodes of `get_lattice`, with shape (nodes, functions).
    """

    dimension: int
    order: int
    nodal_values: Floats

    def tabulate(self, barycentric: Floats) -> Floats:
        """Return the values and then the reference derivatives at `barycentric`, with shape (..., 1 + d, functions)."""
        table = evaluate_lagrange_basis(barycentric, self.order) @ self._nodal_table
        return table.reshape(*barycentric.shape[:-1], 1 + self.dimension, -1)

    def find_functions(self, order: int) -> Indices:
        """Return the index of each shape function of a lower `order`."""
        lattice = get_lattice(self.dimension, self.order)
        lower_values = get_element(self.dimension, order).tabulate(lattice)[:, 0]
        return np.abs(np.linalg.solve(self.nodal_values, lower_values)).argmax(axis=0)

    @cached_property
    def degrees(self) -> Indices:
        degrees = np.full(len(self.nodal_values), self.order)
        for order in range(self.order - 1, 0, -1):
            degrees[self.find_functions(order)] = order
        return degrees

    @cached_property
    def nodes(self) -> Floats:
        """For each shape function, a distinct lattice node of its own vertex, edge, face or cell."""
        lattice = get_lattice(self.dimension, self.order)
        node_entities = (lattice > 0) @ 2 ** np.arange(self.dimension + 1)
        # A function's entity is the smallest on which it does not vanish.
        function_entities = np.where(np.abs(self.nodal_values) > 1e-12, node_entities[:, None], 99).min(axis=0)
        nodes = np.empty(lattice.shape)
        nodes[np.argsort(function_entities, kind="stable")] = lattice[np.argsort(node_entities, kind="stable")]
        return nodes

    @cached_property
    def _nodal_table(self) -> Floats:
        derivatives = [get_differentiation_matrix(self.dimension, self.order, axis) for axis in range(self.dimension)]
        return np.hstack([self.nodal_values, *(derivative @ self.nodal_values for derivative in derivatives)])

    def __reduce__(self) -> tuple[Any, ...]:
        return get_element, (self.dimension, self.order)


@cache
def get_element(dimension: int, order: int) -> Element:
    if dimension == 1:
        return Element(dimension, order, _tabulate_segment_functions(order))
    import ngsolve

    space = _create_h1_space(np.arange(dimension + 1)[None], order)
    element = space.GetFE(ngsolve.ElementId(ngsolve.VOL, 0))
    values = [np.array(element.CalcShape(*node[:-1])) for node in get_lattice(dimension, order).tolist()]
    return Element(dimension, order, np.array(values))


def _tabulate_segment_functions(order: int) -> Floats:
    """Return the two linear functions and then the integrated Legendre polynomials, at the nodes of `get_lattice`."""
    lattice = get_lattice(1, order)
    coefficients = legendre.legint(np.eye(order), lbnd=-1)[:, 1:] / 4
    bubbles = legendre.legvander(lattice[:, 1] - lattice[:, 0], len(coefficients) - 1) @ coefficients
    bubbles[[0, -1]] = 0
    return np.hstack([lattice, bubbles])


@dataclass(frozen=True, eq=False)
class Space:
    """Continuous piecewise polynomials on a mesh. The first degrees of freedom are the values at its vertices."""

    element: Element
    cell_dofs: Indices
    """Shape (cells, shape functions)."""
    size: int

    @classmethod
    def from_cells(cls, cells: Indices, order: int) -> Space:
        element = get_element(cells.shape[1] - 1, order)
        if element.dimension == 1:
            vertex_count = int(cells.max()) + 1
            bubbles = vertex_count + np.arange(len(cells) * (order - 1)).reshape(len(cells), -1)
            return cls(element, np.hstack([cells, bubbles]).astype(np.int32), vertex_count + bubbles.size)
        space = _create_h1_space(cells, order)
        dofs = itertools.chain.from_iterable(cell.dofs for cell in space.Elements())
        return cls(element, np.fromiter(dofs, np.int32).reshape(len(cells), -1), space.ndof)

    def find_dofs(self, subspace: Space) -> Indices:
        """Return the index here of each degree of freedom of a `subspace` of lower order on the same mesh."""
        indices = np.empty(subspace.size, dtype=int)
        indices[subspace.cell_dofs] = self.cell_dofs[:, self.element.find_functions(subspace.element.order)]
        return indices

    @cached_property
    def owners(self) -> tuple[Indices, Indices]:
        """For each degree of freedom, one cell that has it and its index among that cell's shape functions."""
        entries = np.empty(self.size, dtype=int)
        entries[self.cell_dofs.ravel()] = np.arange(self.cell_dofs.size)
        return np.divmod(entries, self.cell_dofs.shape[1])


def _create_h1_space(cells: Indices, order: int) -> Any:
    """Only the topology is used, so the vertices need no coordinates."""
    import netgen.meshing
    import ngsolve

    dimension = cells.shape[1] - 1
    mesh = netgen.meshing.Mesh(dim=dimension)
    mesh.AddPoints(np.zeros((cells.max() + 1, 3)))
    region = mesh.AddRegion("domain", dim=dimension)
    mesh.AddElements(dim=dimension, index=region, data=np.ascontiguousarray(cells, dtype=np.int32), base=0)
    return ngsolve.H1(ngsolve.Mesh(mesh), order=order)


@cache
def get_gauss_rule(dimension: int, degree: int) -> tuple[Floats, Floats]:
    """Return barycentric points and weights that sum to 1/d!, exact for polynomials of `degree`."""
    if dimension == 0:
        return np.ones((1, 1)), np.ones(1)
    if dimension == 1:
        nodes, weights = legendre.leggauss(degree // 2 + 1)
        return np.column_stack([1 + nodes, 1 - nodes]) / 2, weights / 2
    import ngsolve

    rule = ngsolve.IntegrationRule(ngsolve.TRIG if dimension == 2 else ngsolve.TET, degree)
    points = np.array(rule.points)
    return np.column_stack([points, 1 - points.sum(axis=1)]), np.array(rule.weights)
