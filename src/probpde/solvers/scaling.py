"""Characteristic sizes of the fields, the scalars and the coordinates, which make solvers independent of units."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from probpde.model.formulas.evaluation import Inputs
from probpde.model.formulas.forms import Form, bind_normals
from probpde.model.geometry.domain import Domain
from probpde.model.pde.integration_regions import InteriorRegion, QuadratureMesh, QuadratureRule, label_as_smooth
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Mask, Values, generate_halton_points
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.feature_detection import estimate_unresolved_fraction
from probpde.solvers.symmetry import add_symmetric_images

# About this many points suffice for the size of a form without narrow features.
_SMOOTH_SAMPLE_COUNT = 6
# For a form with narrow features, cells are subdivided until they hide at most this fraction, or reach the limit.
_MAX_UNRESOLVED_FRACTION = 0.5
_MAX_FEATURE_CELLS = 600
# In radians across the domain: the wavenumber of the smooth function on which derivatives are sized.
_REFERENCE_WAVENUMBER = 3
# A coupling whose coefficient depends on the solution may be zero up to rounding, as that by v_x is in a parallel flow.
# With this weight it sets only the scales that the linear couplings leave free.
_NONLINEAR_COUPLING_WEIGHT = 0.01


@dataclass(frozen=True)
class VariableScales:
    """The sizes at which the fields, and then the scalars, count equally in the equations."""

    sizes: Floats
    field_count: int

    @classmethod
    def from_solution(cls, pde_system: PdeSystem, values: Values, solution: Mean) -> VariableScales:
        field_sizes = np.array(compute_field_scales(pde_system, values, solution))
        scalar_sizes = compute_scalar_scales(pde_system, values, solution, field_sizes)
        return cls(np.r_[field_sizes, scalar_sizes], len(field_sizes))

    def __len__(self) -> int:
        return len(self.sizes)


def compute_scalar_scales(pde_system: PdeSystem, values: Values, solution: Mean, field_sizes: Floats) -> Floats:
    """Return the smallest change of each scalar that matters as much, in some equation, as `field_sizes`.

    Args:
        pde_system: A steady or time-dependent system.
        values: The parameter values.
        solution: The function about which nonlinear terms are linearised.
        field_sizes: A change of each field, with shape (fields,).

    Returns:
        Shape (scalars,).
    """
    if not pde_system.scalars:
        return np.zeros(0)
    if pde_system.spatial_system and pde_system.time:
        return _compute_transient_scalar_scales(pde_system, values, field_sizes)
    sizes = np.r_[field_sizes, np.zeros(len(pde_system.scalars))]
    # The scalars' own equations cost more to evaluate, and are needed only for scalars that occur nowhere else.
    for list_sensitivities in (_iterate_field_sensitivities, _compute_scalar_sensitivities):
        sensitivities = np.reshape(list(list_sensitivities(pde_system, values, solution)), (-1, len(sizes)))
        while not sizes.all():
            with np.errstate(all="ignore"):
                ratios = (sensitivities @ sizes)[:, None] / sensitivities
            min_ratios = np.where(ratios > 0, ratios, np.inf).min(axis=0, initial=np.inf)
            is_new = (sizes == 0) & np.isfinite(min_ratios)
            if not is_new.any():
                break
            sizes[is_new] = min_ratios[is_new]
        if sizes.all():
            break
    return np.where(sizes > 0, sizes, field_sizes[0])[len(field_sizes) :]


def _compute_transient_scalar_scales(pde_system: PdeSystem, values: Values, field_sizes: Floats) -> Floats:
    """Return the scales of the spatial system's scalars at the initial condition."""
    time = pde_system.time
    space = pde_system.spatial_system
    assert time is not None
    assert space is not None
    duration = time.stop - time.start
    # The spatial system's extra fields are time derivatives.
    rate_sizes = np.resize(field_sizes, len(space.fields)) / duration
    space_sizes = np.r_[field_sizes, rate_sizes[len(field_sizes) :]]
    first_inputs = next(iter(time.iterate_snapshots(values)))
    scales = compute_scalar_scales(space, first_inputs, time.build_initial_function(values), space_sizes)
    is_integrated = np.isin(np.arange(len(space.fields), len(space.variables)), list(time.integrated_scalars))
    return (scales / np.where(is_integrated, duration, 1))[: len(pde_system.scalars)]


def find_coupled_scalars(pde_system: PdeSystem) -> Mask:
    """Return which scalars occur in a field's equation or boundary condition. The others are only outputs."""
    space = pde_system.spatial_system or pde_system
    forms = [*space.equations, *(form for condition in space.conditions.on_boundary for form in condition.forms)]
    used = [term.field - len(space.fields) for form in forms for term in form.terms]
    return np.isin(np.arange(len(pde_system.scalars)), used)


def _iterate_field_sensitivities(pde_system: PdeSystem, values: Values, solution: Mean) -> Iterator[Floats]:
    """Yield the sensitivities of each field equation and boundary condition that contains a scalar."""

    def has_scalar(form: Form) -> bool:
        return form.terms[-1].field >= len(pde_system.fields)

    for form in filter(has_scalar, pde_system.equations):
        if form.feature_parts:
            rule = InteriorRegion().build_quadrature_rule(
                _build_feature_mesh(pde_system, values), label_as_smooth, values
            )
        else:
            points = get_sample_points(pde_system)
            rule = QuadratureRule(points, np.ones(len(points)), 0 * points)
        yield _compute_sensitivities(pde_system, form, rule, values, solution)
    boundary = pde_system.conditions.boundary_samples
    condition_indices = pde_system.conditions.find_condition_indices(boundary)
    for index, condition in enumerate(pde_system.conditions.on_boundary):
        sample_indices = np.flatnonzero(condition_indices == index)
        for form in filter(has_scalar, condition.forms):
            step = 1 if form.feature_parts else 1 + len(sample_indices) // _SMOOTH_SAMPLE_COUNT
            samples = boundary[sample_indices[::step]]
            rule = QuadratureRule(samples.points, np.ones(len(samples)), samples.normals)
            yield _compute_sensitivities(pde_system, form, rule, values, solution)


def _compute_scalar_sensitivities(pde_system: PdeSystem, values: Values, solution: Mean) -> Floats:
    """Return the sensitivities of the scalars' equations, with shape (scalars, variables)."""
    sensitivities = np.zeros((len(pde_system.scalars), len(pde_system.variables)))
    mesh = _build_feature_mesh(pde_system, values)
    for integral in pde_system.integral_terms:
        rule = integral.build_quadrature_rule(mesh, pde_system.materials, values)
        points, weights, normals = rule
        step = 1 + len(points) // _SMOOTH_SAMPLE_COUNT
        if step > 1 and not integral.form.feature_parts:
            equal_weights = np.full(len(points), np.abs(weights).sum() / _SMOOTH_SAMPLE_COUNT)
            rule = QuadratureRule(points[::step], equal_weights[::step], normals[::step])
        sensitivities[integral.row] += _compute_sensitivities(pde_system, integral.form, rule, values, solution)
    return sensitivities


def _build_feature_mesh(pde_system: PdeSystem, values: Values) -> QuadratureMesh:
    """Sampled only in its tails, a narrow peak would put a scalar's scale out by hundreds of orders of magnitude."""
    uniform_mesh = QuadratureMesh.create_uniform(pde_system.domain, 100)
    cells = uniform_mesh.cells.subdivide_adaptively(
        lambda cells: estimate_unresolved_fraction(pde_system, cells, values) - _MAX_UNRESOLVED_FRACTION,
        _MAX_FEATURE_CELLS,
    )
    return replace(uniform_mesh, cells=cells)


def _compute_sensitivities(
    pde_system: PdeSystem, form: Form, rule: QuadratureRule, values: Inputs, solution: Mean
) -> Floats:
    """Return how much a smooth unit change of each variable adds to the integral of `form` over `rule`."""
    sensitivities = np.zeros(len(pde_system.variables))
    if len(rule.points):
        inputs = {**values, **bind_normals(form.coordinates, rule.normals)}
        rows: Functionals = form.linearise_about_function(solution, rule.points, inputs)[0]
        totals = np.abs(rule.weights) @ np.nan_to_num(np.abs(rows.weights), posinf=0)
        wavenumbers = _REFERENCE_WAVENUMBER / pde_system.domain.widths
        for term, total in zip(rows.terms, totals, strict=True):
            sensitivities[term.field] += total * np.prod(wavenumbers**term.orders)
    return sensitivities


def get_highest_order(pde_system: PdeSystem) -> int:
    """Return the highest order of derivative in the equations, the conditions and the observations."""
    form_orders = [form.order for form in pde_system.forms]
    observation_orders = [observation.order for observation in pde_system.observations]
    return max(*form_orders, *observation_orders, 0)


def get_sample_points(pde_system: PdeSystem) -> Floats:
    """Return a few points at which to sample the coefficients."""
    return map_samples_to_domain(pde_system, get_unit_samples(pde_system))


def get_unit_samples(pde_system: PdeSystem) -> Floats:
    """Return a few points in the unit cube. For a nonlinear system they are symmetric, so as to break no symmetry."""
    dimension = pde_system.domain.dimension
    if pde_system.is_linear or dimension > 3:
        return generate_halton_points(5, dimension)
    return add_symmetric_images(generate_halton_points(3, dimension) * 0.93)


def map_samples_to_domain(pde_system: PdeSystem, unit_coordinates: Floats) -> Floats:
    """Return the points in the bounding box; for a nonlinear system, only those in the domain.

    A linear system's coefficients are formulas, but a solution has no values outside the domain.
    """
    domain = pde_system.domain
    points = domain.lower + domain.widths * unit_coordinates
    if pde_system.is_linear:
        return points
    is_inside = domain.contains_exactly(points)
    if is_inside.all():
        return points
    return points[is_inside] if is_inside.any() else domain.build_grid(400)[::20]


def estimate_volume_fraction(domain: Domain) -> float:
    """Return the approximate fraction of its bounding box that `domain` fills, and at least 0.02."""
    if not domain.shapes:
        return 1.0
    points = domain.lower + domain.widths * generate_halton_points(400, domain.dimension)
    return max(0.02, float(domain.contains_exactly(points).mean()))


def compute_field_scales(pde_system: PdeSystem, values: Values, solution: Mean | None) -> tuple[float, ...]:
    """Return the sizes, relative to the first field's, at which the fields count most equally in the equations."""
    count = len(pde_system.fields)
    wavenumbers = _REFERENCE_WAVENUMBER / pde_system.domain.widths
    sensitivities = np.zeros((count, count))
    for equation_sensitivities, equation in zip(sensitivities, pde_system.equations, strict=True):
        rows, _ = equation.linearise_about_function(solution, get_sample_points(pde_system), values)
        for term, coefficient in zip(rows.terms, _compute_mean_magnitudes(rows.weights), strict=True):
            if term.field < count:
                equation_sensitivities[term.field] += coefficient * np.prod(wavenumbers**term.orders)
    # Least-squares equilibration: log(row scale) + log(field scale) ≈ −log(sensitivity).
    equations, fields = np.nonzero(sensitivities)
    incidence = np.hstack([np.eye(count)[equations], np.eye(count)[fields]])
    linear_fields = [{term.field for term in {*form.terms} - {*form.nonlinear_terms}} for form in pde_system.equations]
    is_linear = [field in linear_fields[equation] for equation, field in zip(equations, fields, strict=True)]
    weights = np.where(is_linear, 1, _NONLINEAR_COUPLING_WEIGHT)
    targets = -np.log(sensitivities[equations, fields])
    log_scales = np.linalg.lstsq(weights[:, None] * incidence, weights * targets)[0][count:]
    return tuple(np.exp(log_scales - log_scales[0]).tolist())


def compute_scaled_widths(pde_system: PdeSystem, values: Values, solution: Mean | None) -> Floats:
    """Return the domain's widths in units that make the highest derivatives count equally. The smallest is 1."""
    domain = pde_system.domain
    widths = np.zeros(domain.dimension)
    for equation in pde_system.equations:
        rows, _ = equation.linearise_about_function(solution, get_sample_points(pde_system), values)
        for term, coefficient in zip(rows.terms, _compute_mean_magnitudes(rows.weights), strict=True):
            if max(term.orders) == equation.order > 0 and coefficient > 0:
                axis = term.orders.index(equation.order)
                widths[axis] = widths[axis] or domain.widths[axis] / coefficient ** (1 / equation.order)
    if any(domain.logarithmic) or not np.all((widths > 0) & np.isfinite(widths)):
        return np.ones(domain.dimension)
    return widths / widths.min()


def _compute_mean_magnitudes(weights: Floats) -> Floats:
    return np.nan_to_num(np.abs(weights), posinf=0).sum(axis=0) / max(len(weights), 1)


def round_grid_counts(proportions: Sequence[float] | Floats, size: float) -> tuple[int, ...]:
    """Return integers in about these `proportions`, with a product near `size`; equal where the proportions are."""
    ideal = np.multiply(proportions, (size / np.prod(proportions)) ** (1 / len(proportions)))
    counts = np.maximum(np.round(ideal.round(6)), 1)
    log_error = math.log(size / counts.prod())
    while abs(log_error) > 0.2:
        direction = np.sign(log_error)
        adjusted = counts.copy()
        adjusted[np.argmax(direction * ideal / counts)] += direction
        if adjusted.min() < 1:
            break
        adjusted_log_error = math.log(size / adjusted.prod())
        if abs(adjusted_log_error) >= abs(log_error):
            break
        counts = adjusted
        log_error = adjusted_log_error
    return tuple(counts.astype(int).tolist())
