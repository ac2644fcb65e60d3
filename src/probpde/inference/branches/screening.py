"""Finds the branches of a nonlinear problem across the prior, and fits each one with a coarse solver."""

import contextlib
import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from probpde.errors import SolveError
from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.forward.forward_model import ForwardModel, SolveStatistics
from probpde.inference.forward.parameter_space import compute_parameter_values, transform_to_normal
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.optimisation.mode_search import PriorScan, find_modes, is_poor_coarse_fit
from probpde.inference.optimisation.mode_tracking import reoptimise_modes
from probpde.inference.optimisation.parameter_modes import ParameterMode, select_significant_modes
from probpde.inference.refinement.error_budget import create_plug_in_target
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values, compute_rms, generate_halton_points
from probpde.numerics.functionals import Mean
from probpde.parallel.progress import ProgressCallback
from probpde.solvers.protocols import AbstractSolver
from probpde.solvers.solution_search import SolutionSearch

# A branch whose log mass is this far below the best, with a conservative solver error, is not refined.
_NEGLIGIBLE_LOG_MASS = 12.0
# The coarse solver's error is taken as this many times the change of the outputs on finer points.
_ERROR_SAFETY_FACTOR = 3
# If the finer solve fails, that change is taken as this fraction of the outputs' sd.
_DEFAULT_RELATIVE_CHANGE = 0.1
_MAX_FOLDS_PER_BRANCH = 2
# In prior sds. The solution search is not repeated this close to an earlier one, near a fold and at a best fit.
_MIN_FOLD_SEARCH_DISTANCE = 0.02
_MIN_MODE_SEARCH_DISTANCE = 0.4
# The `z` of every parameter, tried in turn if the initial searches find no solution.
_FALLBACK_Z = (0.6, -0.6, 2.2, -2.2, 3.2, -3.2)


@dataclass
class BranchFit:
    """The fit of one branch on the solution search's points."""

    target: PosteriorDensity
    modes: list[ParameterMode]
    scan: PriorScan
    log_mass: float = -np.inf
    log_density: float = -np.inf
    """The maximum, with the same solver error as `log_mass`."""

    @property
    def solver(self) -> AbstractSolver:
        return self.target.forward.solvers[0]


class BranchScreening:
    """All the branches that were found. `fits` has one entry for each of `solution_search.branches`."""

    def __init__(self, problem: InverseProblem, progress: ProgressCallback) -> None:
        self.problem = problem
        self.solution_search = SolutionSearch(problem.systems[0])
        self.statistics = SolveStatistics()
        self.fits: list[BranchFit] = []
        self._progress = progress
        self._searched_z: list[Floats] = []
        self._search_across_prior()
        self._fit_new_branches(may_widen=False)
        best = self._best_fit
        if is_poor_coarse_fit(best.target, best.modes[0]) or len(select_significant_modes(best.modes)) > 1:
            self.fits = []
            self._fit_new_branches(may_widen=True)
        for index in range(len(self.fits)):
            self._set_log_mass(index)

    def with_errors(self, problem: InverseProblem) -> BranchScreening:
        """Return the same branches, with their masses for a `problem` that differs only in its errors."""
        screening = copy.copy(self)
        screening.problem = problem
        screening.fits = []
        for index, fit in enumerate(self.fits):
            target = create_plug_in_target(ForwardModel(problem, fit.target.forward.solvers, self.statistics))
            modes = reoptimise_modes(target, fit.modes)
            screening.fits.append(BranchFit(target, modes, fit.scan))
            screening._set_log_mass(index)
        return screening

    @property
    def significant_branches(self) -> list[int]:
        """The indices of the branches that may have been measured, likeliest first."""
        log_masses = np.array([fit.log_mass for fit in self.fits])
        min_log_mass = log_masses.max() - _NEGLIGIBLE_LOG_MASS
        return [index for index in np.argsort(-log_masses).tolist() if log_masses[index] >= min_log_mass]

    def compute_branch_means(self) -> list[Mean | None]:
        """Return the coarse solution of each branch at its best fit, or [None] if there is only one branch."""
        if len(self.fits) == 1:
            return [None]
        return [
            fit.solver.solve(compute_parameter_values(self.problem, fit.modes[0].state)).detached_mean
            for fit in self.fits
        ]

    @property
    def _best_fit(self) -> BranchFit:
        return max(self.fits, key=lambda fit: fit.modes[0].log_mass)

    def _search_across_prior(self) -> None:
        problem = self.problem
        for z in _list_initial_search_points(problem):
            self._search_solutions(compute_parameter_values(problem, z))
        for coordinate in _FALLBACK_Z:
            if not self.solution_search.branches:
                self._search_solutions(compute_parameter_values(problem, np.full(len(problem.priors), coordinate)))
        if not self.solution_search.branches:
            raise SolveError(f"{self.solution_search.failure}, for any of the values that were tried across the prior")

    def _search_solutions(self, values: Values, *, min_distance: float = 0.0) -> None:
        """Search for new branches at `values`, unless an earlier search was within `min_distance` prior sds."""
        z = transform_to_normal(self.problem, {name: values[name] for name in self.problem.solution_parameters})
        if all(np.abs(z - searched).max() >= min_distance for searched in self._searched_z):
            self._progress(f"Searching for solutions: {len(self.solution_search.branches)} so far")
            self._searched_z.append(z)
            self.solution_search.find_new_branches(values)

    def _fit_new_branches(self, *, may_widen: bool) -> None:
        """Fit each branch that has no fit, and search for further branches near its folds and at the best fit."""
        while len(self.fits) < len(self.solution_search.branches):
            for branch in self.solution_search.branches[len(self.fits) :]:
                self._progress(f"Searching for the best fit on branch {len(self.fits)}")
                target = create_plug_in_target(ForwardModel(self.problem, [branch], self.statistics))
                if self.fits:
                    target = replace(target, rival_log_density=self._best_fit.modes[0].log_density)
                # The branch must record every fold that the scan meets.
                target.forward.warm_up_solve_count = np.inf
                start = transform_to_normal(self.problem, branch.values)
                modes, scan = find_modes(target, fallback_starts=[start], may_widen=may_widen)
                self.fits.append(BranchFit(target, modes, scan))
                for values in branch.values_before_folds[:_MAX_FOLDS_PER_BRANCH]:
                    self._search_solutions(values, min_distance=_MIN_FOLD_SEARCH_DISTANCE)
            best_values = compute_parameter_values(self.problem, self._best_fit.modes[0].state)
            self._search_solutions(best_values, min_distance=_MIN_MODE_SEARCH_DISTANCE)

    def _set_log_mass(self, index: int) -> None:
        """Add a solver error to the likelihood of branch `index`, and sum the Laplace masses of its modes."""
        fit = self.fits[index]
        mode = fit.modes[0]
        forward = fit.target.forward
        values = compute_parameter_values(self.problem, mode.state)
        change = np.full(forward.output_count, _DEFAULT_RELATIVE_CHANGE * float(np.std(mode.linearisation.outputs)))
        with contextlib.suppress(SolveError):
            finer = ForwardModel(
                self.problem, [self.solution_search.create_finer_branch_solver(index, values)], self.statistics
            )
            change = finer.evaluate_outputs(values) - mode.linearisation.outputs
        noise = fit.target.compute_noise_sd(mode.state, mode.linearisation.outputs)
        count = fit.target.likelihood.measurement_count
        independent_sds = np.r_[noise * compute_rms(change[:count] / noise), change[count:]]
        error = ErrorCovariance(_ERROR_SAFETY_FACTOR * change[:, None], independent_sds**2)
        fit.target = PosteriorDensity(forward, create_likelihood(self.problem, error, noise))
        rival_log_density = max(other.log_density for other in self.fits)
        optima = reoptimise_modes(replace(fit.target, rival_log_density=rival_log_density), fit.modes)
        fit.log_mass = float(special.logsumexp([optimum.log_mass for optimum in optima]))
        fit.log_density = max(optimum.log_density for optimum in optima)


def _list_initial_search_points(problem: InverseProblem) -> list[Floats]:
    """Return the `z` at which to search for solutions first: more, the more parameters the solution depends on."""
    dimension = len(problem.priors)
    solution_parameter_count = len(problem.solution_parameters)
    # The prior's median is avoided, since it is often special, as with a source of zero.
    points = [np.full(dimension, 0.1)]
    if solution_parameter_count:
        points += [np.full(dimension, 1.3), np.full(dimension, -1.1)]
    if solution_parameter_count > 1:
        halton_count = 2 * min(solution_parameter_count - 1, 3)
        points.extend(1.3 * special.ndtri(generate_halton_points(halton_count + 1, dimension))[1:])
    return points


def select_plausible_branches(problem: InverseProblem, progress: ProgressCallback) -> list[AbstractSolver]:
    """Return a coarse solver for each branch that may have been measured, likeliest first."""
    screening = BranchScreening(problem, progress)
    return [screening.fits[index].solver for index in screening.significant_branches]
