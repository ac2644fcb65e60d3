"""Detection, by interval arithmetic, of coefficients, sources and boundary data that vary too fast for the cells."""

from functools import cache

import numpy as np

from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.model.formulas.forms import Form, bind_coordinates, bind_normals
from probpde.model.formulas.interval_arithmetic import compute_bounds
from probpde.model.geometry.cells import Cells
from probpde.model.geometry.domain import Domain
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Mask, Values

# A cell that may hide less than this fraction of a source is left to the solver's own error estimates.
_NEGLIGIBLE_FRACTION = 5e-4
# Limits on the subdivision that tightens interval bounds.
_MAX_SUBDIVISIONS = 2
_MAX_SUBCELLS = 60_000
# A denominator such as sin(πx) reaches zero only to rounding. A reciprocal this far above its median is a pole.
_MIN_POLE_RATIO = 1e14
# Bounds are infinite at a pole, and often where there is none, so those cells count only by this times their size.
_UNBOUNDED_CELL_WEIGHT = 0.03
# In geometric tolerances: a point source that is closer to a surface lies on it.
_MAX_ON_SURFACE_DISTANCE = 300


def estimate_unresolved_fraction(pde_system: PdeSystem, cells: Cells, values: Values) -> Floats:
    """Return, for each cell, the fraction of a source or coefficient that sampling at its centre may miss.

    `cells` must tile the bounding box. For a time-dependent system this is the maximum over a few times.
    """
    return np.max(
        [_estimate_at_one_time(pde_system, cells, inputs) for inputs in pde_system.iterate_snapshots(values)], axis=0
    )


def has_unresolved_coefficient(pde_system: PdeSystem, cells: Cells, values: Values) -> bool:
    """Whether a coefficient of the highest derivatives has a feature narrower than `cells`.

    A narrow source can be averaged over a cell, but a thin barrier cannot: the average of its residual is zero.
    """
    forms = [form for form in pde_system.equations if form.resistance_parts]
    if not forms:
        return False
    cells = cells[_find_cells_in_domain(pde_system.domain, cells)]
    fractions = (
        _estimate_hidden_fraction(form.resistance_features, form, values, cells, cells.volumes) for form in forms
    )
    return any(fraction.max() > _NEGLIGIBLE_FRACTION for fraction in fractions)


def _find_cells_in_domain(domain: Domain, cells: Cells) -> Mask:
    """Return the cells whose centre, or the centre of one of whose faces, is in the domain."""
    is_in_domain = domain.contains_exactly(cells.centres)
    if domain.shapes:
        axes = np.eye(domain.dimension)
        for direction in np.vstack([axes, -axes]):
            is_in_domain |= domain.contains_exactly(cells.centres + 0.499 * direction * cells.widths)
    return is_in_domain


def _estimate_at_one_time(pde_system: PdeSystem, cells: Cells, values: Values) -> Floats:
    domain = pde_system.domain
    fractions = np.zeros(len(cells))
    interior_forms = [form for form in pde_system.interior_forms if form.features.names]
    if interior_forms:
        is_in_domain = _find_cells_in_domain(domain, cells)
        for form in interior_forms:
            # Jumps in an equation are interfaces, which have nodes of their own.
            fractions[is_in_domain] += _estimate_hidden_fraction(
                form.features, form, values, cells[is_in_domain], cells.volumes[is_in_domain]
            )
    if pde_system.boundary_features:
        _add_boundary_fractions(fractions, pde_system, cells, values)
    for source in pde_system.point_sources:
        fractions += _find_cells_near_source(
            pde_system, cells, source.compute_location(domain, values), source.axes, values
        )
    return np.where(fractions > _NEGLIGIBLE_FRACTION, fractions, 0)


def _add_boundary_fractions(fractions: Floats, pde_system: PdeSystem, cells: Cells, values: Values) -> None:
    """Add to `fractions` what each cell may hide of the boundary conditions and boundary integrands."""
    domain = pde_system.domain
    boundary = domain.sample_boundary(cells)
    get_condition_indices = cache(lambda conditions: conditions.find_condition_indices(boundary))
    for conditions, index, form in pde_system.boundary_features:
        samples = boundary[get_condition_indices(conditions) == index]
        inputs = {**values, **bind_normals(domain.coordinates, samples.normals)}
        flat_cells = cells[samples.cell_indices].project_onto_faces(samples.points, samples.normals)
        # A cell extends to both sides of a curved boundary, and a trend along the normal is no boundary feature.
        thicknesses = (np.abs(samples.normals) * flat_cells.widths).sum(axis=1, keepdims=True)
        normal_offsets = samples.normals * thicknesses / 2
        hidden = _estimate_hidden_fraction(form.features, form, inputs, flat_cells, samples.areas, normal_offsets)
        np.add.at(fractions, samples.cell_indices, hidden)


def _estimate_hidden_fraction(
    features: Formula, form: Form, inputs: Inputs, cells: Cells, sizes: Floats, normal_offsets: Floats | None = None
) -> Floats:
    """Return the fraction of the variation of `features` that each cell may hide, for the worst feature.

    Args:
        features: The subexpressions of `form` to bound.
        form: Supplies the names of the coordinates.
        inputs: The other inputs of `features`, as scalars or with shape (cells,).
        cells: The cells to test.
        sizes: Their volumes or areas, with shape (cells,).
        normal_offsets: For a boundary, where jumps count too: from each centre to the cell's edge along the normal,
            with shape (cells, dimension).
    """
    if not len(cells):
        return np.zeros(0)

    def evaluate_features(points: Floats) -> Floats:
        return features.evaluate_columns({**inputs, **bind_coordinates(form.coordinates, points)}, (len(cells),))

    weights = (sizes / sizes.sum())[:, None]
    centre_values = evaluate_features(cells.centres)
    centre_values[~np.isfinite(centre_values)] = 0
    deviations = np.abs(centre_values - (centre_values * weights).sum(axis=0))
    mean_deviations = (deviations * weights).sum(axis=0) + 1e-9 * np.abs(centre_values).max(axis=0)
    tolerances = np.maximum(deviations, 2 * mean_deviations) * 0.99
    if normal_offsets is not None and normal_offsets.any():
        outward_change = evaluate_features(cells.centres + normal_offsets) - centre_values
        inward_change = evaluate_features(cells.centres - normal_offsets) - centre_values
        with np.errstate(invalid="ignore"):
            is_monotone = outward_change * inward_change < 0
            trend = np.minimum(np.abs(outward_change), np.abs(inward_change)) * is_monotone
        tolerances += np.nan_to_num(trend, posinf=0)

    excursions = _bound_excursions(
        features, form, inputs, cells, centre_values, tolerances, ignore_jumps=normal_offsets is None
    )
    is_reciprocal = np.array([bool(part.is_Pow and part.exp.is_negative) for part in features.expressions])
    pole_thresholds = _MIN_POLE_RATIO * np.median(np.abs(centre_values), axis=0)
    excursions[is_reciprocal & (excursions > pole_thresholds)] = np.inf
    hidden = np.where(np.isfinite(excursions), excursions, 0) * weights
    hidden /= np.maximum(mean_deviations, hidden.max(axis=0)) + 1e-300
    return hidden.max(axis=1) + _UNBOUNDED_CELL_WEIGHT * weights[:, 0] * np.isinf(excursions).any(axis=1)


def _bound_excursions(
    features: Formula,
    form: Form,
    inputs: Inputs,
    cells: Cells,
    centre_values: Floats,
    tolerances: Floats,
    *,
    ignore_jumps: bool,
) -> Floats:
    """Return a bound on how far each feature departs from `centre_values` in each cell, or 0 if within `tolerances`.

    Interval bounds on a long formula are loose in proportion to the cell. On subcells they tighten, but a spike stays.
    The result and both arrays have shape (cells, features).
    """
    subcells = Cells(cells.lower, cells.upper, np.arange(len(cells)))
    dimension = cells.lower.shape[1]
    for depth in range(_MAX_SUBDIVISIONS + 1):
        parents = subcells.root_indices
        subcell_inputs = {name: value[parents] if np.ndim(value) else value for name, value in inputs.items()}
        intervals = subcell_inputs | subcells.to_intervals(form.coordinates)
        lower, upper = compute_bounds(features, intervals, len(subcells), ignore_jumps=ignore_jumps)
        with np.errstate(all="ignore"):
            rise = upper - centre_values[parents]
            fall = centre_values[parents] - lower
            excursions = np.maximum(rise, fall)
            excursions = np.nan_to_num(excursions, nan=np.inf, posinf=np.inf)
        excursions[excursions <= tolerances[parents]] = 0
        flagged = np.flatnonzero(excursions.any(axis=1))
        if depth == _MAX_SUBDIVISIONS or not 0 < len(flagged) * 2**dimension < _MAX_SUBCELLS:
            break
        subcells = subcells[flagged].split()
    max_excursions = np.zeros(tolerances.shape)
    np.maximum.at(max_excursions, parents, excursions)
    return max_excursions


def _find_cells_near_source(
    pde_system: PdeSystem, cells: Cells, location: Floats, axes: list[int], values: Values
) -> Mask:
    """Return the cells too wide for the spike that a point source causes on a surface that it is near, but not on."""
    domain = pde_system.domain
    materials = pde_system.materials
    surface_distances = [*np.minimum(location - domain.lower, domain.upper - location)[axes]]
    surface_distances += [shape.find_nearest_surface(location[None])[0][0] for shape in domain.shapes]
    for index in range(len(materials.level_sets)):
        level_set = materials.evaluate_level_set(index, location[None], values)
        gradient = materials.evaluate_level_set_gradient(index, location[None], values)
        surface_distances.append(abs(level_set[0]) / (np.linalg.norm(gradient) + 1e-300))
    min_distance = _MAX_ON_SURFACE_DISTANCE * domain.tolerance.max()
    spike_width = min((distance for distance in surface_distances if distance > min_distance), default=np.inf)
    offsets = np.clip(location, cells.lower, cells.upper) - location
    cell_distances = np.linalg.norm(offsets[:, axes], axis=1)
    cell_widths = cells.widths[:, axes].max(axis=1)
    return cell_widths > np.maximum(1.5 * spike_width, cell_distances)
