"""The global search for posterior modes: scan the prior, then maximise from each local maximum of the scan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from probpde.errors import CheckFailure, FailureCode, SolveError
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.forward.forward_model import uses_adaptive_integrator
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.inference.optimisation.batch_optimisation import optimise_readout_parameters
from probpde.inference.optimisation.mirror_modes import find_mirror_starts
from probpde.inference.optimisation.modes import COARSE_SOLVER_ERROR, is_poor_fit
from probpde.inference.optimisation.parameter_modes import (
    ParameterMode,
    compute_predicted_gain,
    leads_to_known_mode,
    maximise_density,
    merge_mode,
    select_significant_modes,
)
from probpde.inference.optimisation.subdivision import Subdivision, select_axes
from probpde.numerics.arrays import Floats, Indices, generate_halton_points

# Each round multiplies the scan's size and its number of starts by one of these. The last is only for many modes.
_ROUND_FACTORS = (1, 3, 9, 27)
_STARTS_PER_ROUND = 5
# Up to `_MAX_MODE_COUNT` modes are kept if more than `_DEFAULT_MODE_COUNT` are significant and the best is isolated.
_DEFAULT_MODE_COUNT = 12
_MAX_MODE_COUNT = 40
# With less precision than this in some direction, a mode is one of many points on a ridge.
_MIN_ISOLATED_PRECISION = 4.0
# Halton points are uniform in only a few dimensions.
_MAX_HALTON_DIMENSION = 8
# If the last round found more than this fraction of the mass, a further round would probably find more.
_MAX_LATE_MASS_FRACTION = 0.01
# The fall in chi-squared that dropping the prior must predict, for the least-squares fit to be another mode.
_MIN_PRIOR_CONFLICT = 3.0
# This widens the prior 30 times, and a normal quantile is lost to underflow at 38 sds.
_WEAK_PRIOR_WEIGHT = 1e-3
_MAX_LEAST_SQUARES_STEPS = 30
# Solves times points, which amounts to some seconds. A count keeps the result independent of the machine.
_SUBDIVISION_WORK = 400_000
_ADDED_VERTEX_LIMITS = (100, 6000)
# An adaptive integrator takes about 0.1 s for each solve, and far longer in a stiff corner of the prior. So its search
# is small, stays within the scanned part of the prior, and grows only while the fit is poor or has several modes.
_EXPENSIVE_STARTS_PER_ROUND = 3
_EXPENSIVE_LINE_VERTEX_COUNT = 4
_EXPENSIVE_RUGGED_VERTEX_COUNT = 100
# In points: the fixed cost of a transient solve.
_TRANSIENT_OVERHEAD = 400
# With this many local minima the outputs oscillate, and an unfinished search has probably missed others.
_MIN_OSCILLATION_MINIMA = 5
_INCOMPLETE_SEARCH = CheckFailure(
    FailureCode.INCOMPLETE_SEARCH,
    "the outputs oscillate too fast across the prior for every mode to be found; narrow the prior",
)


@dataclass(frozen=True)
class PriorScan:
    """Quasi-random points of the prior, the outputs there, and how the search ended."""

    z: Floats
    outputs: Floats
    is_rugged: bool = False
    """Whether the search was still finding significant modes when it had to stop."""
    failure: CheckFailure | None = None


def find_modes(
    target: PosteriorDensity, *, fallback_starts: Sequence[Floats] = (), may_widen: bool = True
) -> tuple[list[ParameterMode], PriorScan]:
    """Find the modes of `target`.

    One or two parameters are searched exhaustively, if the budget allows. Otherwise the scan grows while it finds signs
    of a rugged posterior: new modes, or a best fit that is poor.

    Args:
        target: The density.
        fallback_starts: States to maximise from if the scan leads to no mode.
        may_widen: If false there is one round, and a poor fit is not subdivided.

    Returns:
        The modes, sorted by decreasing mass, and the scan.
    """
    return _ModeSearch(target, fallback_starts, may_widen=may_widen).run()


class _ModeSearch:
    def __init__(self, target: PosteriorDensity, fallback_starts: Sequence[Floats], *, may_widen: bool) -> None:
        self._target = target
        self._fallback_starts = fallback_starts
        self._may_widen = may_widen
        self._subdivision_axes = select_axes(target)
        self._is_expensive = uses_adaptive_integrator(target.forward.problem)
        self._scan = PriorScan(np.empty((0, target.dimension)), np.empty((0, target.forward.output_count)))
        self._starts = self._scan.z
        """The scanned points, with the parameters that need no solve optimised."""
        self._start_log_densities = np.empty(0)
        self._tried_indices: set[int] = set()
        self._modes: list[ParameterMode] = []
        self._earlier_modes: list[ParameterMode] = []
        """Those that were known before the last round, or all of them after an exhaustive search."""

    def run(self) -> tuple[list[ParameterMode], PriorScan]:
        initial_size = self._choose_initial_scan_size()
        for factor in _ROUND_FACTORS:
            needs_last_round = _has_many_modes(self._modes) and len(self._modes) <= _MAX_MODE_COUNT
            if factor == _ROUND_FACTORS[-1] and not needs_last_round:
                break
            self._earlier_modes = self._modes
            z, solver_outputs = self._extend_scan(initial_size * factor)
            self._maximise_from_scan(self._choose_start_count(factor))
            if self._modes and factor == _ROUND_FACTORS[0]:
                self._add_least_squares_mode()
                self._add_mirror_modes()
            if self._should_subdivide() and self._search_exhaustively(z, solver_outputs):
                self._earlier_modes = self._modes
                break
            if self._has_converged() or not self._may_widen:
                break
        return self._build_result()

    def _choose_initial_scan_size(self) -> int:
        forward = self._target.forward
        if self._is_expensive:
            return 8 + 3 * len(forward.solver_parameter_indices)
        # A single parameter is always subdivided, which adds points where they are needed.
        base_size = 96 if forward.point_count <= 40 and len(self._subdivision_axes) != 1 else 32
        return base_size + 8 * len(forward.solver_parameter_indices)

    def _choose_start_count(self, factor: int) -> int:
        if not self._is_expensive:
            return factor * _STARTS_PER_ROUND
        has_good_fit = self._modes and not is_poor_coarse_fit(self._target, self._modes[0])
        return _EXPENSIVE_STARTS_PER_ROUND * (1 if has_good_fit else factor)

    def _extend_scan(self, total_size: int) -> tuple[Floats, Floats]:
        """Return the added points and their solver outputs."""
        forward = self._target.forward
        z = sample_prior_points(total_size, self._target)[len(self._scan.z) :]
        solver_outputs = forward.compute_solver_outputs(z)
        all_outputs = np.vstack([self._scan.outputs, forward.apply_readout(z, solver_outputs)])
        self._scan = PriorScan(np.vstack([self._scan.z, z]), all_outputs, failure=self._scan.failure)
        starts, log_densities = optimise_readout_parameters(self._target, z, solver_outputs)
        self._starts = np.vstack([self._starts, starts])
        self._start_log_densities = np.r_[self._start_log_densities, log_densities]
        return z, solver_outputs

    def _maximise_from(self, start: Floats) -> None:
        # An abandoned start looks like another minimum, which widens the search. That costs nothing if one parameter is
        # subdivided anyway, or if several minima are known.
        may_abandon = self._is_expensive or len(self._subdivision_axes) == 1 or self._count_minima(self._modes) > 1
        rival = self._modes[0] if self._modes and may_abandon else None
        mode = maximise_density(self._target, start, self._modes, rival=rival, is_rough=self._is_expensive)
        if mode and self._is_expensive:
            # Two rough maxima of a poor fit may be many sds apart.
            self._modes = [
                known for known in self._modes if not leads_to_known_mode(self._target, known.iterate, [mode])
            ]
        self._modes = merge_mode(self._modes, mode)

    def _maximise_from_scan(self, max_start_count: int) -> None:
        forward = self._target.forward
        # The parameters that need no solve may have several maxima too, as for the sign of a gain.
        columns = (
            forward.output_parameter_indices
            if len(forward.readout_parameter_indices) <= _MAX_HALTON_DIMENSION
            else forward.solver_parameter_indices
        )
        maxima = _find_local_maxima(self._starts[:, columns], self._start_log_densities)
        untried_indices = [index for index in maxima if index not in self._tried_indices]
        for index in untried_indices[:max_start_count]:
            self._tried_indices.add(index)
            self._maximise_from(self._starts[index])
        if not self._modes:
            for start in self._fallback_starts:
                self._maximise_from(start)

    def _add_least_squares_mode(self) -> None:
        """A prior that conflicts with the measurements has one mode in its bulk, and another beyond any scan of it."""
        likelihood = self._target.likelihood
        best = self._modes[0].linearisation
        values = transform_to_parameters(likelihood.problem, best.state[None])
        covariance, working_residuals, _ = likelihood.approximate(values, best.outputs[None])
        residuals = covariance.whiten(working_residuals)[0]
        jacobian = covariance.whiten(best.jacobian[:, : likelihood.measurement_count]).T
        explained_residuals = jacobian @ np.linalg.lstsq(jacobian, residuals)[0]
        remaining_gain = compute_predicted_gain(self._target, self._modes[0])
        if explained_residuals @ explained_residuals < _MIN_PRIOR_CONFLICT + 2 * remaining_gain:
            return
        weak_prior_target = replace(self._target, prior_weight=_WEAK_PRIOR_WEIGHT)
        least_squares_mode = maximise_density(
            weak_prior_target,
            best.state,
            [],
            best.steps,
            max_step_count=_MAX_LEAST_SQUARES_STEPS,
            is_rough=self._is_expensive,
        )
        if least_squares_mode:
            self._maximise_from(least_squares_mode.state)

    def _add_mirror_modes(self) -> None:
        """A thorough subdivision finds them anyway, and so does the search of each other branch."""
        is_subdivided = len(self._subdivision_axes) and not self._is_expensive
        if not (is_subdivided or self._target.forward.problem.has_branches):
            for start in find_mirror_starts(self._target, self._modes[0]):
                self._maximise_from(start)

    def _should_subdivide(self) -> bool:
        if not self._modes or not len(self._subdivision_axes):
            return False
        return self._may_widen or not is_poor_coarse_fit(self._target, self._modes[0])

    def _search_exhaustively(self, z: Floats, solver_outputs: Floats) -> bool:
        """Subdivide the prior from the scanned `z`, and return whether that finished. It is attempted only once."""
        subdivision = Subdivision(self._target, self._subdivision_axes, z, solver_outputs, self._modes[0].linearisation)
        self._add_subdivision_modes(subdivision)
        self._subdivision_axes = self._subdivision_axes[:0]
        if not subdivision.is_complete and self._has_oscillating_outputs():
            self._scan = replace(self._scan, failure=_INCOMPLETE_SEARCH)
        return subdivision.is_complete

    def _has_oscillating_outputs(self) -> bool:
        """A start that was abandoned need not be near a minimum, so it counts only after it has been maximised."""
        if self._count_minima(self._modes) < _MIN_OSCILLATION_MINIMA:
            return False
        maxima: list[ParameterMode] = []
        for mode in self._modes:
            maxima = merge_mode(maxima, maximise_density(self._target, mode.state, maxima, mode.linearisation.steps))
            if self._count_minima(maxima) >= _MIN_OSCILLATION_MINIMA:
                return True
        return False

    def _needs_thorough_search(self) -> bool:
        if not self._is_expensive or is_poor_coarse_fit(self._target, self._modes[0]):
            return True
        has_several_modes = len(select_significant_modes(self._modes)) > 1
        return has_several_modes or self._count_minima(self._modes) >= _MIN_OSCILLATION_MINIMA

    def _add_subdivision_modes(self, subdivision: Subdivision) -> None:
        """Interpolation proposes starts for every problem. Triangles are split only on signs of ruggedness."""
        if self._needs_thorough_search():
            subdivision.add_frame()
        initial_vertex_count = subdivision.vertex_count
        best = self._modes[0]
        subdivision.update_bounds(best.linearisation, best.log_mass - best.log_density, is_final=True)
        must_split = subdivision.is_undersampled or len(self._subdivision_axes) == 1
        while True:
            best = self._modes[0]
            remaining_count = 0
            if self._needs_thorough_search():
                subdivision.add_frame()
            if must_split or self._count_minima(self._modes) > 1 or is_poor_coarse_fit(self._target, best):
                remaining_count = initial_vertex_count + self._compute_vertex_budget() - subdivision.vertex_count
            is_final = remaining_count <= 0
            subdivision.update_bounds(best.linearisation, best.log_mass - best.log_density, is_final=is_final)
            previous_mode_count = len(self._modes)
            for start in subdivision.propose_starts([mode.state for mode in self._modes])[: 2 * _MAX_MODE_COUNT]:
                self._maximise_from(start)
            has_better_mode = self._modes[0].log_mass > best.log_mass + 1
            if has_better_mode or (is_final and len(self._modes) > previous_mode_count):
                continue
            if subdivision.is_complete or is_final:
                return
            subdivision.split_simplices(remaining_count)

    def _compute_vertex_budget(self) -> int:
        """Return how many vertices, each of which takes a solve, the subdivision may add."""
        if not self._needs_thorough_search():
            return _EXPENSIVE_LINE_VERTEX_COUNT if len(self._subdivision_axes) == 1 else 0
        if self._is_expensive:
            return _EXPENSIVE_RUGGED_VERTEX_COUNT
        forward = self._target.forward
        solve_cost = forward.point_count + (_TRANSIENT_OVERHEAD if forward.problem.time else 0)
        return int(np.clip(_SUBDIVISION_WORK // solve_cost, *_ADDED_VERTEX_LIMITS))

    def _count_minima(self, modes: Sequence[ParameterMode]) -> int:
        """Count the local minima of the misfit. A plateau, where only the prior makes a mode, is none."""
        indices = self._target.forward.output_parameter_indices
        if not (modes and len(indices)):
            return 0
        precisions = np.array([mode.precision for mode in modes])[:, indices][:, :, indices]
        return int(np.sum(np.linalg.eigvalsh(precisions)[:, -1] > _MIN_ISOLATED_PRECISION))

    def _has_converged(self) -> bool:
        """Return whether the fit is good, and the last round added no significant mode or found only one in all.

        With expensive solves, a poor fit is accepted once a larger scan has not improved it.
        """
        if not self._modes:
            return False
        if not self._needs_thorough_search():
            return True
        earlier_count = len(select_significant_modes(self._earlier_modes))
        is_stable = (
            len(select_significant_modes(self._modes)) <= earlier_count if earlier_count else len(self._modes) == 1
        )
        if self._is_expensive and earlier_count:
            return is_stable and self._modes[0].log_mass < self._earlier_modes[0].log_mass + 1
        return is_stable and not is_poor_coarse_fit(self._target, self._modes[0])

    def _build_result(self) -> tuple[list[ParameterMode], PriorScan]:
        modes = self._modes
        if not modes:
            last_failure = self._target.forward.statistics.last_failure
            raise SolveError(last_failure or "the noise is not positive anywhere under the prior")
        if not _has_many_modes(modes):
            return modes[:_DEFAULT_MODE_COUNT], self._scan
        masses = special.softmax([mode.log_mass for mode in modes])
        is_late_or_dropped = [
            index >= _MAX_MODE_COUNT or not any(mode is earlier_mode for earlier_mode in self._earlier_modes)
            for index, mode in enumerate(modes)
        ]
        is_rugged = bool(masses[is_late_or_dropped].sum() > _MAX_LATE_MASS_FRACTION)
        return modes[:_MAX_MODE_COUNT], replace(self._scan, is_rugged=is_rugged)


def _has_many_modes(modes: Sequence[ParameterMode]) -> bool:
    if len(select_significant_modes(modes)) <= _DEFAULT_MODE_COUNT:
        return False
    return bool(np.linalg.eigvalsh(modes[0].precision)[0] > _MIN_ISOLATED_PRECISION)


def sample_prior_points(count: int, target: PosteriorDensity) -> Floats:
    """Return standard normal points of shape (count, parameters), quasi-random in the most important parameters."""
    forward = target.forward
    z = np.random.default_rng(0).standard_normal((count, target.dimension))
    indices_by_importance: Indices = np.r_[
        forward.solver_parameter_indices, forward.readout_parameter_indices, forward.noise_parameter_indices
    ]
    halton_indices = np.sort(indices_by_importance[:_MAX_HALTON_DIMENSION])
    z[:, halton_indices] = special.ndtri(generate_halton_points(count, len(halton_indices)))
    return z


def is_poor_coarse_fit(target: PosteriorDensity, mode: ParameterMode) -> bool:
    """Apply `is_poor_fit`, allowing for the error of the search's coarse solver."""
    return is_poor_fit(target.likelihood, mode.linearisation, solver_error=COARSE_SOLVER_ERROR)


def _find_local_maxima(z: Floats, log_densities: Floats) -> list[int]:
    """Return the indices of the points whose density is at least that of their nearest neighbours, highest first."""
    squared_distances = ((z[:, None] - z) ** 2).sum(axis=-1)
    neighbours = np.argsort(squared_distances, axis=1)[:, : z.shape[1] + 2]
    is_maximum = np.isfinite(log_densities) & (log_densities >= log_densities[neighbours].max(axis=1))
    order = np.argsort(-log_densities, kind="stable")
    return [index for index in order.tolist() if is_maximum[index]]
