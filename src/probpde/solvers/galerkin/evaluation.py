"""The matrices that apply pointwise functionals in space to a state."""

import numpy as np
import scipy.sparse

from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Functionals, Term
from probpde.numerics.simplex import evaluate_lagrange_basis, get_differentiation_matrix, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.integrals import Slot
from probpde.solvers.galerkin.space import Element

# Larger sets of functionals are evaluated once, for a plot or an export, and are not worth keeping.
_MAX_CACHED_ROWS = 20_000


def build_evaluation_matrix(
    discretisation: Discretisation, functionals: Functionals, values: Values
) -> scipy.sparse.csr_array:
    """Return the matrix of the pointwise rows of `functionals`, with shape (points, unknowns)."""
    if len(functionals.points) > _MAX_CACHED_ROWS:
        return _build_matrix(discretisation, functionals, values)
    key = functionals.terms, functionals.points.tobytes(), functionals.weights.tobytes()
    return discretisation.evaluation_matrices.get_or_compute(
        key, lambda: _build_matrix(discretisation, functionals, values)
    )


def build_slot_functionals(slot: Slot, points: Floats) -> Functionals:
    orders = tuple(int(axis + 1 == slot.kind) for axis in range(points.shape[1]))
    return Functionals.from_term(Term(slot.variable, orders), points)


def _build_matrix(discretisation: Discretisation, functionals: Functionals, values: Values) -> scipy.sparse.csr_array:
    point_count = len(functionals.points)
    shape = point_count, discretisation.size
    if not point_count:
        return scipy.sparse.csr_array(shape)
    has_derivatives = any(any(term.orders) for term in functionals.terms)
    # A derivative jumps at an interface, so it must come from the side whose coefficients the formulas select.
    is_field_term = np.array([term.field < len(discretisation.spaces) for term in functionals.terms], dtype=bool)
    is_located = functionals.weights[:, is_field_term].any(axis=1)
    cells = np.zeros(point_count, dtype=int)
    barycentric = np.zeros((point_count, discretisation.mesh.dimension + 1))
    cells[is_located], barycentric[is_located] = discretisation.locate_points(
        functionals.points[is_located], values if has_derivatives else None
    )
    matrix = scipy.sparse.csr_array(shape)
    for variable in sorted({term.field for term in functionals.terms}):
        columns = [column for column, term in enumerate(functionals.terms) if term.field == variable]
        is_used = functionals.weights[:, columns].any(axis=1)
        weights = functionals.weights[is_used][:, columns]
        if variable < len(discretisation.spaces):
            space = discretisation.spaces[variable]
            unknowns = discretisation.starts[variable] + space.cell_dofs[cells[is_used]]
            entries = np.zeros(unknowns.shape)
            for column, term_weights in zip(columns, weights.T, strict=True):
                orders = functionals.terms[column].orders
                entries += term_weights[:, None] * _differentiate_basis(
                    discretisation.mesh.geometry, space.element, cells[is_used], barycentric[is_used], orders
                )
        else:
            unknowns = np.full((len(weights), 1), discretisation.starts[variable])
            entries = weights.sum(axis=1)
        row_starts = np.r_[0, np.cumsum(is_used) * unknowns.shape[1]]
        part = scipy.sparse.csr_array((entries.ravel(), unknowns.ravel(), row_starts), shape=shape)
        matrix = matrix + part if matrix.nnz else part
    return matrix


def _differentiate_basis(
    geometry: BaseMesh, element: Element, cells: Indices, barycentric: Floats, orders: tuple[int, ...]
) -> Floats:
    """Return one derivative of each shape function at one point in each of `cells`, with shape (points, functions).

    The outermost derivative is exact. In a curved cell the inner ones are interpolated, which includes the curvature.
    """
    dimension = geometry.dimension
    rows = evaluate_lagrange_basis(barycentric, element.order)
    axes = np.repeat(np.arange(dimension), orders)
    for depth, axis in enumerate(axes):
        if depth and len(geometry.curved_cells):
            lattice = get_lattice(dimension, element.order)
            jacobians = geometry.compute_jacobians(np.repeat(cells, len(lattice)), np.tile(lattice, (len(cells), 1)))
        else:
            jacobians = geometry.compute_jacobians(cells, barycentric)
        factors = np.linalg.inv(jacobians)[:, axis].T.reshape(dimension, len(cells), -1 if len(cells) else 1)
        parts = [
            (rows * factors[index]) @ get_differentiation_matrix(dimension, element.order, index)
            for index in range(dimension)
        ]
        rows = np.sum(parts, axis=0)
    return rows @ element.nodal_values
