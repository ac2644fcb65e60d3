"""RBF-FD weights: any functional as a sparse combination of the local engine's unknowns.

The unknowns are those of each field in turn (see `stencil_nodes`), and then the scalars.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from probpde.gp.devices import get_device
from probpde.gp.kernels import Polyharmonic
from probpde.gp.stencils import StencilSolver, StencilWeights, list_monomials
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Mask, Values, split_into_slices
from probpde.numerics.caching import BoundedCache
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.collocation.coordinate_maps import map_functionals
from probpde.solvers.local_engine.cell_tree import CellTree
from probpde.solvers.local_engine.neighbour_search import POINT_CHUNK_SIZE, NeighbourSearch
from probpde.solvers.local_engine.stencil_nodes import FieldUnknowns, StencilNodes, list_field_unknowns
from probpde.solvers.scaling import get_highest_order

# Both are indexed by dimension.
_NEIGHBOURS_PER_MONOMIAL = {1: 1.5, 2: 2.5, 3: 3.0}
_EXTRA_DEGREES = {1: 3, 2: 2, 3: 1}
_MAX_CACHED_STENCIL_SETS = 12
_MAX_CACHED_MATRICES = 14
_MAX_CACHED_MATRIX_ENTRIES = 10_000_000


@dataclass(frozen=True)
class _Stencils:
    """The stencils at some points. Many are congruent apart from their size, so each shape is stored once."""

    columns: Indices
    """Shape (points, stencil size): indices into one field's unknowns."""
    shapes: StencilWeights
    shape_index: Indices
    """Shape (points,): indices into `shapes`."""
    scales: Floats
    """Shape (points, terms): the factors from a stencil of unit radius to grid coordinates."""


def create_stencil_solver(pde_system: PdeSystem) -> StencilSolver:
    """Choose a kernel smooth enough for the highest derivative, exact for polynomials of a few degrees more."""
    dimension = pde_system.domain.dimension
    order = max(2, get_highest_order(pde_system))
    degree = order + _EXTRA_DEGREES[dimension]
    if dimension == 1 and pde_system.has_waves and order == 2:
        # A wave's error accumulates for as long as it travels.
        degree += 2
    return StencilSolver(Polyharmonic(2 * order + 1), degree, get_device(pde_system.solver_settings.device))


class StencilOperator:
    """Builds the sparse matrices that evaluate functionals from the unknowns, and estimates their truncation error.

    Attributes:
        unknown_count: The number of unknowns, which is the length of each of the following arrays.
        node: Each unknown's index into the `StencilNodes`.
        field: Each unknown's field. The scalars are numbered after the fields.
        is_value: False for an unknown that is a normal derivative.
    """

    def __init__(
        self, pde_system: PdeSystem, tree: CellTree, nodes: StencilNodes, values: Values, stencil_solver: StencilSolver
    ) -> None:
        self._tree = tree
        self._nodes = nodes
        self._values = values
        self._stencil_solver = stencil_solver
        self._monomial_count = len(list_monomials(tree.dimension, stencil_solver.degree))
        self._stencil_size = round(_NEIGHBOURS_PER_MONOMIAL[tree.dimension] * self._monomial_count)
        self._field_count = len(pde_system.fields)
        self._field_unknowns = list_field_unknowns(pde_system, nodes.condition_counts)
        # Fields with the same unknowns share the stencils of the first of them.
        patterns = [unknowns.derivative_order.tobytes() for unknowns in self._field_unknowns]
        self._representative_fields = [patterns.index(pattern) for pattern in patterns]

        # A scalar counts as a value at the largest cell's node, for code that weights unknowns by their cells.
        scalar_unknown = FieldUnknowns(np.array([nodes.cell_sizes.argmax()]), np.zeros(1, dtype=int))
        blocks = self._field_unknowns + [scalar_unknown] * len(pde_system.scalars)
        self._block_starts = np.cumsum([0, *(len(block.node) for block in blocks)])
        self.node: Indices = np.concatenate([block.node for block in blocks])
        self.field: Indices = np.repeat(np.arange(len(blocks)), np.diff(self._block_starts))
        self.is_value: Mask = np.concatenate([block.derivative_order for block in blocks]) == 0
        self.unknown_count = len(self.node)

        self._search = NeighbourSearch(pde_system, tree, nodes, self._field_unknowns, values, self._stencil_size)
        self._original_search = self._search
        self._moved_points: Floats = np.empty(0)
        self._original_points: Floats = np.empty(0)
        # Not a `BoundedCache`: stencils are expensive to compute, so they are pickled for the workers.
        self._stencil_cache: dict[object, _Stencils] = {}
        self._matrix_cache = BoundedCache[object, scipy.sparse.csr_array](
            _MAX_CACHED_MATRICES + len(pde_system.scalars)
        )

    def is_field_value(self, field_index: int) -> Mask:
        """Mark the unknowns that are values of one field or scalar."""
        return self.is_value & (self.field == field_index)

    def reuse_neighbours(self, original: StencilOperator, points: Floats, original_points: Floats) -> None:
        """Select neighbours as `original` does, whose nodes are these before they moved.

        Args:
            original: The operator on the nodes before they moved.
            points: The collocation points after the move.
            original_points: Where the last `len(original_points)` of `points` were before it.
        """
        self._original_search = original._search
        self._moved_points = points
        self._original_points = original_points

    def build_matrix(self, functionals: Functionals) -> scipy.sparse.csr_array:
        """Return the matrix, of shape (functionals, unknowns), that evaluates `functionals`.

        Newton's method and the samplers evaluate the same functionals repeatedly, so the last few are cached.
        """
        if not functionals.terms:
            return scipy.sparse.csr_array((len(functionals), self.unknown_count))
        field_count = len({term.field for term in functionals.terms if term.field < self._field_count})
        if len(functionals.points) * field_count * self._stencil_size > _MAX_CACHED_MATRIX_ENTRIES:
            return functionals.apply_sums(self._assemble_matrix(functionals.pointwise))
        key = functionals.terms, functionals.points.tobytes(), functionals.weights.tobytes()
        matrix = self._matrix_cache.get_or_compute(key, lambda: self._assemble_matrix(functionals.pointwise))
        return functionals.apply_sums(matrix)

    def build_leave_one_out_matrix(self, field_index: int, functionals: Functionals) -> scipy.sparse.csr_array:
        """Return the matrix, of shape (points, unknowns), of leave-one-out residuals for field `field_index`.

        Row i gives the value at the node nearest to `functionals.points[i]`, minus its interpolant from the other
        nodes of that stencil. It is used as a hyperviscosity term and as an interpolation error indicator.
        """
        stencils = next(stencils for index, _, stencils in self._split_by_field(functionals) if index == field_index)
        entries = stencils.shapes.leave_one_out_weights[stencils.shape_index, 0]
        columns = stencils.columns + int(self._block_starts[field_index])
        return self._to_sparse_matrix(entries / entries[:, :1], columns)

    def compute_truncation_variance(
        self, functionals: Functionals, solution: Floats, solution_indices: Indices | None = None
    ) -> Floats:
        """Return the variance of the truncation error of `build_matrix(functionals)`.

        Args:
            functionals: The functionals whose stencils are assessed.
            solution: Shape (unknowns,) or (solutions, unknowns). It sets the kernel's amplitude on each stencil.
            solution_indices: Shape (points,): which row of `solution` applies at each point.

        Returns:
            Shape (functionals,), or (solutions, functionals) for several solutions without `solution_indices`.
        """
        point_count = len(functionals.points)
        batch_shape = solution.shape[:-1] if solution_indices is None else ()
        variance = np.zeros((*batch_shape, point_count))
        for field_index, weights, stencils in self._split_by_field(functionals):
            for rows in split_into_slices(point_count, POINT_CHUNK_SIZE):
                columns = stencils.columns[rows] + self._block_starts[field_index]
                shape_index = stencils.shape_index[rows]
                if solution_indices is None:
                    neighbour_values = solution[..., columns]
                else:
                    neighbour_values = solution[solution_indices[rows, None], columns]
                residuals = np.einsum(
                    "nsk,...nk->...ns", stencils.shapes.leave_one_out_weights[shape_index], neighbour_values
                )
                covariance = stencils.shapes.covariance[shape_index]
                unit_variance = np.einsum("ns,nst,nt->n", weights[rows], covariance, weights[rows])
                variance[..., rows] += (residuals**2).mean(axis=-1) * np.abs(unit_variance)
        if functionals.sums is None:
            return variance
        return (functionals.sums.power(2) @ variance.T).T

    def is_underdetermined(self, points: Floats) -> Mask:
        """Whether a thin layer leaves a stencil so few nodes that a polynomial fits them all, and shows no error."""
        _, is_valid = self._search.find_neighbours(0, points, self._values)
        return is_valid.sum(axis=1) < self._monomial_count + 2

    def _assemble_matrix(self, functionals: Functionals) -> scipy.sparse.csr_array:
        field_parts = self._split_by_field(functionals)
        point_count = len(functionals.points)
        offsets = np.cumsum([0, *(stencils.columns.shape[1] for _, _, stencils in field_parts)])
        entries = np.empty((point_count, offsets[-1]))
        columns = np.empty((point_count, offsets[-1]), dtype=np.int32)
        for (field_index, weights, stencils), (start, stop) in zip(
            field_parts, itertools.pairwise(offsets), strict=True
        ):
            block_start = int(self._block_starts[field_index])
            block_columns = columns[:, start:stop]
            np.add(stencils.columns, block_start, out=block_columns)
            for rows in split_into_slices(point_count, POINT_CHUNK_SIZE):
                stencil_weights = stencils.shapes.weights[stencils.shape_index[rows]]
                term_weights = weights[rows]
                row_entries = np.einsum("nt,ntk->nk", term_weights, stencil_weights)
                entries[rows, start:stop] = row_entries
        matrix = self._to_sparse_matrix(entries, columns)
        for term, weights in zip(functionals.terms, functionals.weights.T, strict=True):
            is_scalar = term.field >= self._field_count
            if is_scalar and not any(term.orders):
                used_rows = np.flatnonzero(weights)
                scalar_columns = np.full(len(used_rows), self._block_starts[term.field])
                matrix += scipy.sparse.csr_array((weights[used_rows], (used_rows, scalar_columns)), shape=matrix.shape)
        return matrix

    def _to_sparse_matrix(self, entries: Floats, columns: Indices) -> scipy.sparse.csr_array:
        """Convert `entries` and their `columns`, both of shape (rows, entries per row), to CSR."""
        row_count, row_length = entries.shape
        index_type = np.int32 if entries.size < 2**31 else np.int64
        row_starts = row_length * np.arange(row_count + 1, dtype=index_type)
        shape = row_count, self.unknown_count
        matrix = scipy.sparse.csr_array((entries.ravel(), columns.ravel(), row_starts), shape=shape)
        matrix.sort_indices()
        return matrix

    def _split_by_field(self, functionals: Functionals) -> list[tuple[int, Floats, _Stencils]]:
        """Return each field that `functionals` use, the weights of its terms at unit radius, and its stencils."""
        tree = self._tree
        on_grid = map_functionals(functionals.pointwise, tree.coordinate_maps, (1 / tree.root_counts).tolist())
        field_terms = [term for term in on_grid.terms if term.field < self._field_count]
        representatives = self._representative_fields
        parts = []
        for field_index in sorted({term.field for term in field_terms}):
            representative = representatives[field_index]
            shared_terms = {
                Term(0, term.orders) for term in field_terms if representatives[term.field] == representative
            }
            terms = tuple(sorted(shared_terms))
            stencils = self._get_stencils(representative, functionals.points, terms)
            weights = np.zeros(stencils.scales.shape)
            for term, column in zip(on_grid.terms, on_grid.weights.T, strict=True):
                if term.field == field_index:
                    weights[:, terms.index(Term(0, term.orders))] = column
            parts.append((field_index, weights * stencils.scales, stencils))
        return parts

    def _get_stencils(self, field_index: int, points: Floats, terms: tuple[Term, ...]) -> _Stencils:
        cache = self._stencil_cache
        key = field_index, terms, points.tobytes()
        stencils = cache.pop(key, None)
        if stencils is None:
            if len(cache) >= _MAX_CACHED_STENCIL_SETS:
                del cache[next(iter(cache))]
            stencils = self._compute_stencils(field_index, points, terms)
        cache[key] = stencils
        return stencils

    def _compute_stencils(self, field_index: int, points: Floats, terms: tuple[Term, ...]) -> _Stencils:
        unique_indices, inverse = _find_unique_points(points)
        original = self._original_search
        original_points = self._original_points
        moved_count = len(original_points) if np.array_equal(points, self._moved_points) else 0
        quadrature_count = len(points) - moved_count
        if not quadrature_count:
            columns, is_valid = original.find_neighbours(field_index, original_points[unique_indices], original.values)
        elif not moved_count:
            columns, is_valid = original.find_neighbours(field_index, points[unique_indices], self._values)
        else:
            quadrature = self._search.find_neighbours(field_index, points[:quadrature_count], self._values)
            moved = original.find_neighbours(field_index, original_points, original.values)
            # A node that is also a quadrature point keeps the stencil of its own row.
            unique_indices[inverse[quadrature_count:]] = np.arange(quadrature_count, len(points))
            columns = np.vstack([quadrature[0], moved[0]])[unique_indices]
            is_valid = np.vstack([quadrature[1], moved[1]])[unique_indices]
        shapes, shape_index, radii = self._solve_stencils(field_index, points[unique_indices], terms, columns, is_valid)
        term_orders = np.array([float(sum(term.orders)) for term in terms])
        scales = radii[inverse, None] ** -term_orders
        return _Stencils(columns[inverse], shapes, shape_index[inverse], scales)

    def _solve_stencils(
        self, field_index: int, points: Floats, terms: tuple[Term, ...], columns: Indices, is_valid: Mask
    ) -> tuple[StencilWeights, Indices, Floats]:
        """Return the weights of the distinct stencil shapes, and each point's shape index and radius."""
        node, derivative_order = self._field_unknowns[field_index]
        centres = self._tree.to_uniform_coordinates(points)
        unknown_points = self._nodes.grid_points[node]
        multi_indices = list_monomials(points.shape[1], int(derivative_order.max()))
        unknown_terms = tuple(Term(0, orders) for orders in multi_indices)
        # A derivative is stored times its cell's size, so that all unknowns have the field's units.
        directions = self._nodes.grid_normals[node] * self._nodes.cell_sizes[node, None]
        unknown_weights = np.stack(
            [_compute_directional_weights(directions, derivative_order, orders) for orders in multi_indices], axis=-1
        )
        radii = np.empty(len(points))

        def build_neighbour_functionals(rows: slice | Indices) -> Functionals:
            """Return the unknowns of these stencils, scaled to unit radius, and fill in their `radii`."""
            offsets = unknown_points.take(columns[rows], axis=0)
            weights = unknown_weights.take(columns[rows], axis=0)
            offsets -= centres[rows, None]
            is_padding = ~is_valid[rows]
            offsets[is_padding] = 0
            weights[is_padding] = 0
            radius = np.sqrt(np.einsum("nkd,nkd->nk", offsets, offsets).max(axis=1))
            radii[rows] = radius
            offsets /= radius[:, None, None]
            weights /= radius[:, None, None] ** np.sum(multi_indices, axis=1)
            return Functionals(offsets, unknown_terms, weights)

        shapes, shape_index = self._stencil_solver(build_neighbour_functionals, len(points), terms)
        return shapes, shape_index, radii


def _find_unique_points(points: Floats) -> tuple[Indices, Indices]:
    """Return the index and the inverse of `np.unique(points, axis=0)`, which is slow on many points.

    The hashing in `Functionals` may leave duplicates, and here a repeated point must get a single stencil.
    """
    order = np.lexsort(points.T[::-1])
    is_new = np.r_[True, np.diff(points[order], axis=0).any(axis=1)]
    inverse = np.empty(len(points), dtype=int)
    inverse[order] = np.cumsum(is_new) - 1
    return order[is_new], inverse


def _compute_directional_weights(directions: Floats, derivative_order: Indices, orders: tuple[int, ...]) -> Floats:
    """Return the weight of the partial derivative `orders` in each derivative along `directions`."""
    multinomial = math.factorial(sum(orders)) / math.prod(map(math.factorial, orders))
    return (derivative_order == sum(orders)) * multinomial * np.prod(directions**orders, axis=1)
