"""Linear problems with constant coefficients: exact in time on a Krylov space, and by reduced bases in inference.

The operator is factorised at the discretisation's reference values. Reduced bases for successively wider boxes of
parameter values around them are built on demand, each as a function of the reference values alone, so that no result
depends on the order of the solves. Every reduced solve estimates its own error, and gives way to a fresh one.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from probpde.errors import SolveError
from probpde.numerics.arrays import Floats, Values, generate_halton_points
from probpde.numerics.caching import BoundedCache
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.linear_problem import LinearProblem, TermAssembler
from probpde.solvers.galerkin.posterior import GalerkinMean
from probpde.solvers.galerkin.reduced_basis import (
    BasisBuilder,
    BasisLimitError,
    ReducedBasis,
    Resolvent,
    Subspace,
    solve_dense,
)
from probpde.solvers.galerkin.schemes import AbstractScheme
from probpde.solvers.transient.exponential_integrator import ExponentialTrajectory, StateSpaceModel
from probpde.solvers.transient.krylov_reduction import reflect_spurious_eigenvalues
from probpde.solvers.transient.output_times import OutputTimes

# In prior sds: where each prior's quantiles are tabulated, to measure distances between parameter values.
_SCORES = np.linspace(-12, 12, 1201)
# In prior sds: the half-widths of the boxes for which reduced bases are trained.
_TRAINING_RADII = (0.03, 0.4, 2.5)
# The widest serves the search for modes, which needs less accuracy. Each basis has this multiple of the tolerance.
_TOLERANCE_FACTORS = (1, 1, 4)
# In prior sds. Within this distance the reference factorisations precondition a fresh solve.
_MAX_PRECONDITIONED_DISTANCE = 0.5
# With more parameters, a basis would cost more to train than it saves.
_MAX_TRAINED_PARAMETERS = 12
# A reduced solve is accepted up to this multiple of the tolerance, since its error estimate is a random sketch.
_MAX_ERROR_IN_TOLERANCES = 4
# A dense solve with more vectors is no cheaper than a sparse one.
_MAX_REDUCED_SIZE = 130
_MAX_KRYLOV_SIZE = 450
# The basis for a posterior may be larger, and gives way only in the far tails.
_MAX_FROZEN_SIZE = 200
_MAX_FROZEN_ERROR_IN_TOLERANCES = 30
# Without one, each solve has its own Krylov space, and only this factor on the tolerance keeps the density smooth.
_UNREDUCED_TOLERANCE_FACTOR = 0.02
# A new factorisation is cheaper than enlarging the reference's Krylov space by more than half plus this many vectors.
_MIN_ENLARGEMENT = 20
# An iteration of a steady solve is cheap, and gains several digits.
_STEADY_TOLERANCE_FACTOR = 1e-2

# Test frequencies are in this ratio, from the reciprocal of the span to this multiple of that of the shortest time.
_FREQUENCY_RATIO = 3.0
_MAX_FREQUENCY_FACTOR = 4.0
_DECADES_PER_RESOLVENT = 2.3
# As a fraction of the span, for the shortest time that is resolved.
_MIN_TIME_FRACTION = 1e-8
# The same for the relaxation time of constraints. A shorter one would cost the slow modes their digits.
_MIN_RELAXATION_FRACTION = 1e-10
# In relaxation times: when the constraints hold to rounding.
_SETTLING_FACTOR = 40


class LinearScheme(AbstractScheme):
    def __init__(
        self, discretisation: Discretisation, tolerance: float, output_times: OutputTimes | None, *, for_inference: bool
    ) -> None:
        """`output_times` is None for a steady problem."""
        super().__init__(discretisation, tolerance if output_times else _STEADY_TOLERANCE_FACTOR * tolerance)
        pde_system = discretisation.pde_system
        self._output_times = output_times
        self._assembler = TermAssembler(discretisation)
        self._input_names = [*pde_system.priors, *pde_system.functions, *pde_system.mixed_indicators]
        self._quantiles = {name: prior.from_normal(_SCORES) for name, prior in pde_system.priors.items()}
        self._reference_scores = self._compute_scores(discretisation.reference_values)
        # A basis for a velocity and one for a pressure need not satisfy the inf-sup condition together.
        is_reducible = not (pde_system.functions or discretisation.weak_form.equations.constraint_fields)
        self._is_reduced = for_inference and is_reducible and 0 < len(pde_system.priors) <= _MAX_TRAINED_PARAMETERS
        self._is_frozen = False
        self._frozen_basis: ReducedBasis | None = None
        self._means = BoundedCache[object, GalerkinMean](4)
        self._resolvents = BoundedCache[object, list[Resolvent]](1)
        self._reference = BoundedCache[None, tuple[list[Resolvent], LinearProblem]](1)
        self._krylov_spaces = BoundedCache[None, tuple[BasisBuilder, Subspace]](1)
        self._reduced_bases = BoundedCache[int, ReducedBasis | None](len(_TRAINING_RADII))

    def solve(self, values: Values) -> GalerkinMean:
        reference_values = self.discretisation.reference_values
        is_reference = all(values[name] == reference_values[name] for name in self._input_names)
        if not self._is_reduced or (is_reference and not self._is_frozen):
            return self.solve_afresh(values)
        key = "reduced", *(values[name] for name in self._input_names)
        return self._means.get_or_compute(key, lambda: self._solve_reduced(values))

    def solve_afresh(self, values: Values) -> GalerkinMean:
        key = tuple(values[name] for name in self._input_names)
        return self._means.get_or_compute(key, lambda: self._solve_problem(self._create_problem(values)))

    def create_reduced_scheme(self, training_values: Sequence[Values]) -> LinearScheme:
        """One basis then serves the whole posterior, since a change of basis would make its density jump."""
        if self._is_frozen or not self._is_reduced:
            return self
        scheme = copy.copy(self)
        scheme._is_frozen = True
        scheme._frozen_basis = self._train_basis(training_values, self.tolerance, _MAX_FROZEN_SIZE, 1)
        scheme._means = BoundedCache(4)
        scheme.description = {"reduced_basis": str(scheme._frozen_basis.basis.shape[1] if scheme._frozen_basis else 0)}
        if scheme._frozen_basis is None:
            scheme.tolerance = _UNREDUCED_TOLERANCE_FACTOR * self.tolerance
            scheme._krylov_spaces = BoundedCache(1)
        return scheme

    def is_preconditioned(self, values: Values) -> bool:
        return self._is_reduced and self._compute_distance(values) <= _MAX_PRECONDITIONED_DISTANCE

    def get_resolvents(self, values: Values) -> Sequence[Resolvent]:
        if self.is_preconditioned(values):
            return self._get_reference()[0]
        return self._get_own_resolvents(self._create_problem(values))

    @np.errstate(all="ignore")
    def _solve_reduced(self, values: Values) -> GalerkinMean:
        problem = self._create_problem(values)
        for reduced, max_error in self._iterate_bases(values):
            with contextlib.suppress(BasisLimitError):
                projections = reduced.project_problem(problem)
                if reduced.estimate_error(projections) < max_error:
                    return self._solve_projection(problem, reduced.basis, projections)
        return self._solve_problem(problem)

    def _iterate_bases(self, values: Values) -> Iterator[tuple[ReducedBasis, float]]:
        """Yield the bases to try, each with the largest error estimate at which it is accepted."""
        if self._is_frozen:
            if self._frozen_basis:
                yield self._frozen_basis, _MAX_FROZEN_ERROR_IN_TOLERANCES * self.tolerance
            return
        # The first basis that is trained nearly this far, and the next.
        first = min(
            int(np.searchsorted(_TRAINING_RADII, self._compute_distance(values) / 1.3)), len(_TRAINING_RADII) - 1
        )
        for tier in range(first, min(first + 2, len(_TRAINING_RADII))):
            if (reduced := self._get_reduced_basis(tier)) is None:
                return
            yield reduced, _MAX_ERROR_IN_TOLERANCES * _TOLERANCE_FACTORS[tier] * self.tolerance

    @np.errstate(all="ignore")
    def _solve_problem(self, problem: LinearProblem) -> GalerkinMean:
        values = problem.values
        if not problem.inputs.any():
            projections = [problem.inputs[:0], np.zeros((0, 0)), np.zeros((0, 0))]
            return self._solve_projection(problem, problem.inputs[:, :0], projections)
        if problem.forcing is None and (self._has_reference_operator(values) or not self.is_preconditioned(values)):
            return self._solve_directly(problem)
        # In fewer dimensions a factorisation costs less than the vectors that a change of the parameters needs in time.
        is_factorisation_cheap = self.discretisation.mesh.dimension < 3 and problem.forcing is not None
        if self.is_preconditioned(values) and (self._has_reference_operator(values) or not is_factorisation_cheap):
            with contextlib.suppress(BasisLimitError):
                builder, start = self._get_krylov_space()
                return self._solve_by_enlarging(problem, builder, start, _MIN_ENLARGEMENT + 3 * start.size // 2)
        if problem.forcing is None:
            return self._solve_directly(problem)
        builder = BasisBuilder(self.discretisation, self._get_own_resolvents(problem), problem.inputs)
        return self._solve_by_enlarging(problem, builder, builder.create_initial_subspace(), _MAX_KRYLOV_SIZE)

    def _solve_directly(self, problem: LinearProblem) -> GalerkinMean:
        (resolvent,) = self._get_own_resolvents(problem)
        return GalerkinMean(
            problem.discretisation, problem.values, problem.offset + resolvent.solver.solve(problem.inputs[:, 0])
        )

    def _solve_by_enlarging(
        self, problem: LinearProblem, builder: BasisBuilder, start: Subspace, max_size: int
    ) -> GalerkinMean:
        subspace, projections = builder.enlarge_subspace(start, problem, problem.inputs, self.tolerance, max_size)
        return self._solve_projection(problem, subspace.basis, projections)

    def _solve_projection(self, problem: LinearProblem, basis: Floats, projections: Sequence[Floats]) -> GalerkinMean:
        inputs, stiffness = (array[: basis.shape[1]] for array in projections[:2])
        forcing = problem.forcing
        if forcing is None:
            return GalerkinMean(
                problem.discretisation, problem.values, problem.offset + basis @ solve_dense(stiffness, inputs)[:, 0]
            )
        mass = projections[2][: basis.shape[1]]
        span = float(np.ptp(forcing.edges))
        # With ε·K in the mass, a constraint relaxes in the time ε, whatever its index. The rest lags by ε.
        relaxation_time = max(self.tolerance * self._shortest_time / 10, _MIN_RELAXATION_FRACTION * span)
        solved = solve_dense(mass + relaxation_time * stiffness, np.hstack([-stiffness, inputs]))
        splits = np.cumsum([len(mass), 1, len(problem.impulse_times)])
        state_matrix, initial_state, jumps, input_matrix = np.split(solved, splits, axis=1)
        if len(self.discretisation.spaces) > 1:
            state_matrix = reflect_spurious_eigenvalues(state_matrix, span)
        state_jumps = dict(zip(problem.impulse_times, jumps.T, strict=True))
        model = StateSpaceModel(state_matrix, input_matrix, basis, basis[:, :0], initial_state[:, 0], state_jumps)
        trajectory = ExponentialTrajectory(model, forcing, span, self.tolerance)
        settling_time = _SETTLING_FACTOR * relaxation_time
        return GalerkinMean(problem.discretisation, problem.values, problem.offset, trajectory, settling_time)

    def _create_problem(self, values: Values, *, has_offsets: bool = True) -> LinearProblem:
        offsets = self._field_offsets if has_offsets else np.zeros(len(self.discretisation.spaces))
        return LinearProblem(self._assembler, values, offsets)

    @cached_property
    def _field_offsets(self) -> Floats:
        """The medians, at the reference values, of the initial values' varying part or of a steady solution."""
        discretisation = self.discretisation
        fields = range(len(discretisation.spaces))
        if self._output_times:
            return self._assembler.compute_initial_offsets()
        if not self._is_reduced:
            return np.zeros(len(fields))
        (resolvent,), problem = self._get_reference()
        state = resolvent.solver.solve(problem.inputs[:, 0], self.tolerance)
        is_vertex = discretisation.layout.degrees == 1
        return np.array([np.median(state[is_vertex & (discretisation.state_variables == field)]) for field in fields])

    def _compute_scores(self, values: Values) -> Floats:
        return np.array([np.interp(values[name], quantiles, _SCORES) for name, quantiles in self._quantiles.items()])

    def _compute_distance(self, values: Values) -> float:
        """In prior sds, from the reference values."""
        return float(np.abs(self._compute_scores(values) - self._reference_scores).max(initial=0))

    @cached_property
    def _operator_parameters(self) -> list[str]:
        """Those that move the mesh change the matrices too."""
        pde_system = self.discretisation.pde_system
        return [*pde_system.operator_parameters, *pde_system.geometry_parameters]

    def _has_reference_operator(self, values: Values) -> bool:
        reference_values = self.discretisation.reference_values
        return all(values[name] == reference_values[name] for name in self._operator_parameters)

    def _get_own_resolvents(self, problem: LinearProblem) -> list[Resolvent]:
        """Experiments, and parameters that enter only the sources, share a factorisation."""
        if self._has_reference_operator(problem.values):
            return self._get_reference()[0]
        key = tuple(problem.values[name] for name in self._operator_parameters)
        return self._resolvents.get_or_compute(key, lambda: self._factorise_problem(problem))

    def _get_reference(self) -> tuple[list[Resolvent], LinearProblem]:
        def factorise_reference() -> tuple[list[Resolvent], LinearProblem]:
            problem = self._create_problem(
                self.discretisation.reference_values, has_offsets=self._output_times is not None
            )
            return self._factorise_problem(problem), problem

        return self._reference.get_or_compute(None, factorise_reference)

    def _factorise_problem(self, problem: LinearProblem) -> list[Resolvent]:
        discretisation = problem.discretisation
        if problem.forcing is None:
            solver = discretisation.factorise_matrix(problem.stiffness.matrix, 20 if self._is_reduced else 3)
            return [Resolvent(0, np.zeros(1, complex), problem.stiffness.matrix, solver)]
        slowest = 1 / np.ptp(problem.forcing.edges)
        decades = math.log10(_MAX_FREQUENCY_FACTOR / self._shortest_time / slowest)
        frequencies = slowest * np.logspace(0, decades, 2 + int(decades / math.log10(_FREQUENCY_RATIO)))
        resolvents = []
        for group in np.array_split(frequencies, math.ceil(decades / _DECADES_PER_RESOLVENT)):
            shift = math.sqrt(group[0] * group[-1])
            matrix = problem.stiffness.matrix + shift * problem.mass.matrix
            resolvents.append(
                Resolvent(shift, slowest + 1j * group, matrix, discretisation.factorise_matrix(matrix, 50))
            )
        return resolvents

    @cached_property
    def _shortest_time(self) -> float:
        """The shortest delay from a jump to an output, or the shortest time in which the forcing changes."""
        time = self.discretisation.pde_system.time
        assert time is not None
        assert self._output_times is not None
        breakpoints = time.breakpoint_finder(self.discretisation.reference_values)
        span = time.stop - time.start
        times = self._output_times.times
        if not len(times):
            times = self._output_times.skip_initial_layers(np.array([time.start]))
        shortest = min(breakpoints.compute_delays(times).min(), np.diff(breakpoints.edges).min(), span / 10)
        return max(float(shortest), _MIN_TIME_FRACTION * span)

    def _get_krylov_space(self) -> tuple[BasisBuilder, Subspace]:
        def build_space() -> tuple[BasisBuilder, Subspace]:
            resolvents, _ = self._get_reference()
            problem = self._create_problem(self.discretisation.reference_values)
            inputs = self._get_training_inputs(problem)
            builder = BasisBuilder(self.discretisation, resolvents, inputs)
            start = builder.create_initial_subspace()
            return builder, builder.enlarge_subspace(start, problem, inputs, self.tolerance, _MAX_KRYLOV_SIZE)[0]

        return self._krylov_spaces.get_or_compute(None, build_space)

    def _get_training_inputs(self, problem: LinearProblem) -> Floats:
        """Experiments combine the terms of the load in their own proportions, so each term needs its response."""
        has_experiments = bool(self.discretisation.pde_system.mixed_indicators)
        return np.hstack([problem.inputs, problem.load_terms]) if has_experiments else problem.inputs

    def _get_reduced_basis(self, tier: int) -> ReducedBasis | None:
        return self._reduced_bases.get_or_compute(tier, lambda: self._train_tier(tier))

    def _train_tier(self, tier: int) -> ReducedBasis | None:
        priors = self.discretisation.pde_system.priors
        offsets = np.clip(3 * generate_halton_points(4 + 2 * len(priors), len(priors)) - 1.5, -1, 1)
        training_values = []
        for scores in self._reference_scores + _TRAINING_RADII[tier] * offsets:
            numbers = [float(prior.from_normal(score)) for prior, score in zip(priors.values(), scores, strict=True)]
            training_values.append(dict(zip(priors, numbers, strict=True)))
        return self._train_basis(training_values, _TOLERANCE_FACTORS[tier] * self.tolerance, _MAX_REDUCED_SIZE, 0.5)

    @np.errstate(all="ignore")
    def _train_basis(
        self, training_values: Sequence[Values], tolerance: float, max_size: int, min_fraction: float
    ) -> ReducedBasis | None:
        """Return a basis for as many of `training_values` as fit in it, or None if that is below `min_fraction`."""
        try:
            builder, subspace = self._get_krylov_space()
        except SolveError:
            return None
        if subspace.size > max_size:
            return None
        for index, values in enumerate(training_values):
            try:
                problem = self._create_problem({**self.discretisation.reference_values, **values})
                inputs = self._get_training_inputs(problem)
                subspace, _ = builder.enlarge_subspace(subspace, problem, inputs, tolerance, max_size)
            except BasisLimitError:
                if index < min_fraction * len(training_values):
                    return None
                break
            except SolveError:
                continue
        return ReducedBasis(subspace.basis, builder)
