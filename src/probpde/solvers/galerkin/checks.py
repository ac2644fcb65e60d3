"""Checks for the faults that two orders on one mesh would share."""

import itertools
from collections.abc import Sequence

import numpy as np

from probpde.errors import CheckFailure, FailureCode
from probpde.model.formulas.evaluation import Formula
from probpde.model.pde.time_dependence import STEADY_STATE_INDICATOR
from probpde.numerics.arrays import Floats, Values, split_into_slices
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.galerkin.boundary_layers import find_degenerate_ends
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.integrals import CellRegion, Integral, Slot
from probpde.solvers.galerkin.posterior import GalerkinField, GalerkinMean
from probpde.solvers.galerkin.schemes import AbstractScheme
from probpde.solvers.galerkin.space import get_gauss_rule
from probpde.solvers.protocols import INCOMPATIBLE_CONDITIONS, NOT_UNIQUE
from probpde.solvers.singular_boundary import compute_boundary_exponents

SINGULAR_BOUNDARY = CheckFailure(
    FailureCode.SINGULAR_BOUNDARY, "the equation is singular on the boundary, which the Galerkin engine cannot resolve"
)
NEGATIVE_DIFFUSIVITY = CheckFailure(
    FailureCode.UNRESOLVED_NONLINEARITY, "a diffusion coefficient is negative; check its sign and its formula"
)

# A diffusivity is negative if that part is this fraction of its magnitude, and the next order changes it by less than
# the second fraction.
_MAX_NEGATIVE_FRACTION = 1e-4
_MAX_CONVERGED_CHANGE = 0.1
# A smaller Frobenius root is that of a constant, which has no derivative.
_MIN_ROOT = 0.01
# Where the solution is not unique, the response to a test source changes with the order by more than this factor,
_MAX_RESPONSE_RATIO = 2.0
# or the terms of the equations cancel to this fraction, which is about rounding error.
_MIN_CANCELLATION = 1e-13
_RESPONSE_TOLERANCE = 1e-4
# A copy of a whole matrix would add an eighth to the peak memory.
_ROWS_PER_CHUNK = 50_000
# A multiplier has converged to a nonzero value if it is this many times its change with the order, and its source is
# above this fraction of the terms in its rows.
_MIN_MULTIPLIER_TO_CHANGE_RATIO = 20
_MAX_RELATIVE_SOURCE = 1e-7
# A prime, so that the samples do not all fall on the zeros of a periodic forcing.
_MULTIPLIER_TIME_COUNT = 61


def check_singular_boundary(
    discretisation: Discretisation, values: Values, solution: Mean, outputs: Sequence[Functionals]
) -> CheckFailure | None:
    """The mesh must be graded towards each singularity, and no output may need an infinite derivative there."""
    pde_system = discretisation.pde_system
    time = pde_system.time
    inputs = next(iter(pde_system.iterate_snapshots(values)))
    exponents = compute_boundary_exponents(
        pde_system, inputs, time.build_initial_function(values) if time else solution
    )
    is_unresolved = exponents.is_singular
    if pde_system.domain.dimension > 1:
        return SINGULAR_BOUNDARY if is_unresolved.any() else None
    samples = pde_system.conditions.boundary_samples
    singular_positions = [end.position for end in discretisation.weak_form.domain.singular_ends]
    is_degenerate = np.zeros(len(samples), dtype=bool)
    if pde_system.has_branches:
        is_degenerate = find_degenerate_ends(pde_system, values)[(samples.normals[:, 0] > 0).astype(int)]
    is_graded = is_degenerate | np.isin(samples.points[:, 0], singular_positions)
    if (is_unresolved & ~is_graded).any():
        return SINGULAR_BOUNDARY
    powers = np.minimum(np.where(exponents.roots > _MIN_ROOT, exponents.roots, np.inf), exponents.sources + 2)
    # At a degenerate end the power is unknown, but below 1.
    powers[is_degenerate] = 0
    axis = time.domain.space_axes[0] if time else 0
    for index, block in itertools.product(np.flatnonzero(is_graded), outputs):
        is_at_end = block.points[:, axis] == samples.points[index, 0]
        if is_at_end.any() and max(term.orders[axis] for term in block.terms) > powers[index]:
            return CheckFailure(
                FailureCode.DIVERGING_OUTPUT,
                f"the solution is singular at {pde_system.domain.format_point(samples.points[index])}, so a derivative "
                "that is needed there may be infinite; evaluate it, or the flux, just inside the domain",
            )
    return None


def check_diffusivities(field: GalerkinField, times: Floats) -> CheckFailure | None:
    """The weak form reflects a negative diffusivity. An undershoot changes with the order, and a true one does not."""
    if not field.mean.discretisation.weak_form.equations.reflected_diffusivities:
        return None
    coarse, fine = (_measure_negative_diffusivities(mean, times) for mean in (field.mean, field.finer_mean))
    is_converged = np.abs(fine - coarse) < _MAX_CONVERGED_CHANGE * fine
    return NEGATIVE_DIFFUSIVITY if np.any(is_converged & (fine > _MAX_NEGATIVE_FRACTION)) else None


def _measure_negative_diffusivities(mean: GalerkinMean, times: Floats) -> Floats:
    """Return the mean negative part of each at `times`, over the volume and as a fraction of its mean magnitude."""
    discretisation = mean.discretisation
    time = discretisation.pde_system.time
    assert time is not None
    formula = Formula(*discretisation.weak_form.equations.reflected_diffusivities.values())
    negative_parts, magnitudes = np.zeros((2, len(formula.expressions)))
    for output_time, state in zip(times.tolist(), mean.compute_states(times), strict=True):
        inputs = {**time.build_steady_inputs(mean.values, output_time), STEADY_STATE_INDICATOR: 0.0}
        for quadrature in discretisation.get_quadratures(CellRegion(), inputs):
            for index, samples in enumerate(discretisation.evaluate_formula(formula, quadrature, inputs, state, None)):
                negative_parts[index] += np.sum(quadrature.measures * np.maximum(-samples, 0))
                magnitudes[index] += np.sum(quadrature.measures * np.abs(samples))
    return negative_parts / (magnitudes + 1e-300)


def check_uniqueness(scheme: AbstractScheme, finer: AbstractScheme, values: Values) -> CheckFailure | None:
    """Compare the responses of a steady problem's two orders to an asymmetric source."""
    ratio = _compute_response(finer, values) / _compute_response(scheme, values)
    return None if 1 / _MAX_RESPONSE_RATIO < ratio < _MAX_RESPONSE_RATIO else NOT_UNIQUE


def check_point_conditions(field: GalerkinField, finer: AbstractScheme, values: Values) -> CheckFailure | None:
    """A condition at a single point needs no source in the equations unless it contradicts them."""
    discretisation = finer.discretisation
    count = len(discretisation.starts) - 1 - len(discretisation.pde_system.variables)
    if not count:
        return None
    time = discretisation.pde_system.time
    times = np.linspace(time.start, time.stop, _MULTIPLIER_TIME_COUNT + 1)[1:] if time else np.zeros(1)
    state = np.abs(field.finer_mean.compute_states(times)).max(axis=0)
    multipliers = state[-count:]
    changes = np.abs(field.compute_error_states(times)[:, -count:]).max(axis=0)
    if np.all(multipliers <= _MIN_MULTIPLIER_TO_CHANGE_RATIO * changes):
        return None
    magnitudes = abs(finer.get_resolvents(values)[0].matrix)
    sources = magnitudes[:, -count:] @ multipliers
    is_significant = sources.sum() > _MAX_RELATIVE_SOURCE * (magnitudes @ state)[sources > 0].sum()
    return INCOMPATIBLE_CONDITIONS if is_significant else None


def _compute_response(scheme: AbstractScheme, values: Values) -> float:
    """Return the norm of the response to a test source, or NaN if that is rounding noise."""
    (resolvent,) = scheme.get_resolvents(values)
    source = _assemble_test_source(scheme.discretisation)
    response = resolvent.solver.solve(source, _RESPONSE_TOLERANCE)
    rows = source != 0
    chunks = split_into_slices(len(source), _ROWS_PER_CHUNK)
    term_sizes = np.concatenate([abs(resolvent.matrix[chunk]) @ np.abs(response) for chunk in chunks])
    if np.abs(source).sum() < _MIN_CANCELLATION * term_sizes[rows].sum():
        return np.nan
    return _compute_interior_norm(scheme.discretisation, response) + 1e-300


def _compute_interior_norm(discretisation: Discretisation, state: Floats) -> float:
    """The L² norm of the diffusive fields. All vertices of a coarse mesh may lie on the boundary, where they vanish."""
    barycentric, weights = get_gauss_rule(discretisation.mesh.dimension, 2)
    integral = 0.0
    for field in discretisation.weak_form.equations.diffusive_fields:
        space = discretisation.spaces[field]
        values = state[discretisation.starts[field] + space.cell_dofs] @ space.element.tabulate(barycentric)[:, 0].T
        integral += float(discretisation.mesh.volumes @ values**2 @ weights)
    return integral**0.5


def _assemble_test_source(discretisation: Discretisation) -> Floats:
    equations = discretisation.weak_form.equations
    domain = discretisation.pde_system.domain
    slopes = (np.sqrt(np.arange(2, domain.dimension + 2)) / domain.widths).tolist()
    offsets = [
        coordinate - start for coordinate, start in zip(equations.coordinates, domain.lower.tolist(), strict=True)
    ]
    density = equations.weight * (1 + sum(slope * offset for slope, offset in zip(slopes, offsets, strict=True)) ** 2)
    source = Integral(CellRegion(), {(Slot(field), None): density for field in equations.diffusive_fields})
    return discretisation.assemble_vector([source], {})
