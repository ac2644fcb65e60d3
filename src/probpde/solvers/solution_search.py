"""The search for a nonlinear problem's distinct solutions on coarse uniform levels, without the spurious ones."""

import contextlib
import math
from dataclasses import replace

import numpy as np

from probpde.errors import BranchEndError, DegenerateError, SolveError
from probpde.model.schema import SolverSpec
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals, Mean, Term
from probpde.solvers.discrete_equations import (
    NOT_CONVERGED,
    AbstractDiscreteEquations,
    AbstractLinearisableSolver,
    FixedLinearisationPoint,
    NewtonSolution,
)
from probpde.solvers.engines import GalerkinEngine, list_reserve_engines, select_engines_at
from probpde.solvers.galerkin.solver import GalerkinSolver
from probpde.solvers.global_engine.solver import GlobalSolver
from probpde.solvers.local_engine.solver import LocalSolver
from probpde.solvers.nonlinear.branches import BranchSolver, create_branch_solver, solve_from_linearisation_point
from probpde.solvers.nonlinear.deflation import DeflatedSearch
from probpde.solvers.nonlinear.initial_guesses import build_initial_guesses
from probpde.solvers.nonlinear.newton import (
    compute_distance,
    compute_variation_scales,
    is_same_solution,
    solve_newton,
)

MAX_BRANCHES = 12
ABSENT = -1
"""In `SolutionSearch.match_branches`: the branch ends before it reaches the values."""
LOST = -2
"""In `SolutionSearch.match_branches`: continuation failed for an unknown reason."""

# By dimension: the first level's cells over those of the local engine's coarsest solver, and the highest level.
_FIRST_LEVEL_GROWTH = {1: 10.0, 2: 3.7, 3: 1.2}
_MAX_LEVEL = {1: 4, 2: 2, 3: 1}
# By dimension: the least unknowns of the first level on the Galerkin engine.
_MIN_GALERKIN_NODES = {1: 80, 2: 300, 3: 300}
# Not exactly 2, so that levels share no nodes: a spurious solution of one grid then fails on the next.
_LEVEL_GROWTH = 2.1
# In radians per node spacing, of the shortest wave that a reaction sustains. With more, fronts are pinned to the nodes.
_MAX_PHASE = 1.45
# Adaptive refinements in the search for the first solution. They stop once the homotopy's progress changes by less than
# this fraction, since then it is the equations that have no solution.
_MAX_SEARCH_ROUNDS = 4
_MIN_PROGRESS_CHANGE = 0.003
# A solution is genuine if the next level changes it by less than this fraction of its sd. On adaptive levels, of which
# there are up to `_MAX_ADAPTIVE_LEVELS`, the change must also be below a fraction of the largest earlier one.
_MAX_GENUINE_CHANGE = 0.05
_MAX_ADAPTIVE_LEVELS = 5
_MAX_CHANGE_RATIO = 0.7
# One search stops after more spurious solutions than this.
_MAX_SPURIOUS_SOLUTIONS = 5
# A solution that moves farther than this when it is solved again on other nodes may have changed branch.
_MAX_TRANSFER_DISTANCE = 0.3
# A refined solution is new only if it is at least this far from every known one.
_MIN_NEW_DISTANCE = 0.1


class SolutionSearch:
    """The branches found so far, at whatever parameter values each was first found."""

    def __init__(self, pde_system: PdeSystem) -> None:
        self._needs_all_branches = pde_system.solver_settings.branches == "all"
        settings = SolverSpec(tolerance=pde_system.solver_settings.tolerance, device=pde_system.solver_settings.device)
        self._original_system = pde_system
        """The Galerkin engine's meshes are cached by system, so later solvers share them only if it gets this one."""
        self._is_galerkin = False
        self.pde_system = replace(pde_system, solver_settings=settings, layout_points=None)
        self.branches: list[BranchSolver] = []
        self.is_truncated = False
        """Whether there are more than `MAX_BRANCHES` solutions."""
        self.failure = NOT_CONVERGED
        self._uniform_solvers: dict[int, AbstractLinearisableSolver] = {}
        self._branch_solvers: dict[tuple[int, int], BranchSolver] = {}
        """By branch index and level."""
        self._reference: tuple[Values, Mean] | None = None
        """A solution, or a guess until there is one, about which the equations' scales are estimated."""

    def find_new_branches(self, values: Values) -> list[BranchSolver]:
        """Search for solutions at `values` that are on no known branch, and return the new branches."""
        known_count = len(self.branches)
        guesses = build_initial_guesses(self.pde_system, values)
        if not known_count:
            self._find_first_branches(values, guesses)
        elif self._needs_all_branches and not self.is_truncated:
            level = self._select_level(values)
            self._collect_branches(self._get_uniform_solver(level), level, values, guesses)
        return self.branches[known_count:]

    def _find_first_branches(self, values: Values, guesses: list[Mean]) -> None:
        """The engine that finds the first solution is used for all later searches."""
        engines = select_engines_at(self._original_system, values, for_inference=True)
        # Every other engine searches on the local engine's nodes.
        choices = dict.fromkeys(isinstance(engine, GalerkinEngine) for engine in engines)
        for self._is_galerkin in choices:
            with contextlib.suppress(*([SolveError] if self._is_galerkin and len(choices) > 1 else [])):
                self._search_with_refinement(values, guesses)
            if self.branches:
                return
        # Only next to a pole or a vanishing diffusivity does the weak form have solutions that the nodes lack.
        may_degenerate = bool(self.pde_system.sign_definite_formula.names)
        if may_degenerate and True not in choices and list_reserve_engines(self._original_system):
            failure = self.failure
            self._is_galerkin = True
            with contextlib.suppress(SolveError):
                self._search_with_refinement(values, guesses)
            self.failure = failure

    def _search_with_refinement(self, values: Values, guesses: list[Mean]) -> None:
        self._reference = values, guesses[0]
        self._uniform_solvers = {}
        solver = self._get_uniform_solver(0)
        last_progress = 0.0
        for _ in range(_MAX_SEARCH_ROUNDS):
            search = DeflatedSearch(solver.build_discrete_equations(values), guesses, [])
            if solution := next(search.iterate_solutions(), None):
                self._reference = values, solution.field.detached_mean
                level = self._select_level(values)
                is_uniform = solver is self._uniform_solvers[0]
                search_solver = self._get_uniform_solver(level) if is_uniform else solver
                starts = list(guesses)
                # The user's guess comes first on a level that resolves more than the one on which this was found.
                is_guess_first = self.pde_system.initial_guess is not None and search_solver is not solver
                starts.insert(int(is_guess_first), solution.field.detached_mean)
                self._collect_branches(search_solver, level, values, starts)
            self.failure = search.failure
            progress = search.homotopy_fraction
            has_stalled = last_progress < 1 and abs(progress - last_progress) < _MIN_PROGRESS_CHANGE * last_progress
            if self.branches or search.best_approximation is None or has_stalled:
                return
            # A layer may be too thin for these nodes, and then the best approximation shows where to refine.
            try:
                finer = solver.with_linearisation_point(
                    FixedLinearisationPoint(search.best_approximation)
                ).create_finer_solver(values)
            except SolveError:
                return
            if finer is None:
                return
            solver = finer
            guesses = [*build_initial_guesses(self.pde_system, values)[:3], search.best_approximation]
            last_progress = progress

    def match_branches(self, values: Values) -> list[int]:
        """Return for each branch the index of the first with the same solution at `values`, or `ABSENT` or `LOST`."""
        matches = self._match_on_level(values, 0)
        # Coarse nodes are more likely to lose a solution than to keep one too long.
        if matches == list(range(len(matches))):
            return matches
        level = self._select_level(values)
        return self._match_on_level(values, level) if level else matches

    def _match_on_level(self, values: Values, level: int) -> list[int]:
        equations = self._get_uniform_solver(level).build_discrete_equations(values)
        matches = []
        states: dict[int, Floats] = {}
        for index, branch in enumerate(self.branches):
            try:
                state = self._compute_branch_state(index, level, equations)
            except SolveError as error:
                matches.append(ABSENT if isinstance(error, BranchEndError | DegenerateError) else LOST)
                continue
            states[index] = state
            same = (
                other for other in states if is_same_solution(equations, state, states[other], branch.variable_scales)
            )
            matches.append(next(same))
        return matches

    def get_branch_solver(self, index: int, values: Values) -> BranchSolver:
        """Return a solver for branch `index` on uniform nodes that are fine enough for `values`."""
        return self._get_branch_on_level(index, self._select_level(values))

    def create_finer_branch_solver(self, index: int, values: Values) -> BranchSolver:
        """Return a solver for branch `index` on the level after that, starting at `values`."""
        start = FixedLinearisationPoint(self.get_branch_solver(index, values).solve(values).detached_mean)
        linear_solver = self._get_uniform_solver(self._select_level(values) + 1).with_linearisation_point(start)
        return create_branch_solver(linear_solver, values, max_levels=1)

    def _get_branch_on_level(self, index: int, level: int) -> BranchSolver:
        """Return the branch on the level's nodes, or on its own if those are finer or the level lacks it."""
        key = index, level
        if key not in self._branch_solvers:
            branch = self.branches[index]
            self._branch_solvers[key] = branch
            linear_solver = self._get_uniform_solver(level)
            if len(linear_solver.points) > len(branch.points):
                with contextlib.suppress(SolveError):
                    start = FixedLinearisationPoint(branch.solve(branch.values).detached_mean)
                    self._branch_solvers[key] = create_branch_solver(
                        linear_solver.with_linearisation_point(start), branch.values, max_levels=1
                    )
        return self._branch_solvers[key]

    def _get_uniform_solver(self, level: int) -> AbstractLinearisableSolver:
        if level not in self._uniform_solvers:
            self._uniform_solvers[level] = self._create_uniform_solver(level)
        return self._uniform_solvers[level]

    def _create_uniform_solver(self, level: int) -> AbstractLinearisableSolver:
        assert self._reference is not None
        pde_system = self.pde_system
        dimension = pde_system.domain.dimension
        values, reference = self._reference
        linearisation_point = FixedLinearisationPoint(reference)
        if self._is_galerkin and level:
            first = self._get_uniform_solver(0)
            assert isinstance(first, GalerkinSolver)
            # A higher order moves every node within the cells, which bisection would not.
            return first.create_uniform_level(len(first.points) * _LEVEL_GROWTH ** (level - 1 / 2), first.order + 1)
        if self._is_galerkin:
            initial = GalerkinSolver.create_initial_solver(
                self._original_system,
                values,
                for_inference=False,
                for_search=True,
                linearisation_point=linearisation_point,
            )
            return initial.create_uniform_level(_MIN_GALERKIN_NODES[dimension] / len(pde_system.fields), initial.order)
        if dimension > 3:
            settings = GlobalSolver.create_initial_solver(
                pde_system, values, linearisation_point
            ).settings.with_size_factor(2**level)
            return GlobalSolver(pde_system, settings, values, has_requested_points=False)
        growth = max(_FIRST_LEVEL_GROWTH[dimension] / len(pde_system.fields), 1) * _LEVEL_GROWTH**level
        return LocalSolver.create_coarsest_solver(
            pde_system, values, for_inference=False, linearisation_point=linearisation_point, growth=growth
        )

    def _select_level(self, values: Values) -> int:
        """Return the first level that resolves the shortest wave that the reaction terms sustain at `values`."""
        assert self._reference is not None
        dimension = self.pde_system.domain.dimension
        points = self._get_uniform_solver(0).points
        spacings = self._get_uniform_solver(0).estimate_spacings()
        phases = [0.0]
        for field, equation in enumerate(self.pde_system.equations):
            rows, _ = equation.linearise_about_function(self._reference[1], points, values)
            coefficients = dict(zip(rows.terms, rows.weights.T, strict=True))
            reaction = coefficients.get(Term(field, (0,) * dimension))
            for axis, orders in enumerate(2 * np.eye(dimension, dtype=int)):
                diffusion = coefficients.get(Term(field, tuple(orders)))
                if reaction is None or diffusion is None:
                    continue
                with np.errstate(all="ignore"):
                    squared_wavenumbers = np.nan_to_num(reaction / diffusion, posinf=0, neginf=0)
                wavenumber = math.sqrt(max(np.quantile(squared_wavenumbers, 0.98), 0))
                phases.append(wavenumber * spacings[axis])
        refinement = max(max(phases) / _MAX_PHASE, 1)
        required_level = math.ceil(dimension * math.log(refinement, _LEVEL_GROWTH))
        return min(required_level, _MAX_LEVEL.get(dimension, 0))

    def _compute_branch_state(self, index: int, level: int, equations: AbstractDiscreteEquations) -> Floats:
        """Return the state of branch `index` on the nodes of `equations`, converged there if possible."""
        branch = self._get_branch_on_level(index, level)
        solution = branch.compute_solution(equations.values)
        if branch.linear_solver.build_discrete_equations(equations.values).sample_points is equations.sample_points:
            return solution.state
        start = equations.project_function(solution.field.evaluate_mean)
        with contextlib.suppress(SolveError):
            state = solve_newton(equations.linearise(start), branch.variable_scales).state
            if compute_distance(equations, state, start, branch.variable_scales) < _MAX_TRANSFER_DISTANCE:
                return state
        return start

    def _list_known_states(self, level: int, equations: AbstractDiscreteEquations) -> list[Floats]:
        states = []
        for index in range(len(self.branches)):
            with contextlib.suppress(SolveError):
                states.append(self._compute_branch_state(index, level, equations))
        return states

    def _collect_branches(
        self, solver: AbstractLinearisableSolver, level: int, values: Values, guesses: list[Mean]
    ) -> None:
        """Add the genuine new solutions on the nodes of `solver` to `branches`."""
        equations = solver.build_discrete_equations(values)
        known_states = self._list_known_states(level, equations)
        # In 3-D, a full search at each of several parameter values would take longer than the rest of a fit.
        is_brief = bool(known_states) and self.pde_system.domain.dimension >= 3
        search = DeflatedSearch(equations, guesses, known_states, is_brief=is_brief)
        spurious_count = 0
        for solution in search.iterate_solutions(try_first_guess=not self.branches):
            if len(self.branches) >= MAX_BRANCHES:
                self.is_truncated = True
                return
            branch = BranchSolver(solver, values, solution)
            if self._is_genuine(branch, level, solution):
                self.branches.append(branch)
                if not self._needs_all_branches:
                    return
                continue
            spurious_count += 1
            if spurious_count > _MAX_SPURIOUS_SOLUTIONS:
                return
            search.skip_neighbourhood(solution.state)

    def _is_genuine(self, branch: BranchSolver, level: int, solution: NewtonSolution) -> bool:
        """Whether `solution` persists under refinement, as a solution that is not yet known."""
        values = branch.values
        with contextlib.suppress(SolveError):
            next_level = self._get_uniform_solver(level + 1).with_linearisation_point(
                FixedLinearisationPoint(solution.field.detached_mean)
            )
            finer_solution, _ = solve_from_linearisation_point(next_level, values)
            if (
                _compute_relative_change(solution.field.evaluate_mean, finer_solution.field.evaluate_mean, branch)
                < _MAX_GENUINE_CHANGE
            ):
                return True
        # It is spurious, or else too sharp for uniform nodes. Adaptive nodes tell which.
        solver = branch
        changes: list[float] = []
        with contextlib.suppress(SolveError):
            while len(changes) < _MAX_ADAPTIVE_LEVELS and (finer := solver.create_finer_solver(values)):
                change = _compute_relative_change(
                    solver.solve(values).evaluate_mean, finer.solve(values).evaluate_mean, finer
                )
                if changes and change < min(_MAX_GENUINE_CHANGE, _MAX_CHANGE_RATIO * max(changes)):
                    return self._is_new(finer, branch, level)
                changes.append(change)
                solver = finer
        return False

    def _is_new(self, refined: BranchSolver, coarse: BranchSolver, level: int) -> bool:
        """Refinement may have moved a spurious solution onto a genuine one that is already known."""
        values = coarse.values
        scales = coarse.variable_scales
        equations = coarse.linear_solver.build_discrete_equations(values)
        state = equations.project_function(refined.solve(values).evaluate_mean)
        min_distance = max(
            compute_distance(equations, state, coarse.compute_solution(values).state, scales), _MIN_NEW_DISTANCE
        )
        known_states = self._list_known_states(level, equations)
        return all(compute_distance(equations, state, other, scales) > min_distance for other in known_states)


def _compute_relative_change(first: Mean, second: Mean, solver: BranchSolver) -> float:
    """Return the mean absolute difference at the solver's nodes over the sd. A singular corner counts little in it."""
    functionals = [Functionals.from_points(solver.points, variable) for variable in range(len(solver.variable_scales))]
    first_samples = np.column_stack([first(variable) for variable in functionals])
    second_samples = np.column_stack([second(variable) for variable in functionals])
    scales = compute_variation_scales(solver.variable_scales, [first_samples, second_samples])
    return float(np.mean(np.abs(first_samples - second_samples) / scales))
