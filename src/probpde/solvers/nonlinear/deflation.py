"""The solutions of one set of discrete equations, each sought with the earlier ones deflated."""

import contextlib
from collections.abc import Iterator

import numpy as np

from probpde.errors import SolveError
from probpde.numerics.arrays import Floats
from probpde.numerics.functionals import Mean
from probpde.solvers.discrete_equations import NOT_CONVERGED, AbstractDiscreteEquations, NewtonSolution
from probpde.solvers.nonlinear.continuation import Homotopy
from probpde.solvers.nonlinear.initial_guesses import iterate_modal_starts
from probpde.solvers.nonlinear.newton import MAX_DEFLATED_STEPS, compute_distance, shift_state, solve_newton
from probpde.solvers.scaling import VariableScales

# A start this near a known solution is not tried.
_MIN_START_DISTANCE = 1e-3
# Nor is a start along a solution's mode that is nearer to a known solution than this times its own displacement.
_MIN_MODAL_START_SEPARATION = 0.3
# How many of the guesses get the homotopy without reactions, and continuation, when Newton's method fails.
_PREFERRED_GUESS_COUNT = 2
# How many of a solution's softest modes are scanned. A branch that has just split off lies along one of the first.
_MODE_COUNT = 5
_BRIEF_MODE_COUNT = 2
# Each deflated step costs a factorisation. This many are enough for a start that approximates a solution.
_MAX_BRIEF_DEFLATED_STEPS = 2


class DeflatedSearch:
    """A search for the solutions of one set of discrete equations."""

    def __init__(
        self,
        equations: AbstractDiscreteEquations,
        guesses: list[Mean],
        known_states: list[Floats],
        *,
        is_brief: bool = False,
    ) -> None:
        """With `is_brief`, fewer starts are tried, and each is abandoned sooner."""
        self._mode_count = _BRIEF_MODE_COUNT if is_brief else _MODE_COUNT
        self._max_deflated_steps = _MAX_BRIEF_DEFLATED_STEPS if is_brief else MAX_DEFLATED_STEPS
        self._equations = equations
        self._known_states = list(known_states)
        self._unexplored_states = list(known_states)
        self._variable_scales = self._compute_scales(guesses[0])
        self._starts = [equations.project_function(guess) for guess in guesses]
        first_fields = [
            np.nan_to_num(equations.sample_state(start)[:, 0], posinf=0, neginf=0) for start in self._starts
        ]
        self._max_guess_size = max(float(np.abs(field).max()) for field in first_fields)
        self.best_approximation: Mean | None = None
        """The last solution, or else the end of a homotopy that stopped short."""
        self.homotopy_fraction = 0.0
        """How far along the homotopy `best_approximation` is. It is 1 for a solution."""
        self.failure = NOT_CONVERGED

    def iterate_solutions(self, *, try_first_guess: bool = False) -> Iterator[NewtonSolution]:
        """Yield solutions that are not yet known.

        With `try_first_guess`, or a guess of the user's, Newton's method starts from the first guess before all else.
        With both, the second guess is next if that fails.
        """
        has_user_guess = self._equations.pde_system.initial_guess is not None
        if try_first_guess or has_user_guess:
            yield from self._solve_from(self._starts[0])
        if try_first_guess and has_user_guess and not self._known_states:
            yield from self._solve_from(self._starts[1])
        if not self._known_states:
            yield from self._find_first_solution()
        if not self._known_states:
            return
        explored_states: list[Floats] = []
        yield from self._explore_solutions(explored_states)
        # After the neighbourhood of each solution, a few of the guesses are tried again with deflation.
        untried_starts = self._starts[1:] if try_first_guess else self._starts
        for start in untried_starts[:8:2]:
            yield from self._solve_from(start)
            yield from self._explore_solutions(explored_states)

    def skip_neighbourhood(self, state: Floats) -> None:
        """Do not search around a spurious solution, where there are only more of them."""
        self._unexplored_states = [other for other in self._unexplored_states if other is not state]

    def _explore_solutions(self, explored_states: list[Floats]) -> Iterator[NewtonSolution]:
        """Search around each unexplored solution, and append it to `explored_states`."""
        while self._unexplored_states:
            state = self._unexplored_states.pop(0)
            yield from self._search_along_modes(state)
            # Between two stable solutions lies an unstable one.
            neighbours = sorted(explored_states, key=lambda other: self._compute_distance(state, other))
            for other in neighbours[:2]:
                yield from self._solve_from((state + other) / 2)
            explored_states.append(state)

    def _find_first_solution(self) -> Iterator[NewtonSolution]:
        defined_starts = []
        for start in self._starts:
            try:
                self._equations.validate_state(start)
                defined_starts.append(start)
            except SolveError as error:
                self.failure = str(error)
        if not defined_starts:
            return
        self.failure = NOT_CONVERGED
        if self._equations.has_degenerate_end:
            yield from self._solve_from(shift_state(self._equations, defined_starts[0]))
        for index, start in enumerate(defined_starts):
            is_preferred = index < _PREFERRED_GUESS_COUNT
            for drop_reactions in (True, False) if is_preferred else (False,):
                if not self._known_states:
                    yield from self._solve_by_homotopy(
                        start, drop_reactions=drop_reactions, use_continuation=is_preferred
                    )
        # Beyond an ignition point the only solution is far from anything that the linear problem leads to.
        if not self._known_states:
            yield from self._search_along_modes(defined_starts[0])

    def _solve_by_homotopy(
        self, start: Floats, *, drop_reactions: bool, use_continuation: bool
    ) -> Iterator[NewtonSolution]:
        """Try Newton's method, and if that fails and no homotopy has made progress yet, continuation."""
        try:
            homotopy = Homotopy(self._equations, start, drop_reactions=drop_reactions)
        except SolveError:
            return
        yield from self._solve_from(homotopy.solution.state if drop_reactions else start)
        if use_continuation and not self._known_states and not self.homotopy_fraction:
            homotopy.follow_path(self._variable_scales)
            self.best_approximation = homotopy.solution.field.detached_mean
            self.homotopy_fraction = homotopy.fraction
            if homotopy.fraction == 1:
                yield self._record_solution(homotopy.solution)

    def _search_along_modes(self, state: Floats) -> Iterator[NewtonSolution]:
        # Where there are several solutions there are often many, and in one dimension an extra start costs little.
        is_one_dimensional = self._equations.pde_system.domain.dimension == 1
        add_fixed_steps = len(self._known_states) > (2 if is_one_dimensional else 3)
        with contextlib.suppress(SolveError):
            linearisation = self._equations.linearise(state)
            for start in iterate_modal_starts(
                linearisation,
                self._variable_scales,
                self._max_guess_size,
                self._mode_count,
                add_fixed_steps=add_fixed_steps,
            ):
                min_distance = _MIN_MODAL_START_SEPARATION * self._compute_distance(start, state)
                if all(self._compute_distance(start, other) > min_distance for other in self._known_states):
                    yield from self._solve_from(start)

    def _solve_from(self, start: Floats) -> Iterator[NewtonSolution]:
        """Yield the new solution that Newton's method reaches from `start`, if there is one."""
        if any(self._compute_distance(start, other) < _MIN_START_DISTANCE for other in self._known_states):
            return
        try:
            linearisation = self._equations.linearise(start)
            solution = solve_newton(
                linearisation, self._variable_scales, self._known_states, max_deflated_steps=self._max_deflated_steps
            )
        except SolveError:
            return
        yield self._record_solution(solution)

    def _record_solution(self, solution: NewtonSolution) -> NewtonSolution:
        self._known_states.append(solution.state)
        self._unexplored_states.append(solution.state)
        self.best_approximation = solution.field.detached_mean
        self.homotopy_fraction = 1.0
        self._variable_scales = self._compute_scales(solution.field.evaluate_mean)
        return solution

    def _compute_scales(self, function: Mean) -> VariableScales:
        return VariableScales.from_solution(self._equations.pde_system, self._equations.values, function)

    def _compute_distance(self, first: Floats, second: Floats) -> float:
        return compute_distance(self._equations, first, second, self._variable_scales)
