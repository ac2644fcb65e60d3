"""Dense points at which to evaluate a residual, and its averages over the nodes of a solver.

A source narrower than the node spacing is invisible at the nodes, but its integral shows in the averages.
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse
from scipy.spatial import cKDTree

from probpde.model.geometry.cells import Cells
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values, generate_halton_points
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.collocation.nodes import Grid, Nodes, find_candidate_nodes
from probpde.solvers.collocation.rows import Collocation
from probpde.solvers.feature_detection import estimate_unresolved_fraction

# Subdivision may add as many cells as the grid has, and at least this many.
_MIN_CELL_BUDGET = 600
# In cell widths: the offset between two labels in the neighbour search, which keeps them from being averaged together.
_LABEL_SEPARATION = 1000
# In cell widths: the support of a weak functional's test function.
_TEST_FUNCTION_RADIUS = 1.4


class DenseResidual:
    """`dense` is the `coarse` collocation with more nodes at narrow features, and `averaging` maps its rows back."""

    def __init__(
        self, pde_system: PdeSystem, coarse: Collocation, grid: Grid, values: Values, *, weak: bool = False
    ) -> None:
        """With `weak`, every interior row is an integral against a test function that overlaps its neighbours'."""
        cells = grid.cells.split() if weak else grid.cells
        cell_budget = max(_MIN_CELL_BUDGET, len(grid.cells))
        cells = cells.subdivide_adaptively(
            lambda subcells: estimate_unresolved_fraction(pde_system, subcells, values), cell_budget
        )
        self.is_split = np.bincount(cells.root_indices) > 1
        if len(cells) == len(grid.cells):
            self.dense = coarse
            self.averaging = scipy.sparse.eye_array(len(coarse), format="csr")
            return
        candidates = find_candidate_nodes(pde_system, cells, values)
        boundary = coarse.nodes.boundary if weak else candidates.boundary
        dense_nodes = Nodes(candidates.interior, candidates.cell_indices, boundary, coarse.nodes.interfaces)
        self.dense = Collocation(pde_system, dense_nodes, coarse.rules)

        boundary_averages = _average_boundary(pde_system, grid, coarse.nodes, dense_nodes)
        unchanged = scipy.sparse.eye_array(coarse.first_interior_node - len(coarse.nodes.boundary))
        interior_averages = _average_interior(pde_system, grid, coarse.nodes, dense_nodes, cells, values, weak=weak)
        node_averages = scipy.sparse.block_diag([boundary_averages, unchanged, interior_averages], format="csr")
        block_averages = [
            node_averages[coarse_block.nodes][:, dense_block.nodes]
            for coarse_block, dense_block in zip(coarse.blocks, self.dense.blocks, strict=True)
        ]
        for index in coarse.near_boundary_blocks:
            self.dense.blocks[index] = coarse.blocks[index]
            block_averages[index] = scipy.sparse.eye_array(len(coarse.blocks[index].points))
        scalar_rows = scipy.sparse.eye_array(len(pde_system.scalars))
        self.averaging = scipy.sparse.block_diag([scalar_rows, *block_averages], format="csr")


def _average_boundary(pde_system: PdeSystem, grid: Grid, coarse: Nodes, dense: Nodes) -> scipy.sparse.csr_array:
    """Average within one boundary condition, and preferably among equal normals."""
    labels = [
        np.column_stack([pde_system.conditions.find_condition_indices(nodes.boundary), nodes.boundary.normals / 50])
        for nodes in (coarse, dense)
    ]
    return _build_averaging_matrix(grid, coarse.boundary.points, dense.boundary.points, labels, dense.boundary.areas, 1)


def _average_interior(
    pde_system: PdeSystem, grid: Grid, coarse: Nodes, dense: Nodes, cells: Cells, values: Values, *, weak: bool
) -> scipy.sparse.csr_array:
    """Average within one material."""
    material_labels = pde_system.materials.label_points(np.vstack([coarse.interior, dense.interior]), values)
    material_indices = np.unique(material_labels, return_inverse=True)[1]
    labels = np.split(material_indices, [len(coarse.interior)])
    neighbour_count = 3**pde_system.domain.dimension if weak else 1
    volumes = cells.volumes[dense.cell_indices]
    return _build_averaging_matrix(grid, coarse.interior, dense.interior, labels, volumes, neighbour_count)


def _build_averaging_matrix(
    grid: Grid,
    coarse_points: Floats,
    dense_points: Floats,
    labels: Sequence[Indices],
    sizes: Floats,
    neighbour_count: int,
) -> scipy.sparse.csr_array:
    """Return the matrix, of shape (coarse points, dense points), of weighted averages.

    Args:
        grid: Supplies the coordinates in which distances are measured.
        coarse_points: Shape (coarse points, dimension).
        dense_points: Shape (dense points, dimension).
        labels: Those of the coarse and of the dense points. A point counts only towards points with its label.
        sizes: The volume or area of each dense point.
        neighbour_count: How many coarse points each dense one counts towards. If several, by a bump function.
    """
    shape = len(coarse_points), len(dense_points)
    if not all(shape):
        return scipy.sparse.csr_array(shape)
    coarse_keys = np.column_stack([grid.to_uniform_coordinates(coarse_points), _LABEL_SEPARATION * labels[0]])
    dense_keys = np.column_stack([grid.to_uniform_coordinates(dense_points), _LABEL_SEPARATION * labels[1]])
    distances, rows = cKDTree(coarse_keys).query(dense_keys, k=np.arange(1, min(neighbour_count, shape[0]) + 1))
    if neighbour_count > 1:
        test_values = np.maximum(1 - (distances / _TEST_FUNCTION_RADIUS) ** 2, 0) ** 2
    else:
        test_values = distances < _LABEL_SEPARATION / 2
    weights = sizes[:, None] * test_values
    totals = np.bincount(rows.ravel(), weights.ravel(), shape[0])
    entries = weights / np.where(totals > 0, totals, 1)[rows]
    columns = np.repeat(np.arange(shape[1]), rows.shape[1])
    matrix = scipy.sparse.csr_array((entries.ravel(), (rows.ravel(), columns)), shape=shape)
    matrix.eliminate_zeros()
    return matrix


def compute_relative_residual(pde_system: PdeSystem, values: Values, solution: Mean, cells: Cells) -> float:
    """Return the mean absolute residual over the size of the terms that should cancel, for the worst equation.

    Next to a singularity a smooth function can satisfy the equations at every node and violate them strongly in
    between, and so converge to the solution of another problem. A finer solve may do the same.
    """
    domain = pde_system.domain
    points, weights = domain.sample_cells(cells, generate_halton_points(len(cells), domain.dimension))
    samples = [solution(Functionals.from_points(points[::4], field)) for field in range(len(pde_system.fields))]
    field_sizes = [sample.std() + 1e-6 * np.abs(sample).max() for sample in samples]
    max_residual = 0.0
    for equation in pde_system.equations:
        rows, source = equation.linearise_about_function(solution, points, values)
        residual = solution(rows) + source
        derivatives = np.column_stack([solution(Functionals.from_term(term, points)) for term in rows.terms])
        terms = derivatives * rows.weights
        # A linear solution has no second derivatives to cancel, so add those of a smooth function of its size.
        smooth_derivatives = [field_sizes[term.field] / np.prod(domain.widths**term.orders) for term in rows.terms]
        scale = weights @ (np.abs(terms).sum(axis=1) + np.abs(source) + np.abs(rows.weights) @ smooth_derivatives)
        max_residual = max(max_residual, float(weights @ np.abs(residual) / (scale + 1e-300)))
    return max_residual
