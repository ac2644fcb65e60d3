"""A steady nonlinear weak form as discrete equations for Newton's method, continuation and deflation.

States are those of the `Discretisation`, and their samples are the values at its nodes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np
import scipy.sparse

from probpde.errors import CheckFailure, SolveError, UndefinedError
from probpde.model.formulas.evaluation import Formula
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.caching import BoundedCache
from probpde.numerics.functionals import Mean
from probpde.solvers.discrete_equations import (
    NOT_CONVERGED,
    AbstractDiscreteEquations,
    AbstractLinearisation,
    LinearisationPoint,
    NewtonSolution,
    SourceResponse,
    StoredSolution,
    check_step_contraction,
    require_definite_signs,
)
from probpde.solvers.galerkin.boundary_layers import find_degenerate_ends
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.integrals import CellRegion, Integral, Key, Operator
from probpde.solvers.galerkin.posterior import GalerkinField, GalerkinMean
from probpde.solvers.galerkin.reduced_basis import Resolvent
from probpde.solvers.galerkin.schemes import AbstractScheme
from probpde.solvers.galerkin.weak_form import WeakForm
from probpde.solvers.protocols import NEAR_FOLD

# The relative residual of the linear solve in one step. The next step corrects what it leaves.
_STEP_RESIDUAL = 1e-7
# The solves that a Jacobian is expected to serve: on an interval, enough to choose the factors with least overhead.
_SOLVE_COUNT = 5
_INTERVAL_SOLVE_COUNT = 50


@dataclass(frozen=True, eq=False)
class GalerkinEquations(AbstractDiscreteEquations):
    """The residual on one discretisation, at one set of parameter values.

    Attributes:
        reference: The discretisation before its mesh is moved to `values`. States carry over between all such moves.
        get_finer: Returns the discretisation of the next order, which only the variance of a solution needs.
    """

    reference: Discretisation
    values: Values
    get_finer: Callable[[], Discretisation] | None = None
    # Neither the mean nor the variance depends on the last linearisation.
    relinearisation_tolerance: float = np.inf

    @cached_property
    def discretisation(self) -> Discretisation:
        return self.reference.move_to(self.values)

    @cached_property
    def _residuals(self) -> BoundedCache[bytes, Floats]:
        """A trial state that is accepted is linearised next."""
        return BoundedCache(1)

    @property
    def pde_system(self) -> PdeSystem:
        return self.reference.pde_system

    @property
    def sample_points(self) -> Floats:
        return self.reference.nodes

    @property
    def state_variables(self) -> Indices:
        # A multiplier enters linearly, so it does no harm to count it with the last variable.
        return np.minimum(self.reference.state_variables, len(self.pde_system.variables) - 1)

    @property
    def has_degenerate_end(self) -> bool:
        return self.reference.mesh.dimension == 1 and bool(find_degenerate_ends(self.pde_system, self.values).any())

    def project_function(self, function: Mean) -> Floats:
        discretisation = self.discretisation
        if isinstance(function, GalerkinMean):
            source = function.discretisation
            # Moved meshes are cached, so a comparison of their identities would depend on earlier solves.
            is_same_mesh = source.mesh.cells is discretisation.mesh.cells and all(
                function.values[name] == self.values[name] for name in self.pde_system.materials.parameters
            )
            if is_same_mesh and source.order <= discretisation.order:
                state = np.zeros(discretisation.size)
                state[discretisation.find_unknowns(source)] = function.state
                return state
        return discretisation.project_function(function)

    def sample_state(self, state: Floats) -> Floats:
        return (self.reference.nodal_matrix @ state).reshape(len(self.pde_system.variables), -1).T

    def transfer_state(self, solution: StoredSolution) -> Floats:
        return solution.state if solution.sample_points is self.sample_points else self.project_function(solution.mean)

    def validate_state(self, state: Floats) -> None:
        self.compute_residual(state)

    def linearise(self, state: Floats) -> GalerkinLinearisation:
        key = state.tobytes(), *self.values.items()
        linearisation = self.reference.linearisations.get_or_compute(key, partial(_factorise_jacobian, self, state))
        return GalerkinLinearisation(self, state, *linearisation)

    def linearise_at_function(self, function: Mean) -> GalerkinLinearisation:
        return self.linearise(self.project_function(function))

    def build_homotopy(self, state: Floats, *, drop_reactions: bool) -> Callable[[float], AbstractDiscreteEquations]:
        discretisation = self.discretisation
        residual = self.compute_residual(state)
        if drop_reactions:
            other_residual, other_stiffness, transport = _split_off_reactions(discretisation.weak_form)
            with _blame_state():
                matrix = discretisation.assemble_matrix(other_stiffness, self.values, state)
                constant = discretisation.assemble_vector(other_residual, self.values, state) - matrix @ state
                matrix += discretisation.assemble_matrix(transport, self.values, state)
        else:
            matrix = self.assemble_jacobian(state)
            constant = residual - matrix @ state
        return lambda fraction: _HomotopyEquations(
            self.reference, self.values, self.get_finer, linear_problem=(matrix, constant), fraction=fraction
        )

    def compute_residual(self, state: Floats) -> Floats:
        """Raise `SolveError` as `validate_state` does."""
        return self._residuals.get_or_compute(state.tobytes(), partial(self._assemble_residual, state))

    def _assemble_residual(self, state: Floats) -> Floats:
        discretisation = self.discretisation
        with _blame_state():
            residual = discretisation.compute_residual(self.values, state)
            formula = _get_sign_definite_formula(discretisation.weak_form)
            if formula.names:
                extrema = []
                for quadrature in discretisation.get_quadratures(CellRegion(), self.values):
                    outputs = discretisation.evaluate_formula(formula, quadrature, self.values, state, None)
                    extrema += [list(map(np.min, outputs)), list(map(np.max, outputs))]
                require_definite_signs(np.array(extrema))
        return residual

    def assemble_jacobian(self, state: Floats) -> scipy.sparse.csr_array:
        with _blame_state():
            return self.discretisation.assemble_matrix(self.discretisation.weak_form.stiffness, self.values, state)

    def create_solution(self, state: Floats) -> NewtonSolution:
        if not np.isfinite(state).all():
            raise SolveError(NOT_CONVERGED)
        mean = GalerkinMean(self.discretisation, self.values, state)
        return NewtonSolution(GalerkinField(mean, partial(self._take_finer_step, mean)), state)

    def _take_finer_step(self, mean: GalerkinMean) -> GalerkinMean:
        assert self.get_finer is not None
        return type(self)(self.get_finer(), self.values).linearise_at_function(mean).target_mean


@dataclass(frozen=True, eq=False)
class _HomotopyEquations(GalerkinEquations):
    """`fraction` times the residual, plus 1 − `fraction` times that of `linear_problem`, a matrix and a constant."""

    linear_problem: tuple[scipy.sparse.csr_array, Floats] | None = None
    fraction: float = 0.0

    def linearise(self, state: Floats) -> GalerkinLinearisation:
        return GalerkinLinearisation(self, state, *_factorise_jacobian(self, state))

    def _take_finer_step(self, mean: GalerkinMean) -> GalerkinMean:
        assert self.get_finer is not None
        return GalerkinEquations(self.get_finer(), self.values).linearise_at_function(mean).target_mean

    def compute_residual(self, state: Floats) -> Floats:
        assert self.linear_problem is not None
        matrix, constant = self.linear_problem
        residual = (1 - self.fraction) * (matrix @ state + constant)
        return residual + self.fraction * super().compute_residual(state) if self.fraction else residual

    def assemble_jacobian(self, state: Floats) -> scipy.sparse.csr_array:
        assert self.linear_problem is not None
        matrix = (1 - self.fraction) * self.linear_problem[0]
        return matrix + self.fraction * super().assemble_jacobian(state) if self.fraction else matrix


class GalerkinLinearisation(AbstractLinearisation):
    equations: GalerkinEquations

    def __init__(self, equations: GalerkinEquations, state: Floats, jacobian: Resolvent, step: Floats) -> None:
        """`step` is the full Newton step from `state`."""
        self.equations = equations
        self.state = state
        self.jacobian = jacobian
        self.target = equations.create_solution(state + step)

    @property
    def target_mean(self) -> GalerkinMean:
        assert isinstance(self.target.field, GalerkinField)
        return self.target.field.mean

    def take_chord_step(self, state: Floats) -> NewtonSolution:
        step = self.jacobian.solver.solve(-self.equations.compute_residual(state), _STEP_RESIDUAL)
        return self.equations.create_solution(state + step)

    def reuse_for(self, equations: AbstractDiscreteEquations, state: Floats) -> GalerkinLinearisation:
        assert isinstance(equations, GalerkinEquations)
        step = self.jacobian.solver.solve(-equations.compute_residual(state), _STEP_RESIDUAL)
        return GalerkinLinearisation(equations, state, self.jacobian, step)

    def build_source_response(self, scales: Floats) -> SourceResponse:
        """The source is given at the nodes of the diffusive fields, and integrated with the volume around each."""
        discretisation = self.equations.reference
        fields = discretisation.weak_form.equations.diffusive_fields
        cell_nodes = discretisation.spaces[fields[0]].cell_dofs
        volumes = np.bincount(cell_nodes.ravel(), np.repeat(discretisation.mesh.volumes, cell_nodes.shape[1]))
        node_count = len(volumes)
        nodal_matrix = discretisation.nodal_matrix[
            np.add.outer(np.multiply(fields, node_count), range(node_count)).ravel()
        ]
        # The sizes of the multipliers are unknown, and they do not occur in the highest terms.
        unknown_scales = np.r_[scales, np.zeros(len(discretisation.starts))][discretisation.state_variables]
        row_sizes = abs(self.jacobian.matrix) @ unknown_scales
        equation_sizes = [np.median(row_sizes[discretisation.get_slice(field)]) for field in fields]
        weights = np.outer(equation_sizes, volumes / volumes.sum()).ravel()

        def apply_source(source: Floats) -> tuple[Floats, Floats]:
            response = self.jacobian.solver.solve(nodal_matrix.T @ (weights * source), _STEP_RESIDUAL)
            return response, nodal_matrix @ response

        points = np.tile(discretisation.nodes, (len(fields), 1))
        return SourceResponse(points, np.repeat(fields, node_count), apply_source)


class NewtonStepScheme(AbstractScheme):
    """Solves the problem linearised about the interpolant of `linearisation_point`."""

    def __init__(
        self,
        discretisation: Discretisation,
        tolerance: float,
        linearisation_point: LinearisationPoint,
        equations_type: type[GalerkinEquations],
    ) -> None:
        super().__init__(discretisation, tolerance)
        self._equations_type = equations_type
        self._linearisation_point = linearisation_point

    def solve(self, values: Values) -> GalerkinMean:
        return self._linearise_at_values(values).target_mean

    def get_resolvents(self, values: Values) -> Sequence[Resolvent]:
        return [self._linearise_at_values(values).jacobian]

    def find_failure(self, finer: AbstractScheme, values: Values) -> CheckFailure | None:
        assert isinstance(finer, NewtonStepScheme)
        linearisation = finer._linearise_at_values(values)
        start = linearisation.state
        target = linearisation.target.state
        try:
            second_step = linearisation.take_chord_step(target).state - target
        except SolveError:
            return NEAR_FOLD
        return check_step_contraction(*map(linearisation.equations.sample_state, (start, target - start, second_step)))

    def _linearise_at_values(self, values: Values) -> GalerkinLinearisation:
        return self._equations_type(self.discretisation, values).linearise_at_function(
            self._linearisation_point(values)
        )


def _factorise_jacobian(equations: GalerkinEquations, state: Floats) -> tuple[Resolvent, Floats]:
    """Return the factorised Jacobian at `state`, and the Newton step."""
    residual = equations.compute_residual(state)
    jacobian = create_jacobian(equations.discretisation, equations.assemble_jacobian(state))
    return jacobian, jacobian.solver.solve(-residual, _STEP_RESIDUAL)


def create_jacobian(discretisation: Discretisation, matrix: scipy.sparse.csr_array) -> Resolvent:
    solve_count = _INTERVAL_SOLVE_COUNT if discretisation.mesh.dimension == 1 else _SOLVE_COUNT
    return Resolvent(0, np.zeros(1, complex), matrix, discretisation.factorise_matrix(matrix, solve_count))


@contextmanager
def _blame_state() -> Iterator[None]:
    """A value that is not finite may be the fault of an iterate, so it must not be reported as one of the formulas."""
    try:
        with np.errstate(all="ignore"):
            yield
    except UndefinedError as error:
        raise SolveError(str(error)) from None


@lru_cache(4)
def _get_sign_definite_formula(weak_form: WeakForm) -> Formula:
    expressions = weak_form.pde_system.sign_definite_formula.expressions
    return Formula(*map(weak_form.equations.prepare_expression, expressions))


@lru_cache(4)
def _split_off_reactions(weak_form: WeakForm) -> tuple[Operator, Operator, Operator]:
    """Separate the cell terms of the diffusive fields' equations that are not fluxes.

    Returns:
        The residual without them, the stiffness without them, and the part of their own stiffness that acts on
        derivatives and multipliers.
    """
    diffusive_fields = weak_form.equations.diffusive_fields
    variable_count = len(weak_form.pde_system.variables)

    def is_other(integral: Integral, key: Key) -> bool:
        test = key[0]
        return integral.region != CellRegion() or test.kind > 0 or test.variable not in diffusive_fields

    def is_transport(integral: Integral, key: Key) -> bool:
        trial = key[1]
        assert trial is not None
        return not is_other(integral, key) and (trial.kind > 0 or trial.variable >= variable_count)

    def select_terms(operator: Operator, is_selected: Callable[[Integral, Key], bool]) -> Operator:
        selections = [
            Integral(
                integral.region,
                {key: term for key, term in integral.coefficients.items() if is_selected(integral, key)},
            )
            for integral in operator
        ]
        return [integral for integral in selections if integral.coefficients]

    return (
        select_terms(weak_form.residual, is_other),
        select_terms(weak_form.stiffness, is_other),
        select_terms(weak_form.stiffness, is_transport),
    )
