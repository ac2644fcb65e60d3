"""The fit when all unknowns are numbers. The posterior may have several modes, each with a dense precision."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from probpde.errors import BranchEndError, CheckFailure, FailureCode, SolveError, has_code
from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.fit.base import AbstractFit, DrawSummary
from probpde.inference.forward.forward_model import (
    ForwardModel,
    get_solved_predictions,
    has_no_solution,
    is_solved,
    uses_adaptive_integrator,
)
from probpde.inference.forward.parameter_space import compute_parameter_values, transform_to_parameters
from probpde.inference.optimisation.mode_search import PriorScan, find_modes
from probpde.inference.optimisation.mode_tracking import reoptimise_modes
from probpde.inference.optimisation.parameter_modes import ParameterMode, select_significant_modes
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.inference.refinement.coarse_solvers import iterate_until_adequate
from probpde.inference.refinement.error_budget import (
    SolverCheck,
    compute_mode_budget_ratio,
    compute_relative_noise,
    compute_solver_fractions,
    create_marginal_target,
    create_plug_in_target,
    has_stagnated,
    is_waivable,
)
from probpde.inference.refinement.solver_hierarchy import SolverHierarchy
from probpde.inference.result import FITTED_DRAW_COUNT
from probpde.inference.sampling.result import SamplingResult
from probpde.inference.sampling.selection import Sampler
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats
from probpde.numerics.farthest_points import iterate_farthest_points
from probpde.parallel.progress import ProgressCallback

_CHECKED_DRAW_COUNT = 3
# Relative to each parameter's value: how far the checked draws may be from the mode in a posterior that is narrow.
_MAX_NARROW_CHANGE = 0.15
# In posterior sds along each principal axis: where reduced bases are trained.
_TRAINING_DISTANCE = 3.5
_MAX_FITTED_ENTRIES = 10_000_000
_CHUNK_ENTRY_COUNT = 4_000_000
# As a chi-squared over all measurements: an error this small can move no estimate by a quarter of its sd.
_NEGLIGIBLE_MISFIT = 0.05
# With a relative sd above this, two levels may well share a spurious fold.
_MAX_SD_FOR_FOLDS = 5e-3
# Of the way from the main mode to a draw at a fold: where finer points are placed, clear of the fold itself.
_REFINEMENT_POINT_FRACTION = 0.7
# In posterior sds. A check farther than this from a mode does not give the solver's error there.
_MAX_CHECK_DISTANCE = 3
# In prior sds. If refinement moves the main mode farther, the coarse solver's search was unreliable.
_MAX_MODE_SHIFT = 0.3
# In the logarithm of a posterior variance: the change of the solver's error that calls for a new sample.
_MAX_VARIANCE_CHANGE = 0.03


class ParameterFit(AbstractFit):
    def __init__(
        self, coarse: ForwardModel, modes: list[ParameterMode], scan: PriorScan, progress: ProgressCallback
    ) -> None:
        """`modes` and `scan` are what a search with the `coarse` forward model found."""
        super().__init__(progress)
        self.modes = modes
        self._is_limited_by_rounding = False
        self._set_scan(scan)
        self._searched_states = _stack_significant_states(modes)
        linearisation = modes[0].linearisation
        relative_noise = compute_relative_noise(
            coarse.problem, create_plug_in_target(coarse).compute_noise_sd(linearisation.state, linearisation.outputs)
        )
        values = compute_parameter_values(coarse.problem, linearisation.state)
        hierarchy = SolverHierarchy.from_coarse_forward(coarse, values, relative_noise, progress)
        self._set_hierarchy(self._refine_for_other_modes(hierarchy))

    @property
    def main_mode(self) -> ParameterMode:
        return self.modes[0]

    def with_errors(self, problem: InverseProblem) -> ParameterFit:
        """It keeps the solvers, the checks and the modes."""
        fit = copy.copy(self)
        fit.hierarchy = self.hierarchy.with_problem(problem)
        fit._set_checks(self.checks)
        fit.modes = reoptimise_modes(fit.target, fit.modes)
        if not all(fit._has_check_near(mode) for mode in select_significant_modes(fit.modes)):
            fit._set_hierarchy(fit.hierarchy)
        return fit

    def _has_check_near(self, mode: ParameterMode) -> bool:
        indices = self.forward.output_parameter_indices
        offsets = np.array([check.state - mode.state for check in self.checks])[:, indices]
        sds = np.sqrt(np.diagonal(invert_precision(mode.precision))[indices])
        return not np.all(np.abs(offsets / sds).max(axis=1, initial=0) > _MAX_CHECK_DISTANCE)

    def _refine_for_other_modes(self, hierarchy: SolverHierarchy) -> SolverHierarchy:
        """A mode would be lost if it were optimised again on points that suit only the best one."""
        problem = hierarchy.forward.problem
        if problem.has_fixed_points or problem.has_branches:
            return hierarchy
        for mode in select_significant_modes(self.modes)[1:]:
            for solvers in iterate_until_adequate(
                hierarchy.forward, compute_parameter_values(problem, mode.state), np.inf
            ):
                hierarchy = hierarchy.with_finer_solvers(solvers)
        return hierarchy

    def _set_scan(self, scan: PriorScan) -> None:
        self.scan = scan
        self.search_failure = scan.failure

    def _set_hierarchy(self, hierarchy: SolverHierarchy, extra_states: Sequence[Floats] = ()) -> None:
        """Find the modes under `hierarchy`, and check it there and at `extra_states`."""
        self.hierarchy = hierarchy
        self.progress(f"Checking the solver with {self.resolution}")
        self.modes = reoptimise_modes(create_plug_in_target(self.forward), self.modes, reuse_jacobians=True)
        self._check_modes(extra_states)
        self.modes = reoptimise_modes(self.target, self.modes, reuse_jacobians=True)
        self._has_old_jacobians = True

    def _check_modes(self, extra_states: Sequence[Floats] = ()) -> None:
        self._extra_states = extra_states
        states = [*(mode.state for mode in select_significant_modes(self.modes)), *extra_states]
        self._set_checks(list(self._iterate_checks(states)))

    def _converge_modes(self) -> None:
        """Optimise the modes with this level's own Jacobians. A level that is refined at once does not need them."""
        self._has_old_jacobians = False
        self.modes = reoptimise_modes(self.target, self.modes)
        # Σ moves the modes, and is taken at the modes; with a coarse solver that takes a few rounds to converge.
        for _ in range(2):
            states = np.array([check.state for check in self.checks])
            distances = [mode.compute_distance(states).min() for mode in select_significant_modes(self.modes)]
            if max(distances) < _MAX_CHECK_DISTANCE:
                break
            self._check_modes(self._extra_states)
            self.modes = reoptimise_modes(self.target, self.modes)

    def _set_checks(self, checks: list[SolverCheck]) -> None:
        self.checks = checks
        self.target = create_marginal_target(self.forward, checks, self.noise)

    def _iterate_checks(self, states: Iterable[Floats], first: SolverCheck | None = None) -> Iterator[SolverCheck]:
        """A state that came from another solver, or from a surrogate, may have no solution under this one."""
        for state in states:
            try:
                check = self._waive_negligible_failure(self.hierarchy.check_state(state), is_at_edge=bool(first))
            except SolveError as error:
                if first is None:
                    raise
                if not isinstance(error, BranchEndError):
                    hint = "; raise `points`" if self.problem.has_fixed_points else ""
                    message = f"at the edge of the posterior {error}{hint}"
                    yield replace(first, failure=CheckFailure(FailureCode.SOLVE_FAILED, message))
                continue
            # With a long record each of these is large, and only what could ever matter is kept.
            compressed = check.error.reduce_rank(self.noise / 10)
            check = replace(check, error=compressed, fields={} if first else check.fields)
            first = first or check
            yield check

    def _waive_negligible_failure(self, check: SolverCheck, *, is_at_edge: bool) -> SolverCheck:
        # A branch that is isolated at its mode may pass close to a bifurcation of no consequence farther out.
        if is_at_edge and self.problem.has_branches and has_code(check.failure, FailureCode.NOT_UNIQUE):
            return replace(check, failure=None)
        if not is_waivable(check) or get_solved_predictions(self.problem):
            return check
        misfit = np.sum(check.error.variance / self.noise**2)
        return replace(check, failure=None) if misfit < _NEGLIGIBLE_MISFIT else check

    def _refine_if_needed(self, sample: SamplingResult | None) -> bool:
        check = self.worst_check
        if self._needs_refinement() and (finer := self.hierarchy.refine_worst_error(check, self.noise)):
            previous_check = self.checks[0]
            self._set_hierarchy(finer, [] if check is previous_check else [check.state])
            if has_stagnated(self.problem, previous_check, self.checks[0], self.noise):
                self._handle_stagnation()
            return True
        if self._has_old_jacobians:
            self._converge_modes()
            return self._refine_if_needed(sample)
        return False

    def _handle_stagnation(self) -> None:
        """Continue with another engine if the error is still over its budget, or else accept it as part of Σ."""
        if self._is_over_budget():
            values = compute_parameter_values(self.problem, self.main_mode.state)
            hierarchy = self.hierarchy.with_next_engine(values, self.progress)
            self._is_limited_by_rounding = hierarchy is None
            if hierarchy:
                self._set_hierarchy(hierarchy)

    def _needs_refinement(self) -> bool:
        if self.problem.has_fixed_points:
            return False
        if any(check.failure for check in self.checks):
            return True
        return not self._is_limited_by_rounding and self._is_over_budget()

    def _is_over_budget(self) -> bool:
        return any(
            compute_mode_budget_ratio(self.target, mode.linearisation, self.checks[0]) > 1
            for mode in select_significant_modes(self.modes)
        )

    def _repeat_search(self) -> bool:
        offsets = np.abs(self.main_mode.state - self._searched_states)[:, self.forward.output_parameter_indices]
        if offsets.max(axis=1, initial=0).min() < _MAX_MODE_SHIFT:
            return False
        self.progress("Searching again with the refined solver")
        previous_mode = self.main_mode
        new_modes, scan = find_modes(self.target)
        self._set_scan(scan)
        self.modes = reoptimise_modes(self.target, [*self.modes, *new_modes])
        shift = float(previous_mode.compute_distance(self.main_mode.state))
        is_unchanged = len(select_significant_modes(self.modes)) == 1 and shift < _MAX_CHECK_DISTANCE
        if not is_unchanged:
            self._set_hierarchy(self.hierarchy)
        self._searched_states = _stack_significant_states(self.modes)
        return not is_unchanged

    def _get_sampled_target(self) -> tuple[PosteriorDensity, list[ParameterMode]]:
        if self.problem.sampler_settings.likelihood == "marginal":
            return self.target, select_significant_modes(self.modes)
        target = create_plug_in_target(self.forward)
        return target, select_significant_modes(reoptimise_modes(target, self.modes))

    def _reduce_solvers(self) -> None:
        """The checks at the draws verify the reduced solvers, and add their error to Σ."""
        indices = self.forward.solver_parameter_indices
        states = []
        for mode in select_significant_modes(self.modes):
            variances, axes = np.linalg.eigh(invert_precision(mode.precision)[np.ix_(indices, indices)])
            offsets = np.zeros((len(indices), len(mode.state)))
            offsets[:, indices] = _TRAINING_DISTANCE * (axes * np.sqrt(np.abs(variances))).T
            states += [mode.state[None], mode.state + offsets[::-1], mode.state - offsets[::-1]]
        hierarchy = self.hierarchy.with_reduced_solvers(np.vstack(states))
        if hierarchy is not self.hierarchy:
            self.hierarchy = hierarchy
            self._set_checks(self.checks)

    def _draw_sample(self) -> SamplingResult:
        self._reduce_solvers()
        self._sampled_fractions = compute_solver_fractions(self.target, self.main_mode.linearisation)
        return Sampler(*self._get_sampled_target(), self.scan, self.progress).sample_posterior()

    def _redraw_sample(self) -> SamplingResult:
        self.modes = reoptimise_modes(self.target, self.modes)
        return self._draw_sample()

    def _check_draws(self, sample: SamplingResult) -> bool:
        edge_states = select_edge_draws(sample.states, _CHECKED_DRAW_COUNT)
        if self._refine_past_spurious_fold(edge_states):
            return False
        checks = self._iterate_checks(self._select_states_to_check(edge_states), self.checks[0])
        # A draw that falls right at a fold or a bifurcation fails its check on any number of points.
        usable_checks = [check for check in checks if not (check.failure and self._is_near_branch_end(check.state))]
        self._set_checks([*self.checks, *usable_checks])
        return True

    def _select_states_to_check(self, edge_states: Sequence[Floats]) -> Sequence[Floats]:
        """Across a narrow posterior the discretisation error is constant, and only that of a reduced basis varies."""
        if self.problem.has_branches or not len(indices := self.forward.solver_parameter_indices):
            return edge_states
        states = np.array([self.checks[0].state, *edge_states])
        values = np.column_stack(list(transform_to_parameters(self.problem, states).values()))[:, indices]
        offsets = np.abs(states[1:] - states[0])[:, indices]
        if np.any(np.abs(values[1:] - values[0]) > _MAX_NARROW_CHANGE * np.abs(values[0])):
            return edge_states
        if uses_adaptive_integrator(self.problem):
            return []
        return [edge_states[int(np.linalg.norm(offsets / (offsets.max(axis=0) + 1e-300), axis=1).argmax())]]

    def _is_near_branch_end(self, state: Floats, forward: ForwardModel | None = None) -> bool:
        """Return whether the branch ends within a quarter as far again from the main mode as `state`."""
        if not self.problem.has_branches:
            return False
        outer_state = state + 0.25 * (state - self.main_mode.state)
        return bool(has_no_solution((forward or self.forward)(outer_state[None]))[0])

    def _refine_past_spurious_fold(self, edge_states: Iterable[Floats]) -> bool:
        """A coarse discretisation has spurious folds. Refine if a finer one has solutions beyond the last draws."""
        problem = self.problem
        for state in edge_states:
            if not self._is_near_branch_end(state):
                continue
            inner_state = self.main_mode.state + _REFINEMENT_POINT_FRACTION * (state - self.main_mode.state)
            # Between two draws near a curved fold, the straight line can pass beyond it.
            if not is_solved(self.forward(inner_state[None]))[0]:
                inner_state = self.main_mode.state
            solvers = self.forward.create_finer_solvers(compute_parameter_values(problem, inner_state))
            finer = None if solvers is None else self.hierarchy.with_finer_solvers(solvers)
            can_show_folds = self.checks[0].relative_sd < _MAX_SD_FOR_FOLDS or problem.has_fixed_points
            if can_show_folds and finer and self._is_near_branch_end(state, finer.forward):
                continue
            if finer is None or problem.has_fixed_points:
                message = "the solution ends within the posterior, and finer points do not confirm that"
                self.hierarchy = replace(self.hierarchy, failure=CheckFailure(FailureCode.UNCONFIRMED_FOLD, message))
                return False
            self._set_hierarchy(finer)
            return True
        return False

    def _is_sample_outdated(self, sample: SamplingResult) -> bool:
        fractions = compute_solver_fractions(self.target, self.main_mode.linearisation)
        ratios = [(1 - self._sampled_fractions[name] + 1e-9) / (1 - fractions[name] + 1e-9) for name in fractions]
        return bool(np.abs(np.log(ratios)).max() > _MAX_VARIANCE_CHANGE)

    def _summarise_draws(self, sample: SamplingResult) -> DrawSummary:
        problem = self.problem
        target, modes = self._get_sampled_target()
        count = target.likelihood.measurement_count
        generator = create_generator(problem, RandomStream.SOLVER_ERROR)

        def iterate_outputs(states: Floats) -> Iterator[Floats]:
            assert sample.forward_map is not None
            chunk_count = min(len(states), 1 + len(states) * count // _CHUNK_ENTRY_COUNT)
            for chunk in np.array_split(states, chunk_count):
                distinct, repeats = np.unique(chunk, axis=0, return_inverse=True)
                outputs = sample.forward_map(distinct)[repeats.ravel()]
                yield target.likelihood.add_solver_error(transform_to_parameters(problem, chunk), outputs, generator)

        predictions: Floats = np.empty((len(sample.states), 0))
        if get_solved_predictions(problem):
            predictions = np.vstack([outputs[:, count:] for outputs in iterate_outputs(sample.states)])
        fitted_count = int(np.clip(_MAX_FITTED_ENTRIES // count, 20, FITTED_DRAW_COUNT))
        fitted_states = sample.states[:: len(sample.states) // fitted_count]
        fitted = np.vstack([outputs[:, :count] for outputs in iterate_outputs(fitted_states)])
        fractions = compute_solver_fractions(self.target, self.main_mode.linearisation)
        return DrawSummary(target, modes, self.target, predictions, fitted, fractions)


def _stack_significant_states(modes: Sequence[ParameterMode]) -> Floats:
    return np.array([mode.state for mode in select_significant_modes(modes)])


def select_edge_draws(states: Floats, count: int) -> list[Floats]:
    """Return draws from the edges of the posterior's bulk, each as far as can be from the median and from the rest."""
    candidates = states[:: max(1, len(states) // 60)]
    scaled = (candidates - np.median(states, axis=0)) / (states.std(axis=0) + 1e-300)
    farthest_points = iterate_farthest_points(scaled, np.linalg.norm(scaled, axis=1))
    return [candidates[index] for index, _ in itertools.islice(farthest_points, count)]
