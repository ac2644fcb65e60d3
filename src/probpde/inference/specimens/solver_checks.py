"""Verification of the solver that all the specimens share, and its error."""

from dataclasses import replace

import numpy as np

from probpde.errors import CheckFailure, FailureCode, SolveError, format_names
from probpde.inference.forward.forward_model import ForwardModel, get_solved_predictions
from probpde.inference.forward.parameter_space import compute_parameter_values
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.refinement.error_budget import (
    MAX_ERROR_FRACTION,
    MAX_NOISE_RATIO,
    SolverCheck,
    compute_relative_noise,
    is_far_below_tolerance,
    is_waivable,
)
from probpde.inference.refinement.solver_hierarchy import SolverHierarchy
from probpde.inference.specimens.approximation import Approximation
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.pilot import select_spread_points
from probpde.inference.specimens.rows import RowLayout
from probpde.inference.specimens.sensitivity import Sensitivities
from probpde.inference.specimens.variables import ValueArrays, evaluate_variables
from probpde.numerics.arrays import Floats
from probpde.parallel.progress import ProgressCallback
from probpde.solvers.solution_search import SolutionSearch

_CHECK_COUNT = 3
# Each direction of the error is a further shared unknown.
_MAX_ERROR_RANK = 3
# As a chi-squared over all the measurements: an error this small can move no estimate by a quarter of its sd.
_NEGLIGIBLE_MISFIT = 0.05
# Of the variables' spread over the specimens, or else of their prior sd: a check this near is not repeated.
_MAX_SPREAD_FRACTION = 0.3
_MAX_PRIOR_FRACTION = 0.1


class SolverChecks:
    """The solvers for the distinct outputs of all the specimens, with checks at a typical one and at the extremes."""

    def __init__(
        self,
        layout: RowLayout,
        coarse: ForwardModel,
        pilot: Approximation,
        noise_sd: Floats,
        progress: ProgressCallback,
    ) -> None:
        """`noise_sd` has shape (specimens, width)."""
        self._layout = layout
        self._progress = progress
        forward = layout.restrict_forward(coarse)
        states, _ = select_states(pilot.model, pilot.mode_values)
        relative_noise = compute_relative_noise(layout.problem, np.nan_to_num(layout.flatten_rows(noise_sd)))
        values = compute_parameter_values(forward.problem, states[0])
        self.hierarchy = SolverHierarchy.from_coarse_forward(forward, values, relative_noise, progress)
        self.checks: list[SolverCheck] = []
        self._checked_points: Floats = np.empty(0)

    @property
    def forward(self) -> ForwardModel:
        return self.hierarchy.forward

    @property
    def resolution(self) -> str:
        return max(self.forward.solvers, key=lambda solver: len(solver.points)).resolution

    @property
    def failure(self) -> CheckFailure | None:
        return next((check.failure for check in self.checks if check.failure), self.hierarchy.failure)

    def check_specimens(self, approximation: Approximation) -> None:
        """Check at the mode, unless the present checks are near it."""
        states, points = select_states(approximation.model, approximation.mode_values)
        if self.checks:
            scales = np.array([variable.scale for variable in approximation.model.input_variables])
            tolerances = np.maximum(_MAX_SPREAD_FRACTION * np.ptp(points, axis=0), _MAX_PRIOR_FRACTION * scales)
            if np.all(np.abs(points[:, None] - self._checked_points) <= tolerances, axis=-1).any(axis=1).all():
                return
        self._progress(f"Checking the solver with {self.resolution}")
        self._checked_points = points
        self.checks = [self.hierarchy.check_state(states[0])]
        for state in states[1:]:
            try:
                self.checks.append(replace(self.hierarchy.check_state(state), fields={}))
            except SolveError as error:
                failure = CheckFailure(FailureCode.SOLVE_FAILED, f"at the edge of the population {error}")
                self.checks.append(replace(self.checks[0], state=state, failure=failure))

    def estimate_error(self, noise_sd: Floats) -> ErrorCovariance:
        """Return the average error, with few columns. `noise_sd` has shape (specimens, width)."""
        layout = self._layout
        error = ErrorCovariance.from_average([check.error for check in self.checks])
        outputs = layout.output_indices[:, : layout.width]
        # An output that many specimens share is in effect measured with a smaller noise.
        precisions = np.bincount(outputs.ravel(), np.nan_to_num(layout.is_measured / noise_sd**2).ravel())
        whitened = error.factor[: len(precisions)] * np.sqrt(precisions)[:, None]
        _, singular_values, directions = np.linalg.svd(whitened, full_matrices=False)
        rank = int(np.clip(np.sum(singular_values**2 > _NEGLIGIBLE_MISFIT / 10), 1, _MAX_ERROR_RANK))
        factor = error.factor @ directions[:rank].T if len(directions) else np.zeros((len(error.factor), 1))
        if np.sum(singular_values**2) < _NEGLIGIBLE_MISFIT and not get_solved_predictions(layout.problem):
            self.checks = [replace(check, failure=None) if is_waivable(check) else check for check in self.checks]
        return ErrorCovariance.from_variance(factor, error.variance)

    def add_variation(self, error: ErrorCovariance) -> ErrorCovariance:
        """Return `error` with its variation between specimens, which matters only if it cannot be refined away.

        Independent errors with `width` times the variance bound any correlated ones within a specimen.
        """
        variation = np.var([np.sqrt(check.error.variance) for check in self.checks], axis=0)
        return ErrorCovariance(error.factor, error.remainder + self._layout.width * variation)

    def is_over_budget(self, model: SpecimenModel, sensitivities: Sensitivities) -> bool:
        is_converged = all(is_far_below_tolerance(model.problem, check.relative_sd) for check in self.checks)
        # The variance of a prediction that depends on no unknown is always all solver error.
        excluded_names = get_solved_predictions(model.problem) if is_converged else ()
        fractions = sensitivities.compute_solver_fractions()
        max_fraction = max((item.mean() for name, item in fractions.items() if name not in excluded_names), default=0)
        noise_ratio = np.sqrt(sensitivities.compute_noise_ratios(model.likelihood.error.variance).mean())
        return bool(max_fraction > MAX_ERROR_FRACTION or noise_ratio > MAX_NOISE_RATIO)

    def refine_solvers(self) -> bool:
        """Take the next level, and return whether there is one."""
        worst = max(self.checks, key=lambda check: (check.failure is not None, check.relative_sd))
        hierarchy = self.hierarchy.refine_worst_error(worst)
        if hierarchy:
            self.hierarchy = hierarchy
            self.checks = []
        return hierarchy is not None

    def find_ambiguous_branch(self) -> CheckFailure | None:
        """Return a failure if nonlinear equations have several solutions at a check, since only one is followed."""
        problem = self.forward.problem
        for check in self.checks:
            values = compute_parameter_values(problem, check.state)
            for system_index, inputs in self.forward.build_solver_inputs(values).values():
                system = problem.systems[system_index]
                if system.has_branches and len(SolutionSearch(system).find_new_branches(inputs)) > 1:
                    assignments = format_names(f"{name} = {values[name]:.4g}" for name in system.priors)
                    return CheckFailure(
                        FailureCode.NOT_UNIQUE,
                        f"the equations have several solutions for {assignments}, and a fit of specimens follows one; "
                        'give a [guess] near it, and set branches = "first"',
                    )
        return None


def select_states(model: SpecimenModel, values: ValueArrays) -> tuple[Floats, Floats]:
    """Return the values of a typical and the most extreme specimens as states, and their input variables as rows."""
    shape = (1, model.specimen_count)
    points = evaluate_variables(model.input_variables, values, shape)[:, 0].T
    indices = select_spread_points(points, _CHECK_COUNT)
    states = np.column_stack([np.broadcast_to(values[name], shape)[0, indices] for name in model.problem.priors])
    return states, points[indices]
