"""A posteriori calibration of a solver's covariance, for any engine.

A finer solve gives an estimate e of the error. It misses the finer solve's own error, and the previous level shows how
large that is: if errors are η times their estimates (η is the effectivity index), the mean moves by η(e_coarser − e)
between the levels. The solver's covariance is scaled to the size of η e, and η² e eᵀ is added for the error's shape.

Relative sizes are RMS norms over the domain, divided by the sd of the field over the domain, for the worst field.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from probpde.errors import CheckFailure, FailureCode
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values, compute_rms
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.convergence_rate import Extrapolation
from probpde.solvers.growth_envelope import GrowthEnvelope
from probpde.solvers.protocols import NOT_UNIQUE, AbstractField, AbstractSolver, Sum
from probpde.solvers.scaling import compute_field_scales, compute_scalar_scales, find_coupled_scalars

# Convergence is monotone while each error estimate is below this fraction of the last, and η is below its limit.
_MAX_CONTRACTION = 0.75
_MAX_EFFECTIVITY_INDEX = 4.0
# Levels that do not converge monotonically pass only if their relative difference is below this.
_MAX_ERRATIC_CHANGE = 2e-3
# Without monotone convergence the estimate is unreliable, so this multiple of the last change counts as error too.
_ERRATIC_CHANGE_FACTOR = 2
# Multiplies each error estimate.
_SAFETY_FACTOR = 1.2

# The solver's own sd is never scaled by less: only it represents directions that the equations leave free.
_MIN_SD_SCALE = 0.01
# If the solver's own sd has no meaningful size, the error is assumed to fall by at most this factor on each level.
_MAX_ERROR_REDUCTION = 7.0
# No method gains more digits by halving the spacing. An estimate that falls faster has probably missed the error.
_MAX_DIGITS_PER_HALVING = 6
# An sd is conservative if that bound on the rate exceeds the estimated error by this factor.
_MIN_CONSERVATIVE_RATIO = 3
# The relative error that rounding of the geometry causes.
_GEOMETRY_ROUNDING = 1e-10

# The error on a manufactured solution falls with refinement only if solutions are unique. It must be below the
# maximum, and either negligible or below a fraction of the coarser level's.
_MAX_MANUFACTURED_ERROR = 0.05
_NEGLIGIBLE_MANUFACTURED_ERROR = 1e-3
_MAX_MANUFACTURED_ERROR_RATIO = 0.8

# A level with a larger relative sd may be far from the solution however well it converges, so it is no reference.
_MAX_REFERENCE_SD = 0.05
# With a larger relative sd over the domain, a small error estimate at the sensors may be chance.
_MAX_SD_FOR_OUTPUTS = 0.15
_MAX_SAMPLED_OUTPUTS = 500
# With fewer points, one more level is cheap enough to test a conservative sd.
_MAX_CHEAP_POINTS = 150

# A variable is constant if its sd is within this multiple of its error estimate, plus rounding relative to the others.
_MAX_CONSTANT_ERROR_RATIO = 3
_CONSTANT_ROUNDING = 1e-7
# Rounding noise would differ between two solves, so a scalar whose sd is this many times their difference does vary.
_MIN_RESOLVED_ERROR_RATIO = 30
# No tolerance could be met relative to an sd of zero. So a constant field is measured against a fraction of the other
# fields' sds, a constant scalar against at least a fraction of its magnitude, and no variable against rounding.
_CONSTANT_FIELD_FRACTION = 0.03
_CONSTANT_SCALAR_FRACTION = 0.1
_MIN_SD_TO_MAGNITUDE = 1e-9
# A variable with a smaller sd than that is uniform up to rounding, and is measured against this much of its magnitude.
_UNIFORM_SD_TO_MAGNITUDE = 1e-6

type LinearCombination = Sequence[tuple[float, Mean]]


def _evaluate_combination(combination: LinearCombination, functionals: Functionals) -> Floats:
    return sum((weight * function(functionals) for weight, function in combination), np.zeros(len(functionals)))


@dataclass(frozen=True)
class _UnitField:
    """The function for which one field is 1 everywhere, and the others are 0."""

    field: int

    def __call__(self, functionals: Functionals) -> Floats:
        field_count = 1 + max([self.field, *(term.field for term in functionals.terms)])
        return functionals.apply_to_constants(field_count)[:, self.field]


@dataclass(frozen=True)
class CheckedField(AbstractField):
    """A solver's posterior with a calibrated covariance, and the result of its verification."""

    raw: AbstractField
    scale: float
    """Multiplies the sd of `raw`."""
    errors: Sequence[LinearCombination]
    """Each adds its outer product to the covariance."""
    field_sds: Floats
    """Each field's sd over the domain, then each scalar's over time. A constant has its characteristic size."""
    widths: Floats
    """The domain's extent along each axis."""
    relative_sd: float
    """The RMS posterior sd over the field's sd, for the worst field."""
    failure: CheckFailure | None
    """Why the covariance cannot be trusted, if it cannot."""
    is_conservative: bool = False
    """Whether the sd comes mostly from the bound on the convergence rate, and not from the error estimate."""
    sequences: Sequence[Extrapolation] = ()
    """Successive refinements, for testing the convergence of a particular quantity."""
    geometry_error: float = _GEOMETRY_ROUNDING
    """The relative error that the approximation of the geometry causes on every level."""
    growth: GrowthEnvelope | None = None

    def evaluate_mean(self, functionals: Functionals) -> Floats:
        return self.raw.evaluate_mean(functionals)

    def evaluate_variance(self, functionals: Functionals) -> Floats:
        return (
            self.scale**2 * self.raw.evaluate_variance(functionals)
            + (self._evaluate_errors(functionals) ** 2).sum(axis=1)
            + self.estimate_rounding_error(functionals) ** 2
        )

    def evaluate_covariance(self, left: Functionals, right: Functionals) -> Floats:
        left_errors = self._evaluate_errors(left)
        right_errors = left_errors if right is left else self._evaluate_errors(right)
        error_covariance = left_errors @ right_errors.T
        if right is left:
            error_covariance += np.diag(self.estimate_rounding_error(left) ** 2)
        return self.scale**2 * self.raw.evaluate_covariance(left, right) + error_covariance

    def estimate_rounding_error(self, functionals: Functionals) -> Floats:
        """Return the engine's rounding error plus that of the geometry."""
        relative_errors = np.full(len(functionals), self.geometry_error)
        if self.growth and functionals.sums is None:
            relative_errors *= self.growth(functionals.points)
        return self.raw.estimate_rounding_error(functionals) + relative_errors * self.estimate_sizes(functionals)

    def estimate_sizes(self, functionals: Functionals) -> Floats:
        """Return the size of each functional on fields that vary by their sds across the domain."""
        term_sizes = [self.field_sds[term.field] / np.prod(self.widths**term.orders) for term in functionals.terms]
        return np.abs(functionals.apply_sums(np.abs(functionals.weights) @ term_sizes))

    def _evaluate_errors(self, functionals: Functionals) -> Floats:
        """Return an array of shape (functionals, errors)."""
        return np.column_stack([_evaluate_combination(error, functionals) for error in self.errors])


class Level:
    """One solver's solution at one set of parameter values, with its finer solve."""

    def __init__(self, solver: AbstractSolver, values: Values) -> None:
        self.solver = solver
        self.values = values
        self.field = solver.solve(values)
        self.finer_solve = solver.run_finer_solve(values)

    @property
    def error_estimate(self) -> LinearCombination:
        return [(1.0, self.finer_solve.correction)]

    @property
    def corrected_mean(self) -> LinearCombination:
        return [(1.0, self.field.evaluate_mean), *self.error_estimate]


@dataclass(frozen=True)
class VerifiedLevel:
    """A solver with its calibrated solution."""

    solver: AbstractSolver
    coarser_solver: AbstractSolver
    """The coarser solver that it was verified against. With fixed points this is `solver` itself."""
    field: CheckedField
    level_count: int
    """How many levels of this engine were solved to reach it."""

    output_sd: float = np.inf
    """The relative sd of the observations, if that may stand in for the field's."""

    def meets_tolerance(self, tolerance: float) -> bool:
        relative_sd = self.field.relative_sd
        are_outputs_accurate = self.output_sd <= tolerance and relative_sd <= _MAX_SD_FOR_OUTPUTS
        return self.field.failure is None and (relative_sd <= tolerance or are_outputs_accurate)


def compute_output_sd(pde_system: PdeSystem, field: CheckedField, values: Values) -> float:
    """Return the RMS sd of an observation over the sd of its values, for the worst that has several rows."""
    ratios = []
    for observation in pde_system.observations:
        if observation.row_count > 1 and observation.quantity.depends_on_solution:
            outputs, functionals = observation.evaluate(values, field.evaluate_mean)
            sample = functionals[:: 1 + len(functionals) // _MAX_SAMPLED_OUTPUTS]
            ratios.append(np.sqrt(field.evaluate_variance(sample).mean()) / (outputs.std() + 1e-300))
    return float(np.nan_to_num(max(ratios, default=np.inf), nan=np.inf))


class _ErrorNorm:
    """RMS norms at a level's probe points, relative to the sds of its solution."""

    def __init__(self, pde_system: PdeSystem, level: Level) -> None:
        points, self._weights = level.solver.sample_probe_points()
        variable_count = len(pde_system.variables)
        self.probes = Functionals.from_blocks(
            [Functionals.from_points(points, index) for index in range(variable_count)]
        )
        self._cache: dict[Mean, Floats] = {}
        self.field_sds = self._compute_field_sds(pde_system, level)

    def evaluate(self, combination: LinearCombination) -> Floats:
        """Return the values at the probe points, with shape (variables, points)."""
        for _, function in combination:
            if function not in self._cache:
                self._cache[function] = function(self.probes).reshape(-1, len(self._weights))
        return sum(weight * self._cache[function] for weight, function in combination)  # type: ignore[return-value]

    def compute_relative_norm(self, probe_values: Floats) -> float:
        return float(np.max(self._compute_rms(probe_values) / self.field_sds))

    def _compute_rms(self, probe_values: Floats) -> Floats:
        return np.sqrt(probe_values.reshape(-1, len(self._weights)) ** 2 @ self._weights)

    def _compute_field_sds(self, pde_system: PdeSystem, level: Level) -> Floats:
        """Return each variable's sd over the domain, or a substitute for one that is constant."""
        solution = self.evaluate(level.corrected_mean)
        means = solution @ self._weights
        sds = self._compute_rms(solution - means[:, None])
        magnitudes = self._compute_rms(solution)
        if len(sds) > 1:
            count = len(pde_system.fields)
            errors = self._compute_rms(self.evaluate(level.error_estimate))
            scales = np.array(compute_field_scales(pde_system, level.values, level.field.evaluate_mean))
            sds[:count] = _floor_constant_fields(sds[:count], errors[:count], scales)
            if pde_system.scalars:
                scalar_sizes = compute_scalar_scales(pde_system, level.values, level.field.evaluate_mean, scales)
                # Where scalars cancel in its equation, a field that is zero keeps their rounding error.
                largest_scalar = np.max(magnitudes[count:] / scalar_sizes * find_coupled_scalars(pde_system))
                rounding = _MIN_SD_TO_MAGNITUDE * np.maximum(magnitudes[:count], largest_scalar * scales) + 1e-150
                sds[:count] = np.maximum(sds[:count], rounding)
                equivalent_sds = np.max(sds[:count] / scales) * scalar_sizes
                sds[count:] = _floor_constant_scalars(sds[count:], errors[count:], magnitudes[count:], equivalent_sds)
        is_uniform = sds < _MIN_SD_TO_MAGNITUDE * magnitudes
        return np.where(is_uniform, _UNIFORM_SD_TO_MAGNITUDE * magnitudes, sds) + 1e-150


def _floor_constant_fields(sds: Floats, errors: Floats, scales: Floats) -> Floats:
    """Return `sds`, raised for constant fields to a fraction of the largest one, in the units given by `scales`."""
    largest = np.max(sds / scales)
    is_constant = sds < _MAX_CONSTANT_ERROR_RATIO * errors + _CONSTANT_ROUNDING * scales * largest
    return np.maximum(sds, is_constant * _CONSTANT_FIELD_FRACTION * scales * largest)


def _floor_constant_scalars(sds: Floats, errors: Floats, magnitudes: Floats, equivalent_sds: Floats) -> Floats:
    """Return `sds`, raised for constant scalars. `equivalent_sds` matter as much in the equations as the fields' do."""
    sizes = np.maximum(equivalent_sds, _CONSTANT_SCALAR_FRACTION * magnitudes)
    # `equivalent_sds` hold at the initial state, where a scalar may have no effect yet, so they can be far too large.
    is_resolved = (errors > 0) & (sds > _MIN_RESOLVED_ERROR_RATIO * errors) & (sds > _CONSTANT_ROUNDING * magnitudes)
    is_constant = ~is_resolved & (sds < _MAX_CONSTANT_ERROR_RATIO * errors + _CONSTANT_ROUNDING * sizes)
    return np.maximum(sds, is_constant * sizes)


@dataclass(frozen=True)
class _Convergence:
    """What two successive levels show about the error."""

    change: LinearCombination
    """The finer level's mean minus the coarser one's."""
    relative_change: float
    effectivity_index: float
    is_monotone: bool


def verify_level(
    pde_system: PdeSystem,
    level: Level,
    coarser_level: Level,
    reported_level: Level | None = None,
    *,
    convergence_floor: float = 0.0,
) -> CheckedField:
    """Calibrate a solution's covariance from two successive levels, and test their convergence.

    Args:
        pde_system: The system that the levels solve.
        level: The finest level.
        coarser_level: The level before it.
        reported_level: The level whose mean is returned, if it is not `level`.
        convergence_floor: Levels whose relative difference is smaller need not converge monotonically.
    """
    reported = reported_level or level
    norm = _ErrorNorm(pde_system, level)
    convergence = _measure_convergence(norm, level, coarser_level)
    failure = _find_failure(level, coarser_level, convergence, convergence_floor)

    errors = _list_error_components(norm, level, reported, convergence)
    error_variance = np.sum([norm.evaluate(error) ** 2 for error in errors], axis=0)
    engine_variance = reported.field.evaluate_variance(norm.probes).reshape(error_variance.shape)
    rounding_variance = reported.field.estimate_rounding_error(norm.probes).reshape(error_variance.shape) ** 2

    # Each level doubles the points, which refines the spacing by 2^(1/dimension).
    max_digits = _MAX_DIGITS_PER_HALVING * (2 ** (1 / pde_system.domain.dimension) - 1)
    min_plausible_sd = 10 ** (-max_digits) * convergence.relative_change
    scale = _compute_sd_scale(
        engine_sd=norm.compute_relative_norm(np.sqrt(engine_variance)),
        error_sd=max(norm.compute_relative_norm(np.sqrt(error_variance)), min_plausible_sd),
        relative_change=convergence.relative_change,
        sd_floor_fraction=reported.finer_solve.sd_floor_fraction,
        has_failed=failure is not None,
    )
    total_variance = scale**2 * engine_variance + error_variance + rounding_variance
    estimated_sd = norm.compute_relative_norm(np.sqrt(error_variance + rounding_variance))
    geometry_error = _GEOMETRY_ROUNDING + level.finer_solve.geometry_error
    return CheckedField(
        raw=reported.field,
        scale=scale,
        errors=errors,
        field_sds=norm.field_sds,
        widths=pde_system.domain.widths,
        relative_sd=norm.compute_relative_norm(np.sqrt(total_variance)) + geometry_error,
        geometry_error=geometry_error,
        growth=GrowthEnvelope.from_samples(pde_system, norm.probes.points, norm.evaluate(level.corrected_mean)),
        failure=failure,
        is_conservative=min_plausible_sd > _MIN_CONSERVATIVE_RATIO * estimated_sd,
        sequences=_list_sequences(level, coarser_level),
    )


def _measure_convergence(norm: _ErrorNorm, level: Level, coarser_level: Level) -> _Convergence:
    estimate = norm.evaluate(level.error_estimate)
    coarser_estimate = norm.evaluate(coarser_level.error_estimate)
    change = [(1.0, level.field.evaluate_mean), (-1.0, coarser_level.field.evaluate_mean)]
    relative_change = norm.compute_relative_norm(norm.evaluate(change))
    effectivity_index = relative_change / max(norm.compute_relative_norm(coarser_estimate - estimate), 1e-300)
    is_contracting = norm.compute_relative_norm(estimate) < _MAX_CONTRACTION * norm.compute_relative_norm(
        coarser_estimate
    )
    is_monotone = effectivity_index < _MAX_EFFECTIVITY_INDEX and is_contracting
    output_indices = []
    are_outputs_contracting = bool(level.finer_solve.outputs)
    for outputs in level.finer_solve.outputs:
        errors = level.finer_solve.correction(outputs)
        coarser_errors = coarser_level.finer_solve.correction(outputs)
        output_change = _evaluate_combination(change, outputs)
        output_indices.append(compute_rms(output_change) / (compute_rms(coarser_errors - errors) + 1e-300))
        are_outputs_contracting &= compute_rms(errors) < _MAX_CONTRACTION * compute_rms(coarser_errors)
    if not is_monotone and are_outputs_contracting and max(output_indices) < _MAX_EFFECTIVITY_INDEX:
        # Refinement for the outputs leaves the error where they do not depend on it.
        return _Convergence(change, relative_change, max(output_indices), is_monotone=True)
    effectivity_index = max([effectivity_index, *output_indices])
    return _Convergence(change, relative_change, effectivity_index, is_monotone)


def _find_failure(
    level: Level, coarser_level: Level, convergence: _Convergence, convergence_floor: float
) -> CheckFailure | None:
    reduced_error = _MAX_MANUFACTURED_ERROR_RATIO * coarser_level.finer_solve.manufactured_solution_error
    max_error = min(_MAX_MANUFACTURED_ERROR, max(_NEGLIGIBLE_MANUFACTURED_ERROR, reduced_error))
    if level.finer_solve.manufactured_solution_error > max_error:
        return NOT_UNIQUE
    if level.finer_solve.failure:
        return level.finer_solve.failure
    if convergence.is_monotone or convergence.relative_change < max(convergence_floor, _MAX_ERRATIC_CHANGE):
        return None
    return CheckFailure(
        FailureCode.NOT_CONVERGING,
        f"successive refinements differ by {convergence.relative_change:.1%} of the solution's sd over the domain "
        "and are not converging",
    )


def _list_error_components(
    norm: _ErrorNorm, level: Level, reported: Level, convergence: _Convergence
) -> list[LinearCombination]:
    """Return the functions whose outer products are added to the covariance of `reported`."""
    finer_solve = level.finer_solve
    effectivity_index = float(np.clip(convergence.effectivity_index, 1, _MAX_EFFECTIVITY_INDEX))
    errors: list[LinearCombination] = [[(_SAFETY_FACTOR * effectivity_index, finer_solve.correction)]]
    if not convergence.is_monotone:
        errors.append([(_ERRATIC_CHANGE_FACTOR * weight, function) for weight, function in convergence.change])
    if reported is not level:
        errors.append([*level.corrected_mean, (-1.0, reported.field.evaluate_mean)])
    if finer_solve.shared_error:
        errors.append([(_SAFETY_FACTOR, finer_solve.shared_error)])
    for field_index in finer_solve.point_constrained_fields:
        # The constrained point is usually a corner, where the error is largest and the finer solve is no better.
        estimate = norm.evaluate(level.error_estimate)[field_index]
        max_deviation = float(np.abs(estimate - np.median(estimate)).max())
        errors.append([(max_deviation, _UnitField(field_index))])
    return errors


def _compute_sd_scale(
    *, engine_sd: float, error_sd: float, relative_change: float, sd_floor_fraction: float | None, has_failed: bool
) -> float:
    """Return the factor that brings `engine_sd` to `error_sd`, with floors since two levels can agree by chance."""
    if sd_floor_fraction is None:
        min_sd = relative_change / _MAX_ERROR_REDUCTION
    else:
        min_sd = min(sd_floor_fraction * engine_sd, relative_change / 2)
    scale = max(error_sd, min_sd) / engine_sd if engine_sd > 0 else 1.0
    if sd_floor_fraction is None:
        return scale
    return max(scale, 1.0 if has_failed else _MIN_SD_SCALE)


def _list_sequences(level: Level, coarser_level: Level) -> list[Extrapolation]:
    finest_mean = Sum(level.field.detached_mean, level.finer_solve.correction)
    sequences = [Extrapolation((coarser_level.field.detached_mean, level.field.detached_mean, finest_mean))]
    if level.finer_solve.shared_error:
        sequences.append(level.finer_solve.shared_error)
    return sequences


def iterate_levels(solver: AbstractSolver, values: Values) -> Iterator[tuple[Level, Level]]:
    """Yield each level from `solver` to the limit of refinement, with the level before it."""
    coarser_level = Level(solver.create_coarser_solver(), values)
    current: AbstractSolver | None = solver
    while current is not None:
        level = Level(current, values)
        yield level, coarser_level
        coarser_level = level
        current = current.create_finer_solver(values)


def verify_fixed_solver(
    pde_system: PdeSystem, solver: AbstractSolver, values: Values, max_points: float = np.inf
) -> CheckedField:
    """Return the solution of `solver` itself, verified against as many finer levels as convergence takes.

    Verification fails once an unconverged level has more than `max_points`.
    """
    reported = None
    for level, coarser_level in iterate_levels(solver, values):
        reported = reported or level
        field = verify_level(pde_system, level, coarser_level, reported)
        point_count = len(level.solver.points)
        # One more level tells whether the small error estimate was right after all.
        if field.is_conservative and level is reported and point_count < _MAX_CHEAP_POINTS:
            continue
        if field.failure is None:
            reference = field if level is reported else verify_level(pde_system, level, coarser_level)
            if reference.relative_sd < _MAX_REFERENCE_SD:
                break
        if point_count > max_points:
            message = f"finer solves with up to {point_count:,} points do not converge"
            return replace(field, failure=field.failure or CheckFailure(FailureCode.TOLERANCE_NOT_MET, message))
    return field
