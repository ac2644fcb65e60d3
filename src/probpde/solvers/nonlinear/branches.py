"""Solvers for one branch of a nonlinear problem on one discretisation.

A solution is verified and refined as the linear problem that is obtained by linearising about it.
"""

import contextlib
import copy
from dataclasses import replace

import numpy as np

from probpde.errors import BranchEndError, CheckFailure, FailureCode, SolveError, SpuriousSolutionError, has_code
from probpde.model.formulas.forms import bind_coordinates
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.cell_mesh import CellMesh
from probpde.numerics.functionals import Mean
from probpde.solvers.discrete_equations import AbstractLinearisableSolver, FixedLinearisationPoint, NewtonSolution
from probpde.solvers.nonlinear.continuation import ContinuationPoint, follow_branch, solve_with_stored_jacobian
from probpde.solvers.nonlinear.newton import compute_distance, shift_state, solve_newton
from probpde.solvers.protocols import AbstractField, AbstractSolver, Difference, FinerSolve, Sum
from probpde.solvers.scaling import VariableScales

# A solution that finer nodes move by more than this fraction of its sd is on a different branch.
_MAX_REFINEMENT_DISTANCE = 0.45
# How many finer levels may be tried for one that has the branch.
_MAX_FINER_LEVELS = 3
_MAX_CONTINUATION_POINTS = 150
# An intermediate point with a smaller trust radius is not stored.
_MIN_STORED_TRUST_RADIUS = 0.003
# In prior widths: how far from its parameter values a Jacobian may still make the chord method converge fast.
_MAX_JACOBIAN_DISTANCE = 1.0
# With one parameter, the branch does not exist beyond this multiple of the distance to a known fold.
_FOLD_MARGIN = 1.2
_UNRESOLVED_NONLINEARITY = CheckFailure(
    FailureCode.UNRESOLVED_NONLINEARITY, "a function of the solution has a peak too narrow for the node spacing"
)


class _AbstractNonlinearSolver(AbstractSolver):
    """A solver that runs Newton's method on the discretisation of `linear_solver`."""

    def __init__(self, linear_solver: AbstractLinearisableSolver) -> None:
        self.linear_solver = linear_solver

    @property
    def points(self) -> Floats:
        return self.linear_solver.points

    @property
    def description(self) -> dict[str, str]:
        return self.linear_solver.description

    def export_mesh(self, values: Values) -> CellMesh | None:
        return self.linear_solver.export_mesh(values)

    def sample_probe_points(self) -> tuple[Floats, Floats]:
        return self.linear_solver.sample_probe_points()


class BranchSolver(_AbstractNonlinearSolver):
    """Follows one branch by continuation from the nearest parameter values at which it has been solved.

    Paths are straight in *parameter vectors*, which hold the logarithms of the positive parameters and the values of
    the others.
    """

    def __init__(self, linear_solver: AbstractLinearisableSolver, values: Values, solution: NewtonSolution) -> None:
        """`solution` solves the equations of `linear_solver` at `values`."""
        super().__init__(linear_solver.with_linearisation_point(self._compute_mean))
        self.pde_system = linear_solver.pde_system
        self.values = values
        self.variable_scales = VariableScales.from_solution(self.pde_system, values, solution.field.evaluate_mean)
        self._names = self.pde_system.solution_parameters
        priors = self.pde_system.priors
        is_positive = [priors[name].support[0] >= 0 and values[name] > 0 for name in self._names]
        self._is_logarithmic = np.array(is_positive, dtype=bool)
        quartiles = [priors[name].from_normal(np.array([-0.7, 0.7])) for name in self._names]
        self._prior_widths = np.ptp(self._apply_logarithms(np.reshape(quartiles, (-1, 2)).T), axis=0) + 1e-300
        self._parameter_vectors = self._to_vector(values)[None]
        self._continuation_points = [
            ContinuationPoint.from_solution(solution, linear_solver.build_discrete_equations(values))
        ]
        self._fold_vectors = self._parameter_vectors[:0]
        self._latest: tuple[Values, NewtonSolution] | None = dict(values), solution
        self.values_before_folds: list[Values] = []
        """Regular values just before each fold, from which to search for the branch that meets this one there."""

    @property
    def folds(self) -> list[Values]:
        return [self._to_values(vector, {}) for vector in self._fold_vectors]

    def clone_for_worker(self) -> BranchSolver:
        clone = copy.copy(self)
        clone._parameter_vectors = self._parameter_vectors.copy()
        clone._continuation_points = list(self._continuation_points)
        clone.values_before_folds = []
        # As after pickling, since a new solve at the same values differs by rounding.
        clone._latest = None
        return clone

    def without_continuation(self) -> AbstractSolver:
        start = FixedLinearisationPoint(self._compute_mean(self.values))
        return FixedStartSolver(self.linear_solver.with_linearisation_point(start))

    def solve(self, values: Values) -> AbstractField:
        return self.compute_solution(values).field

    def compute_solution(self, values: Values) -> NewtonSolution:
        if self._latest is None or any(self._latest[0][name] != values[name] for name in self._names):
            self._latest = dict(values), self._continue_to(values)
        return self._latest[1]

    def run_finer_solve(self, values: Values) -> FinerSolve:
        finer_solve = self.linear_solver.run_finer_solve(values)
        if self._has_unresolved_nonlinearity(values):
            finer_solve = replace(finer_solve, failure=_UNRESOLVED_NONLINEARITY)
        if has_code(finer_solve.failure, FailureCode.NEAR_FOLD):
            correction = self._compute_nonlinear_correction(values)
            if correction:
                return replace(finer_solve, correction=correction, failure=None)
        # The iteration error of Newton's method counts too.
        iteration_error = Difference(self.linear_solver.solve(values).detached_mean, self._compute_mean(values))
        return replace(finer_solve, correction=Sum(finer_solve.correction, iteration_error))

    def create_coarser_solver(self) -> AbstractSolver:
        return self.linear_solver.create_coarser_solver()

    def create_finer_solver(self, values: Values) -> BranchSolver | None:
        values = self.find_regular_values(values)
        finer = self.linear_solver.create_finer_solver(values)
        return None if finer is None else create_branch_solver(finer, values, max_levels=_MAX_FINER_LEVELS)

    def find_regular_values(self, values: Values) -> Values:
        """Return `values`, or the nearest solved ones that are clear of any fold or bifurcation.

        Next to one of those, new nodes might lose the branch.
        """
        if len(self._continuation_points) == 1:
            return values
        self.compute_solution(values)
        order = self._compute_distances(self._to_vector(values)).argsort()
        regular_indices = (index for index in order if not self._continuation_points[index].is_nearly_singular)
        index = next(regular_indices, order[-1])
        return values if index == order[0] else self._to_values(self._parameter_vectors[index], values)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_latest": None}

    def _has_unresolved_nonlinearity(self, values: Values) -> bool:
        """A field takes every value between those at two nodes, so a peak there counts though neither samples it."""
        equations = self.linear_solver.build_discrete_equations(values)
        points = equations.sample_points
        samples = equations.sample_state(self.compute_solution(values).state)
        for features in self.pde_system.nonlinear_features:
            for name, field in features.field_indices.items():
                order = np.argsort(samples[:, field])
                lower, upper = order[:-1], order[1:]
                inputs = {**values, **bind_coordinates(self.pde_system.domain.coordinates, points[upper])}
                inputs |= {other: samples[upper, index] for other, index in features.field_indices.items()}
                intervals = {name: (samples[lower, field], samples[upper, field])}
                if features.detect_skipped_features(inputs, intervals, len(upper)).any():
                    return True
        return False

    def _compute_nonlinear_correction(self, values: Values) -> Mean | None:
        """Return the converged solution on finer nodes minus this one, or None if there is none nearby.

        The shift of a sharp front is as nonlinear as a fold, but Newton's method then still converges.
        """
        try:
            finer = self.linear_solver.create_finer_solver(values)
            if finer is None:
                return None
            solution, distance = solve_from_linearisation_point(finer, values)
        except SolveError:
            return None
        if distance < _MAX_REFINEMENT_DISTANCE:
            return Difference(solution.field.detached_mean, self._compute_mean(values))
        return None

    def _compute_mean(self, values: Values) -> Mean:
        return self.solve(values).detached_mean

    def _continue_to(self, values: Values) -> NewtonSolution:
        """Follow the branch to `values`, and store the points and any fold on the way."""
        target = self._to_vector(values)
        nearest = int(self._compute_distances(target).argmin())
        origin = self._parameter_vectors[nearest].copy()  # Storing a point may overwrite it.
        path = target - origin
        if len(target) == 1:
            fold_offsets = self._fold_vectors - origin
            if np.any(fold_offsets * path > _FOLD_MARGIN * fold_offsets**2):
                raise BranchEndError

        if nearby_solution := self._solve_near_first_point(values, self._continuation_points[nearest]):
            return nearby_solution

        def interpolate_values(fraction: float) -> Values:
            return values if fraction == 1 else self._to_values(origin + fraction * path, values)

        steps = follow_branch(
            lambda fraction: self.linear_solver.build_discrete_equations(interpolate_values(fraction)),
            self._continuation_points[nearest],
            self.variable_scales,
        )
        last_regular_fraction = 0.0
        try:
            for fraction, point, solution in steps:
                last_solution = solution
                if fraction == 1 or point.trust_radius > _MIN_STORED_TRUST_RADIUS:
                    self._store_point(origin + fraction * path, point)
                if not point.is_nearly_singular:
                    last_regular_fraction = fraction
        except BranchEndError as end:
            self._fold_vectors = np.vstack([self._fold_vectors, origin + end.path_fraction * path])
            if last_regular_fraction > 0:
                self.values_before_folds.append(interpolate_values(last_regular_fraction))
            raise
        return last_solution

    def _solve_near_first_point(self, values: Values, start: ContinuationPoint) -> NewtonSolution | None:
        """Only the first point's Jacobian is reused, so that one factorisation serves a whole posterior."""
        if (
            not self.linear_solver.reuses_jacobians
            or self._compute_distances(self._to_vector(values))[0] > _MAX_JACOBIAN_DISTANCE
        ):
            return None
        first_point = self._continuation_points[0]
        source_equations = self.linear_solver.build_discrete_equations(first_point.values)
        equations = self.linear_solver.build_discrete_equations(values)
        if not (equations.sample_points is source_equations.sample_points is first_point.sample_points):
            return None
        return solve_with_stored_jacobian(equations, start, source_equations, first_point.state, self.variable_scales)

    def _store_point(self, vector: Floats, point: ContinuationPoint) -> None:
        """At the limit, a new point replaces its nearest neighbour, so that the points stay well distributed."""
        if len(self._continuation_points) < _MAX_CONTINUATION_POINTS:
            self._parameter_vectors = np.vstack([self._parameter_vectors, vector])
            self._continuation_points.append(point)
        else:
            index = int(self._compute_distances(vector).argmin())
            self._parameter_vectors[index] = vector
            self._continuation_points[index] = point

    def _compute_distances(self, vector: Floats) -> Floats:
        """Return the distance from `vector` to each continuation point, in prior widths."""
        return np.linalg.norm((self._parameter_vectors - vector) / self._prior_widths, axis=1)

    def _to_values(self, vector: Floats, other_values: Values) -> Values:
        numbers = np.where(self._is_logarithmic, np.exp(np.minimum(vector, 700)), vector)
        return {**other_values, **dict(zip(self._names, numbers.tolist(), strict=True))}

    def _to_vector(self, values: Values) -> Floats:
        return self._apply_logarithms(np.array([values[name] for name in self._names], dtype=float))

    def _apply_logarithms(self, numbers: Floats) -> Floats:
        return np.where(self._is_logarithmic, np.log(np.maximum(numbers, 1e-300)), numbers)


class FixedStartSolver(_AbstractNonlinearSolver):
    """Starts Newton's method from the linear solver's linearisation point for every solve."""

    def __init__(self, linear_solver: AbstractLinearisableSolver) -> None:
        super().__init__(linear_solver)
        self._latest: BranchSolver | None = None

    def solve(self, values: Values) -> AbstractField:
        """The result is linearised at the solution itself, as adjoints require."""
        return self._get_branch(values).linear_solver.solve(values)

    def run_finer_solve(self, values: Values) -> FinerSolve:
        return self._get_branch(values).run_finer_solve(values)

    def create_coarser_solver(self) -> AbstractSolver:
        coarser = self.linear_solver.create_coarser_solver()
        assert isinstance(coarser, AbstractLinearisableSolver)
        return FixedStartSolver(coarser)

    def create_finer_solver(self, values: Values) -> AbstractSolver | None:
        finer = self._get_branch(values).create_finer_solver(values)
        return None if finer is None else finer.without_continuation()

    def _get_branch(self, values: Values) -> BranchSolver:
        if self._latest is None or self._latest.values != values:
            solution, _ = solve_from_linearisation_point(self.linear_solver, values)
            self._latest = BranchSolver(self.linear_solver, dict(values), solution)
        return self._latest


def solve_from_linearisation_point(
    linear_solver: AbstractLinearisableSolver, values: Values
) -> tuple[NewtonSolution, float]:
    """Return the solution that Newton's method reaches from the solver's linearisation point, and its distance."""
    linearisation_mean = linear_solver.get_linearisation_mean(values)
    assert linearisation_mean is not None
    equations = linear_solver.build_discrete_equations(values)
    variable_scales = VariableScales.from_solution(linear_solver.pde_system, values, linearisation_mean)
    start = equations.project_function(linearisation_mean)
    try:
        solution = solve_newton(equations.linearise(start), variable_scales)
    except SolveError:
        if not equations.has_degenerate_end:
            raise
        solution = solve_newton(equations.linearise(shift_state(equations, start)), variable_scales)
    return solution, compute_distance(equations, solution.state, start, variable_scales)


def create_branch_solver(linear_solver: AbstractLinearisableSolver, values: Values, *, max_levels: int) -> BranchSolver:
    """Return a solver for the branch near the linearisation point, on the first level that has it.

    Raises:
        VanishedError: If none of `max_levels` levels, starting with `linear_solver`, has a solution nearby.
    """
    current = linear_solver
    for level_count in range(1, max_levels + 1):
        with contextlib.suppress(SolveError):
            solution, distance = solve_from_linearisation_point(current, values)
            if distance < _MAX_REFINEMENT_DISTANCE:
                return BranchSolver(current, values, solution)
        finer = current.create_finer_solver(values) if level_count < max_levels else None
        if finer is None:
            break
        current = finer
    raise SpuriousSolutionError(
        f"a solution found on coarser points does not exist with {len(linear_solver.points):,} points"
    )
