"""Polynomial, kernel and spline surrogates of the solver, with which thousands of draws need dozens of solves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.forward.forward_model import ForwardModel, has_no_solution, uses_adaptive_integrator
from probpde.inference.forward.parameter_space import transform_to_normal, transform_to_parameters
from probpde.inference.optimisation.parameter_modes import ParameterMode
from probpde.inference.sampling.folds import Fold, fit_fold
from probpde.inference.sampling.multiquadric import MultiquadricRegression
from probpde.inference.sampling.polynomials import PolynomialRegression, compute_principal_components, count_monomials
from probpde.numerics.arrays import Floats, Indices, Mask, split_into_slices
from probpde.solvers.protocols import SupportsContinuation

_POLYNOMIAL_DEGREES = (2, 3, 5, 8)
_MAX_MONOMIAL_COUNT = 330
_MIN_POINTS_PER_MONOMIAL = 1.25
_MAX_SPLINE_VARIABLE_COUNT = 2
_MAX_FOLD_POINT_COUNT = 200
# With more variables a kernel regression gains little on a polynomial, and choosing its lengths takes seconds.
_MAX_KERNEL_VARIABLE_COUNT = 10
_MAX_POINTS_PER_VARIABLE = 150
_MAX_POINT_COUNT = 600
# The ratio of successive training sets' sizes. Sampling a surrogate takes as long as 100 cheap solves, or 2 of an
# adaptive integrator.
_GROWTH_FACTOR = 2.0
_EXPENSIVE_GROWTH_FACTOR = 1.4
# Of a training point, since the regressions divide by the weights.
_MIN_WEIGHT = 1e-6
# A prediction is approximated by its logarithm if that divides the error of an affine fit by this.
_MIN_LOGARITHM_ADVANTAGE = 2.0
_CHUNK_ROW_COUNT = 2000


class SurrogatePlan(NamedTuple):
    solves_per_mode: int
    is_spline: bool = False
    """Only a spline represents a region that has no solution. Any other surrogate is a regression."""


def list_surrogate_plans(forward: ForwardModel) -> list[SurrogatePlan]:
    """Return the surrogates to try, cheapest first: enough solves for a quadratic, and then more and more.

    With many variables only a linear one is affordable.
    """
    variable_count = len(forward.solver_parameter_indices)
    is_expensive = uses_adaptive_integrator(forward.problem)
    degree = 2 if count_monomials(variable_count, 2) <= _MAX_MONOMIAL_COUNT else 1
    monomial_count = count_monomials(variable_count, degree)
    count = 2 + int(_MIN_POINTS_PER_MONOMIAL * monomial_count) if is_expensive else 4 + int(1.6 * monomial_count)
    plans = [SurrogatePlan(count)]
    while 0 < variable_count <= _MAX_KERNEL_VARIABLE_COUNT:
        # Each set includes the points at which the last surrogate was tested.
        growth_factor = _EXPENSIVE_GROWTH_FACTOR if is_expensive else _GROWTH_FACTOR
        count = max(int(growth_factor * count), count + 2 * variable_count + 4)
        if count > min(_MAX_POINT_COUNT, _MAX_POINTS_PER_VARIABLE * variable_count):
            break
        plans.append(SurrogatePlan(count))
    if forward.problem.has_branches and 0 < variable_count <= _MAX_SPLINE_VARIABLE_COUNT:
        plans += [SurrogatePlan(factor * 4**variable_count, is_spline=True) for factor in (8, 16, 30)]
    return sorted(plans)


class Surrogate:
    """A `ForwardMap` with an approximation for each mode. Each point uses that of its nearest mode.

    It approximates the solver's outputs before gains and offsets, which need no solve and are applied exactly.
    """

    def __init__(
        self,
        target: PosteriorDensity,
        modes: Sequence[ParameterMode],
        z: Floats,
        solver_outputs: Floats,
        *,
        is_spline: bool,
    ) -> None:
        """Fit the surrogate.

        Args:
            target: The posterior.
            modes: Its significant modes.
            z: The training points, with shape (points, parameters).
            solver_outputs: At `z`, with shape (points, solver outputs).
            is_spline: Whether each approximation is a spline, or else a regression.
        """
        self._modes = modes
        self._forward = target.forward
        self._approximations: list[_Regression | _Spline] = []
        nearest_modes = self._find_nearest_modes(z)
        for index, mode in enumerate(modes):
            if is_spline:
                self._approximations.append(_Spline(target, mode, z, solver_outputs))
            else:
                rows = nearest_modes == index
                self._approximations.append(_Regression(target, mode, z[rows], solver_outputs[rows]))

    def __call__(self, z: Floats) -> Floats:
        if len(self._approximations) == 1:
            return self._forward.apply_readout(z, self._approximations[0](z))
        nearest_modes = self._find_nearest_modes(z)
        solver_outputs = np.empty((len(z), self._forward.readout.size))
        for index, approximation in enumerate(self._approximations):
            rows = nearest_modes == index
            solver_outputs[rows] = approximation(z[rows])
        return self._forward.apply_readout(z, solver_outputs)

    def _find_nearest_modes(self, z: Floats) -> Indices:
        return np.argmin([mode.compute_distance(z) for mode in self._modes], axis=0)


class _Spline:
    """A cubic RBF interpolant, for a branch that ends at a fold within the posterior."""

    def __init__(self, target: PosteriorDensity, mode: ParameterMode, z: Floats, solver_outputs: Floats) -> None:
        from scipy.interpolate import RBFInterpolator

        forward = target.forward
        self._indices = forward.solver_parameter_indices
        self._centre = mode.state[self._indices]
        covariance = invert_precision(mode.precision)[np.ix_(self._indices, self._indices)]
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        whitened = self._whiten_parameters(z)
        self._has_no_solution = has_no_solution(solver_outputs)
        self._training_tree = cKDTree(whitened)
        self._fold: Fold | None = None
        solver = forward.solvers[0]
        if self._has_no_solution.any() and isinstance(solver, SupportsContinuation):
            fold_z = [transform_to_normal(forward.problem, values) for values in solver.folds[-_MAX_FOLD_POINT_COUNT:]]
            fold_points = self._whiten_parameters(np.reshape(fold_z, (-1, z.shape[1])))
            self._fold = fit_fold(fold_points, whitened, self._has_no_solution)
        coordinates, is_beyond_fold = self._compute_coordinates(z)
        has_solution = ~(is_beyond_fold | self._has_no_solution)
        # The smoothing only keeps nearly coincident points from making the system singular.
        smoothing = 1e-6 if self._fold else 1e-9
        self._interpolant = RBFInterpolator(
            coordinates[has_solution], solver_outputs[has_solution], kernel="cubic", smoothing=smoothing
        )

    def __call__(self, z: Floats) -> Floats:
        coordinates, is_beyond_fold = self._compute_coordinates(z)
        return np.where(is_beyond_fold[:, None], np.inf, self._interpolant(coordinates))

    def _compute_coordinates(self, z: Floats) -> tuple[Floats, Mask]:
        """Return the interpolant's coordinates of `z`, and which rows are predicted to have no solution."""
        whitened = self._whiten_parameters(z)
        if self._fold:
            return self._fold.transform_points(whitened)
        _, nearest_indices = self._training_tree.query(whitened)
        return whitened, self._has_no_solution[nearest_indices]

    def _whiten_parameters(self, z: Floats) -> Floats:
        return (z[:, self._indices] - self._centre) @ self._whitening


class _Regression:
    """A weighted polynomial or kernel regression in each parameter's `z`, value or logarithm, whichever fits best."""

    def __init__(self, target: PosteriorDensity, mode: ParameterMode, z: Floats, solver_outputs: Floats) -> None:
        forward = target.forward
        self._problem = forward.problem
        self._indices = forward.solver_parameter_indices
        mode_outputs = mode.linearisation.outputs
        readout_indices = forward.readout_parameter_indices
        if len(readout_indices):
            # A parameter that needs no solve must not count towards a point's distance from the mode.
            z = _set_to_conditional_mean(z, mode, readout_indices)
        if len(readout_indices) or self._problem.error_structure:
            mode_outputs = forward.compute_solver_outputs(mode.state[None])[0]
        # On the long side of a skewed posterior, a point is nearer than the mode's curvature implies.
        deviances = 2 * (mode.log_density - target.compute_log_density(z, forward.apply_readout(z, solver_outputs)))
        squared_distances = np.clip(
            np.nan_to_num(deviances, nan=np.inf, posinf=np.inf), 0, mode.compute_distance(z) ** 2
        )

        # The mode is the last training point.
        squared_distances = np.r_[squared_distances, 0]
        z = np.vstack([z, mode.state])
        outputs = np.vstack([solver_outputs, mode_outputs])
        # Distant points constrain the tails, but it is the centre that has to be accurate.
        squared_radius = 3 * (z.shape[1] - len(readout_indices)) + 6
        weights = np.maximum(1 / (1 + (squared_distances / squared_radius) ** 1.5), _MIN_WEIGHT)
        candidates = self._compute_candidate_variables(z)
        self._log_columns = _select_log_columns(candidates[0], outputs, weights, forward.readout.measurement_size)
        self._signs = np.sign(mode_outputs[self._log_columns])
        outputs[:, self._log_columns] = np.log(np.abs(outputs[:, self._log_columns]))
        self._mode_outputs = outputs[-1].copy()
        changes = outputs - self._mode_outputs
        components = compute_principal_components(changes, weights)
        self._choices, self._regression = _select_regression(candidates, components, weights)
        self._coefficients = self._regression.fit_coefficients(changes)

    def __call__(self, z: Floats) -> Floats:
        variables = _select_variables(self._compute_candidate_variables(z), self._choices)
        outputs = np.empty((len(z), len(self._mode_outputs)))
        with np.errstate(over="ignore", invalid="ignore"):
            for rows in split_into_slices(len(z), _CHUNK_ROW_COUNT):
                np.matmul(self._regression.evaluate_basis(variables[rows]), self._coefficients, out=outputs[rows])
            outputs += self._mode_outputs
            outputs[:, self._log_columns] = self._signs * np.exp(outputs[:, self._log_columns])
        return outputs

    def _compute_candidate_variables(self, z: Floats) -> Floats:
        """Return `z`, the values and their logarithms, with shape (3, points, solved parameters)."""
        values = np.column_stack(list(transform_to_parameters(self._problem, z).values()))
        is_positive = [prior.support[0] >= 0 for prior in self._problem.priors.values()]
        logarithms = np.where(is_positive, np.log(np.maximum(values, 1e-300)), np.nan)
        return np.stack([z, values, logarithms])[..., self._indices]


def _select_log_columns(points: Floats, outputs: Floats, weights: Floats, first_column: int) -> Indices:
    """Return the columns of `outputs`, from `first_column` on, that keep their sign and are more linear as logarithms.

    A prediction may vary by orders of magnitude across the posterior, and its small values need relative accuracy too.
    """

    def compute_affine_error(values: Floats) -> float:
        components = compute_principal_components((values - values[-1])[:, None], weights)
        return PolynomialRegression(points, components, weights, 1).error

    def prefers_logarithm(values: Floats) -> bool:
        if not (np.all(values > 0) or np.all(values < 0)):
            return False
        return _MIN_LOGARITHM_ADVANTAGE * compute_affine_error(np.log(np.abs(values))) < compute_affine_error(values)

    return first_column + np.flatnonzero([prefers_logarithm(values) for values in outputs[:, first_column:].T])


def _set_to_conditional_mean(z: Floats, mode: ParameterMode, indices: Indices) -> Floats:
    """Return `z` with the columns `indices` at their mean given the rest, under the Laplace approximation."""
    others = np.setdiff1d(np.arange(z.shape[1]), indices)
    coupling = (z - mode.state)[:, others] @ mode.precision[np.ix_(others, indices)]
    z = z.copy()
    z[:, indices] = mode.state[indices] - coupling @ invert_precision(mode.precision[np.ix_(indices, indices)])
    return z


def _select_regression(
    candidates: Floats, components: Floats, weights: Floats
) -> tuple[list[int], PolynomialRegression | MultiquadricRegression]:
    """Return the choice of variables and the regression with the smallest leave-one-out error in `components`."""
    _, point_count, variable_count = candidates.shape
    max_monomial_count = min((point_count - 2) / _MIN_POINTS_PER_MONOMIAL + 1, point_count - 2, _MAX_MONOMIAL_COUNT)
    degrees = [
        degree for degree in _POLYNOMIAL_DEGREES if count_monomials(variable_count, degree) <= max_monomial_count
    ]
    options: list[tuple[list[int], PolynomialRegression | MultiquadricRegression]] = [
        _select_polynomial(candidates, components, weights, degree)
        for degree in degrees or [int(variable_count + 2 < point_count)]
    ]
    has_spare_points = point_count > 2 * variable_count + 4 + _MIN_POINTS_PER_MONOMIAL * count_monomials(
        variable_count, 2
    )
    if has_spare_points and 0 < variable_count <= _MAX_KERNEL_VARIABLE_COUNT:
        choices = min(options, key=lambda option: option[1].error)[0]
        variables = _select_variables(candidates, choices)
        options += [
            (choices, MultiquadricRegression(variables, components, weights, is_whitened=is_whitened))
            for is_whitened in (False, True)[:variable_count]
        ]
    return min(options, key=lambda option: option[1].error)


def _select_polynomial(
    candidates: Floats, components: Floats, weights: Floats, degree: int
) -> tuple[list[int], PolynomialRegression]:
    """Choose each parameter's variable in turn, and return the choices with their polynomial."""

    def fit_polynomial(choices: list[int]) -> tuple[list[int], PolynomialRegression]:
        return choices, PolynomialRegression(_select_variables(candidates, choices), components, weights, degree)

    is_defined = np.isfinite(candidates).all(axis=1)
    uniform_choices = (np.where(is_defined[choice], choice, is_defined[1] * 1).tolist() for choice in range(3))
    best = min(map(fit_polynomial, uniform_choices), key=lambda trial: trial[1].error)
    for index, current in enumerate(best[0]):
        other_choices = [choice for choice in range(3) if choice != current and is_defined[choice, index]]
        trials = [fit_polynomial([*best[0][:index], choice, *best[0][index + 1 :]]) for choice in other_choices]
        best = min([best, *trials], key=lambda trial: trial[1].error)
    return best


def _select_variables(candidates: Floats, choices: list[int]) -> Floats:
    """Return shape (points, parameters), given for each parameter an index into the first axis of `candidates`."""
    return candidates[np.array(choices, dtype=int), :, np.arange(len(choices))].T
