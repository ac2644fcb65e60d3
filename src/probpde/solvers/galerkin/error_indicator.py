"""Each cell's part in the error, by the adjoint-weighted residual.

The finer solve leaves a residual only on its additional basis functions. Times the adjoint of an output there, it is
their contribution to that output's error. In time, each resolvent gives the adjoint for one time scale.
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse

from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.functionals import Functionals
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.evaluation import build_evaluation_matrix
from probpde.solvers.galerkin.mesh import get_vertex_pairs
from probpde.solvers.galerkin.posterior import GalerkinField, GalerkinMean
from probpde.solvers.galerkin.reduced_basis import Resolvent

# Random combinations of the outputs whose adjoints are solved.
_ADJOINT_COUNT = 4
# The adjoints only rank the cells.
_ADJOINT_TOLERANCE = 1e-3
# With observations, this is the weight of the error over the whole domain, which verification needs too.
_DOMAIN_WEIGHT = 0.15


def estimate_cell_errors(
    field: GalerkinField, resolvents: Sequence[Resolvent], times: Floats, outputs: Sequence[Functionals]
) -> Floats:
    """Return each cell's fraction of the error.

    Args:
        field: The solution and its finer solve.
        resolvents: Those of the finer solve.
        times: Ascending times at which the error matters. A steady problem has any one.
        outputs: The linearised observations. Each block counts equally.
    """
    finer = field.finer_mean.discretisation
    errors = field.compute_error_states(times)
    sizes = _compute_variable_sizes(finer, field.finer_mean.compute_states(times))
    is_added = np.ones(finer.size, dtype=bool)
    is_added[finer.find_unknowns(field.mean.discretisation)] = False
    unknown_volumes = np.abs(_build_incidence_matrix(finer).T @ _compute_cell_weights(finer))
    goals = [(_DOMAIN_WEIGHT if outputs else 1.0, (errors * unknown_volumes / sizes**2).T)]
    goals += [((1 - _DOMAIN_WEIGHT) / len(outputs), _combine_outputs(field, block)) for block in outputs]
    fractions = np.zeros(finer.size)
    for index, (weight, rhs) in enumerate(goals):
        contributions = np.zeros(finer.size)
        for resolvent, rows in zip(resolvents, _assign_times(finer, resolvents, times), strict=True):
            residuals = resolvent.matrix @ errors[rows].T
            adjoints = resolvent.solver.solve_transposed(rhs if index else rhs[:, rows], _ADJOINT_TOLERANCE)
            if index:
                products = np.linalg.norm(residuals, axis=1) * np.linalg.norm(adjoints, axis=1)
            else:
                products = np.linalg.norm(residuals * adjoints, axis=1)
            contributions += np.nan_to_num(products * is_added, posinf=0)
        fractions += weight * contributions / (contributions.sum() + 1e-300)
    incidence = _build_incidence_matrix(finer)
    return incidence @ (fractions / np.maximum(incidence.sum(axis=0), 1))


def estimate_edge_errors(finer_mean: GalerkinMean, times: Floats) -> Floats:
    """Return the relative size of the basis function that the finer solve adds on each edge; shape (cells, edges)."""
    finer = finer_mean.discretisation
    states = finer_mean.compute_states(times)
    coefficients = np.linalg.norm(states, axis=0) / _compute_variable_sizes(finer, states)
    pairs = get_vertex_pairs(finer.mesh.dimension)
    errors = np.zeros((len(finer.mesh), len(pairs)))
    for start, space in zip(finer.starts, finer.spaces, strict=False):
        element = space.element
        is_added = np.isclose(element.nodes[:, pairs].sum(axis=2), 1) & (element.degrees == element.order)[:, None]
        errors += coefficients[start + space.cell_dofs[:, is_added.argmax(axis=0)]]
    return errors


def _assign_times(finer: Discretisation, resolvents: Sequence[Resolvent], times: Floats) -> list[Indices]:
    """Return the indices of the times for each resolvent: those nearest to its time scale, and at least one."""
    time = finer.pde_system.time
    if time is None:
        return [np.arange(len(times))]
    shifts = np.array([resolvent.shift for resolvent in resolvents])
    distances = np.abs(np.log(np.outer(shifts, np.maximum(times - time.start, time.resolution))))
    is_nearest = distances == distances.min(axis=0)
    return [np.flatnonzero(row | (own == own.min())) for row, own in zip(is_nearest, distances, strict=True)]


def _combine_outputs(field: GalerkinField, outputs: Functionals) -> Floats:
    """Return random combinations of `outputs` as right-hand sides, with shape (finer unknowns, combinations)."""
    finer = field.finer_mean
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(outputs), _ADJOINT_COUNT))
    point_weights = signs if outputs.sums is None else outputs.sums.T @ signs
    rhs = np.zeros((finer.discretisation.size, _ADJOINT_COUNT))
    for part in finer.split_functionals(outputs)[1].values():
        sensors, sensor_indices = part.find_unique_rows()
        sensor_weights = np.column_stack([np.bincount(sensor_indices, column) for column in point_weights.T])
        rhs += build_evaluation_matrix(finer.discretisation, sensors, finer.values).T @ sensor_weights
    return rhs


def _compute_variable_sizes(discretisation: Discretisation, states: Floats) -> Floats:
    """Return for each unknown the variation of its variable, or infinity for one that is constant."""
    is_nodal = discretisation.layout.degrees <= 1
    sizes = []
    for variable in range(len(discretisation.starts) - 1):
        rows = discretisation.get_slice(variable)
        coefficients = states[:, rows]
        variation = (
            coefficients[:, is_nodal[rows]].std() + np.abs(coefficients[:, ~is_nodal[rows]]).sum() / coefficients.size
        )
        is_constant = variation <= 1e-9 * np.abs(coefficients).max() + 1e-140
        sizes.append(np.inf if is_constant or variable >= len(discretisation.pde_system.variables) else variation)
    return np.array(sizes)[discretisation.state_variables]


def _compute_cell_weights(discretisation: Discretisation) -> Floats:
    """Return each cell's fraction of the domain, on the scales of its axes."""
    mesh = discretisation.mesh
    centres = mesh.geometry.corners.mean(axis=1)
    weights = mesh.volumes / np.where(discretisation.pde_system.domain.logarithmic, centres, 1).prod(axis=1)
    return weights / weights.sum()


def _build_incidence_matrix(discretisation: Discretisation) -> scipy.sparse.csr_array:
    """Return 1 for each cell and each unknown of a field whose basis function is not zero in it."""
    pairs = zip(discretisation.starts, discretisation.spaces, strict=False)
    unknowns = np.hstack([start + space.cell_dofs for start, space in pairs])
    row_starts = unknowns.shape[1] * np.arange(len(unknowns) + 1)
    shape = len(unknowns), discretisation.size
    return scipy.sparse.csr_array((np.ones(unknowns.size), unknowns.ravel(), row_starts), shape=shape)
