"""The solve that generates a synthetic data set. It must be finer than the fit's, or the two would share errors."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from probpde.errors import CheckFailure, SolveError
from probpde.inference.forward.forward_model import ForwardModel, get_solved_predictions
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.refinement.error_budget import is_waivable
from probpde.inference.result import InferenceResult
from probpde.model.problem import InverseProblem
from probpde.model.schema import SolverSpec
from probpde.numerics.arrays import Floats
from probpde.planning.simulation import Simulation
from probpde.solvers.selection import list_allowed_engines

_INITIAL_TOLERANCE = 0.01
_MIN_TOLERANCE = 1e-6
# Solver error as a χ² over all measurements, which can move no estimate by more than √χ² of its sd.
_FIT_CHI_SQUARED = 0.02
_TARGET_CHI_SQUARED = 0.002
_NEGLIGIBLE_CHI_SQUARED = 1e-4
# The engine is selected again if the error must fall by more than this factor to reach that of a fit.
_MAX_REDUCTION_WITH_SAME_ENGINE = 5
# The reference is finer than a fit if its error variance is at most this fraction of the fit's: a third of the sd.
_MAX_ERROR_VARIANCE_RATIO = 1 / 9
# A prediction's error is negligible below this fraction of its posterior variance, or this relative error.
_NEGLIGIBLE_VARIANCE_FRACTION = 0.01
_NEGLIGIBLE_RELATIVE_ERROR = 1e-7


class ReferenceSolution:
    """The noise-free outputs at the true parameters `z`.

    Raises:
        BranchEndError: If the equations have no solution.
        SolveError: If no solution can be verified.
    """

    def __init__(
        self, problem: InverseProblem, z: Floats, generator: np.random.Generator, row_weight: float = 1.0
    ) -> None:
        """`row_weight` is the number of measurements that each one of `problem` stands for."""
        self._row_weight = row_weight
        # The user's points, engine and limits do not apply, but the selection of branches does.
        settings = SolverSpec(tolerance=problem.solver_settings.tolerance, branches=problem.solver_settings.branches)
        problem = replace(problem, solver_settings=settings, layout_points=None)
        self._simulation = Simulation(problem, z, _INITIAL_TOLERANCE, generator)
        if len(list_allowed_engines(problem.systems[0])) > 1:
            required_reduction = np.sqrt(self._chi_squared / _FIT_CHI_SQUARED)
            if required_reduction > _MAX_REDUCTION_WITH_SAME_ENGINE:
                tolerance = self._simulation.check.relative_sd / required_reduction
                self._simulation.reselect_engines(max(tolerance, _MIN_TOLERANCE))
        self._refine_until(lambda: self._chi_squared < _FIT_CHI_SQUARED)
        # One more level now is cheaper than repeating a fit that turns out to be as fine as its data.
        self._simulation.refine_once()
        self._refine_until(lambda: self._chi_squared < _TARGET_CHI_SQUARED)

    @property
    def outputs(self) -> Floats:
        return self._simulation.outputs

    @property
    def forward(self) -> ForwardModel:
        return self._simulation.forward

    def is_finer_than(self, fit: InferenceResult) -> bool:
        """Return whether the solvers differ from those of `fit`, with an error that is much smaller or negligible."""
        has_same_solvers = all(
            solver.description == fit_solver.description and np.array_equal(solver.points, fit_solver.points)
            for solver, fit_solver in zip(self.forward.solvers, fit.solvers, strict=True)
        )
        if has_same_solvers:
            return False
        likelihood = fit.targets[int(np.argmax(fit.branch_probabilities))].likelihood
        fit_chi_squared = self._compute_chi_squared(likelihood.error)
        max_chi_squared = max(_MAX_ERROR_VARIANCE_RATIO * fit_chi_squared, _NEGLIGIBLE_CHI_SQUARED)

        prediction_rows = slice(likelihood.measurement_count, None)
        posterior_variances = np.array([fit.predictions[name].var() for name in get_solved_predictions(fit.problem)])
        error_variances = likelihood.error.variance[prediction_rows]
        negligible_variances = _NEGLIGIBLE_VARIANCE_FRACTION * posterior_variances
        max_variances = np.maximum(
            _MAX_ERROR_VARIANCE_RATIO * error_variances,
            negligible_variances,
        )
        max_variances += (_NEGLIGIBLE_RELATIVE_ERROR * self.outputs[prediction_rows]) ** 2
        variances = self._simulation.check.error.variance[prediction_rows]
        return self._chi_squared <= max_chi_squared and bool(np.all(variances <= max_variances))

    def refine_until_finer_than(self, fit: InferenceResult) -> None:
        self._refine_until(lambda: self.is_finer_than(fit))

    @property
    def _chi_squared(self) -> float:
        return self._compute_chi_squared(self._simulation.check.error)

    def _compute_chi_squared(self, error: ErrorCovariance) -> float:
        noise = self._simulation.noise
        if np.isnan(noise).any():
            raise SolveError("the noise is not positive")
        return self._row_weight * float(np.sum(error.variance[: len(noise)] / noise**2))

    def _refine_until(self, is_accurate: Callable[[], bool]) -> None:
        while True:
            failure = self._get_failure()
            if failure is None and is_accurate():
                return
            if not self._simulation.refine_once():
                cause = failure or (
                    f"the solver error is still {np.sqrt(self._chi_squared):.2g} noise sds over all measurements"
                )
                raise SolveError(f"at the limit of {self.forward.point_count:,} points, {cause}")

    def _get_failure(self) -> CheckFailure | None:
        if is_waivable(self._simulation.check) and self._chi_squared < _NEGLIGIBLE_CHI_SQUARED:
            return None
        return self._simulation.failure
