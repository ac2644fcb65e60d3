"""The steady local engine: a Gaussian process on each node's neighbours, on nodes that adapt to the solution.

It handles corners, layers, jumps and narrow sources, where one stationary process is wrong with a small variance.
"""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Self, cast

import numpy as np
from scipy.spatial import cKDTree

from probpde.errors import CheckFailure
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Mean
from probpde.solvers.collocation.equations import CollocationEquations, check_newton_contraction
from probpde.solvers.collocation.nodes import build_cell_finder
from probpde.solvers.local_engine.adaptivity import AbstractTreeEngine
from probpde.solvers.local_engine.error_indicator import AdjointErrorIndicator
from probpde.solvers.local_engine.posterior import LocalField
from probpde.solvers.local_engine.system import Factorisation, LocalSystem
from probpde.solvers.protocols import INCOMPATIBLE_CONDITIONS, NOT_UNIQUE, UNRESOLVED_FEATURE, Difference
from probpde.solvers.scaling import compute_scalar_scales

# The number of refinement passes in one level, times its unknowns.
_PASS_BUDGET = 30_000
_MIN_PASS_COUNT = 2
_MAX_PASS_COUNT = 14
# The mean does not depend on which linearisation led to it, and the covariance needs only a nearby one.
_RELINEARISATION_TOLERANCE = 3e-2
_ADJOINT_RHS_COUNT = 8
# The adjoints of the error indicator only rank the cells.
_ADJOINT_ACCURACY = 0.1
# A test response is only compared with another, but must show a nearly singular mode.
_RESPONSE_ACCURACY = 1e-4
# Where the solution is not unique, the response to a test source changes with every level. It must agree within this
# factor.
_MAX_RESPONSE_RATIO = 2.0
# A test response that iterative refinement changes by more than this fraction is rounding noise.
_MAX_RESPONSE_NOISE = 0.01
# A compatibility source has converged to a nonzero value if it is this many times its change between levels, and is
# above this fraction of the terms in its rows.
_MIN_SOURCE_TO_CHANGE_RATIO = 20
_MAX_RELATIVE_SOURCE = 1e-7
# Adjacent boundary values that differ by more than this fraction of the field's range are a jump.
_MIN_RELATIVE_JUMP = 0.4


class LocalSolver(AbstractTreeEngine):
    initial_cell_counts: ClassVar[Mapping[int, int]] = {1: 12, 2: 130, 3: 340}
    max_point_counts: ClassVar[Mapping[int, int]] = {1: 20_000, 2: 30_000, 3: 7_500}
    _sd_floor_fraction = 0.7

    def build_discrete_equations(self, values: Values) -> CollocationEquations:
        system = self._get_system(values)
        rhs_correction: Floats | float = 0.0
        # A moving jump in a boundary condition crosses a node all at once, so without cell averages the solution
        # would be a step function of the parameters.
        if self.pde_system.boundary_feature_parameters or (
            system.tree is self.tree and self._has_feature_moved(values)
        ):
            rhs_correction = system.compute_averaging_correction(values, self._averaging_state)
        factorise = partial(Factorisation, system)
        return CollocationEquations(system.collocation, values, factorise, _RELINEARISATION_TOLERANCE, rhs_correction)

    def solve(self, values: Values) -> LocalField:
        if self._last_solve is None or self._last_solve[0] != values:
            self._last_solve = dict(values), super().solve(values)
        return cast(LocalField, self._last_solve[1])

    def _find_failure(self, finer_solver: Self, values: Values) -> CheckFailure | None:
        field = self.solve(values)
        finer_field = finer_solver.solve(values)
        has_unresolved_moved_feature = (
            finer_solver.tree is finer_field.system.tree
            and not self.pde_system.boundary_feature_parameters
            and finer_solver._has_feature_moved(values)
        )
        if has_unresolved_moved_feature or self._is_feature_unresolved(finer_solver):
            return UNRESOLVED_FEATURE
        response_ratio = _compute_response_norm(finer_field) / _compute_response_norm(field)
        if not 1 / _MAX_RESPONSE_RATIO < response_ratio < _MAX_RESPONSE_RATIO:
            return NOT_UNIQUE
        if _has_incompatible_point_condition(finer_field, field):
            return INCOMPATIBLE_CONDITIONS
        if linearisation_state := self.get_linearisation_mean(values):
            return _check_newton_step(finer_field, linearisation_state, values)
        return None

    def _estimate_cell_errors(self, values: Values) -> tuple[LocalSystem, Floats]:
        pde_system = self.pde_system
        field = self.solve(values)
        indicator = AdjointErrorIndicator(field.system, _ADJOINT_RHS_COUNT)
        indicator.add_fields(len(pde_system.fields))
        if pde_system.scalars:
            scales = compute_scalar_scales(pde_system, values, field.evaluate_mean, _compute_field_scales(field))
            indicator.add_scalars(scales.min() / scales)
        if self.for_inference:
            for observation in pde_system.observations:
                _, functionals = observation.evaluate(values, field.evaluate_mean)
                indicator.add_functionals(functionals)
        solve_adjoint = partial(field.factorisation.solve_adjoint, accuracy=_ADJOINT_ACCURACY)
        row_sd = np.sqrt(field.row_variance)
        return field.system, indicator.compute_error_fractions(solve_adjoint, row_sd, _compute_scalar_row_sd(field))

    def _find_boundary_jump_cells(self, values: Values) -> Indices:
        """A front that starts from a jump in the boundary values is shifted by about the size of the cells there.

        The stencils underestimate that error, and if a level left those cells unsplit, verification would not see it.
        """
        if self.pde_system.is_linear:
            return super()._find_boundary_jump_cells(values)
        field = self.solve(values)
        system = field.system
        boundary = system.nodes.boundary
        if system.tree.dimension != 2 or len(boundary) < 2:
            return super()._find_boundary_jump_cells(values)
        grid_points = system.tree.to_uniform_coordinates(boundary.points)
        _, neighbours = cKDTree(grid_points).query(grid_points, k=[2])
        nodal_values = np.array(
            [field.deviation[system.operator.is_field_value(index)] for index in range(len(self.pde_system.fields))]
        )
        differences: Floats = nodal_values[:, : len(boundary)] - nodal_values[:, neighbours[:, 0]]
        ranges: Floats = np.ptp(nodal_values, axis=1, keepdims=True)
        relative_differences = np.abs(differences) / (ranges + 1e-300)
        jumps = relative_differences.max(axis=0)
        order = np.argsort(-jumps, kind="stable")
        return boundary.cell_indices[order[: np.sum(jumps > _MIN_RELATIVE_JUMP)]]

    def _choose_pass_count(self) -> int:
        affordable_count = _PASS_BUDGET / self._system.operator.unknown_count / 4 ** (self.tree.dimension - 2)
        return int(np.clip(affordable_count, _MIN_PASS_COUNT, _MAX_PASS_COUNT))

    def _needs_new_nodes(self, changed_parameters: set[str]) -> bool:
        """Only a feature of the operator does. One of the right-hand side is averaged over large cells instead."""
        return bool(changed_parameters & self.pde_system.feature_parameters & set(self.pde_system.operator_parameters))


def _compute_field_scales(field: LocalField) -> Floats:
    """Return each field's sd over the nodes, kept above the rounding error of its offset."""
    operator = field.system.operator
    field_count = len(field.system.pde_system.fields)
    field_sd = [field.deviation[operator.is_field_value(index)].std() for index in range(field_count)]
    return np.add(field_sd, 1e-9 * np.abs(field.offsets[:field_count]) + 1e-100)


def _compute_scalar_row_sd(field: LocalField) -> Floats:
    """Return the sd of the truncation error that each scalar's equation has in each cell; shape (scalars, cells)."""
    system = field.system
    collocation = system.collocation
    row_sd = np.zeros((len(system.pde_system.scalars), len(system.tree)))
    point_count = collocation.quadrature_point_count
    if point_count:
        variances = system.operator.compute_truncation_variance(field.rows.pointwise, field.deviation)
        point_sd = np.abs(collocation.sums.data[:point_count]) * np.sqrt(variances[:point_count])
        rows = collocation.sums.indices[:point_count]
        cells = build_cell_finder(system.tree)(collocation.evaluation_points[:point_count])
        np.add.at(row_sd, (rows, cells), point_sd)
    return row_sd


def _compute_response_norm(field: LocalField) -> float:
    """Return the RMS response of the first field to an asymmetric test source, or NaN if it is rounding noise."""
    system = field.system
    domain = system.pde_system.domain
    unknown_count = system.operator.unknown_count
    unit_coordinates = (system.collocation.points - domain.lower) / domain.widths
    wavenumbers = np.sqrt(np.arange(2, domain.dimension + 2))
    source = np.exp(np.sin(2.5 * unit_coordinates @ wavenumbers))
    orders = np.array([form.order for form in system.pde_system.equations])
    is_highest_order_row = (system.row_equation >= 0) & (orders[system.row_equation] == orders.max())
    rhs = source * is_highest_order_row
    response = field.factorisation.solve(rhs, _RESPONSE_ACCURACY)[:unknown_count]
    if system.pde_system.scalars:
        # A constraint may leave the rows singular to rounding, and then the response is noise at every level.
        refined_response = field.factorisation.solve_with_refinement(rhs)[0][:unknown_count]
        if np.abs(refined_response - response).max() > _MAX_RESPONSE_NOISE * np.abs(response).max():
            return np.nan
    weights = system.compute_norm_weights(0)
    return float(np.sqrt(weights @ response**2 / weights.sum())) + 1e-300


def _has_incompatible_point_condition(finer_field: LocalField, field: LocalField) -> bool:
    """Return whether the uniform source that a point condition needs has converged to a nonzero value."""
    sources = finer_field.compatibility_sources
    changes = np.abs(sources - field.compatibility_sources)
    if not len(sources) or np.all(np.abs(sources) < _MIN_SOURCE_TO_CHANGE_RATIO * changes):
        return False
    system = finer_field.system
    row_sources = (system.row_equation[:, None] == system.point_constrained_fields) @ sources
    median_magnitude = np.median(finer_field.compute_row_magnitudes()[np.nonzero(row_sources)])
    return bool(np.abs(row_sources).max() > _MAX_RELATIVE_SOURCE * median_magnitude)


def _check_newton_step(finer_field: LocalField, linearisation_state: Mean, values: Values) -> CheckFailure | None:
    """`finer_field` is one Newton step from `linearisation_state`. Check that the next step would be small."""
    collocation = finer_field.system.collocation
    factorisation = finer_field.factorisation
    state = collocation.evaluate_state(linearisation_state)
    homogeneous_solution = factorisation(np.zeros(len(collocation)), values).evaluate_mean
    step = collocation.evaluate_state(finer_field.evaluate_mean) - state

    def compute_response(rhs: Floats) -> Mean:
        return Difference(factorisation(rhs, values).evaluate_mean, homogeneous_solution)

    return check_newton_contraction(collocation, values, state, step, compute_response)
