"""The thickness of boundary layers on the faces of the box, from the coefficients alone.

Bisection makes cells isotropic, so a thin layer over a whole face would take very many. The base mesh gets flat cells
there instead. This is only a first guess: a layer that it misses is still found by the error estimates.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from probpde.model.formulas.forms import Form, bind_normals
from probpde.model.geometry.cells import BoundarySamples
from probpde.model.pde.time_dependence import SHIFT
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Mask, Values
from probpde.numerics.functionals import Functionals, Mean, Term

# In decay lengths: the first cell that resolves a layer to about 1e-3 of its amplitude. The exponent adapts that to
# other tolerances.
_CELL_THICKNESS = 5.0
_REFERENCE_TOLERANCE = 1e-3
_TOLERANCE_EXPONENT = 0.3
# A residual below this fraction of a condition's terms is rounding error, and starts no layer.
_MIN_RELATIVE_RESIDUAL = 1e-6
_INNER_FRACTION = 0.1
_MAX_SAMPLE_COUNT = 40
# Times the tolerance and the interval: the first cell at a degenerate end, whose error is proportional to its width.
_DEGENERATE_CELL_FRACTION = 1e-2
# A diffusivity vanishes at a value if it is below this fraction of that at a value that is larger by one part in ten.
_MAX_VANISHING_RATIO = 1e-6


def estimate_layer_widths(pde_system: PdeSystem, values: Values, shortest_time: float, tolerance: float) -> Floats:
    """Return the thickness of the cells on the lower and the upper face of each axis, or infinity; shape (d, 2).

    Args:
        pde_system: A steady or a spatial system.
        values: The parameter values.
        shortest_time: How soon after the start the solution is needed, if the system depends on time.
        tolerance: The relative accuracy that is expected to be needed.
    """
    domain = pde_system.domain
    widths = np.full((domain.dimension, 2), np.inf)
    time = pde_system.time
    if time is None and not pde_system.is_linear:
        if domain.dimension == 1:
            widths[0, find_degenerate_ends(pde_system, values)] = (
                _DEGENERATE_CELL_FRACTION * tolerance * domain.widths[0]
            )
        return widths
    inputs = {**time.build_steady_inputs(values, time.start + shortest_time), SHIFT: 0.0} if time else values
    start = time.build_initial_function(values) if time else _evaluate_zero_function
    samples = pde_system.conditions.boundary_samples
    for axis, side in np.ndindex(widths.shape):
        position = (domain.lower, domain.upper)[side][axis]
        rows = np.flatnonzero(np.abs(samples.points[:, axis] - position) <= domain.tolerance[axis])
        rows = rows[np.abs(samples.normals[rows, axis]) == 1]
        face = samples[rows[:: 1 + len(rows) // _MAX_SAMPLE_COUNT]]
        if len(face) and _find_excited_samples(pde_system, face, inputs, start) @ face.areas > face.areas.sum() / 2:
            shifted_inputs = {**inputs, SHIFT: 1 / shortest_time} if time else inputs
            rate = _estimate_decay_rate(pde_system, face, axis, shifted_inputs, start)
            widths[axis, side] = _CELL_THICKNESS * (tolerance / _REFERENCE_TOLERANCE) ** _TOLERANCE_EXPONENT / rate
    return widths


@np.errstate(all="ignore")
def find_degenerate_ends(pde_system: PdeSystem, values: Values) -> Mask:
    """Return whether the lower and the upper end of an interval prescribe a value at which a diffusivity is zero."""
    is_degenerate = np.zeros(2, dtype=bool)
    for sample, form, field, value in iterate_boundary_values(pde_system, values):
        if not form.order:
            at_value, nearby = (
                _compute_diffusivities(pde_system, sample.points, values, Term(field, (0,)), number)
                for number in (value, 1.1 * value or 1.0)
            )
            is_degenerate[int(sample.normals[0, 0] > 0)] |= np.any(at_value < _MAX_VANISHING_RATIO * nearby)
    return is_degenerate


def iterate_boundary_values(
    pde_system: PdeSystem, values: Values
) -> Iterator[tuple[BoundarySamples, Form, int, float]]:
    """For each linear condition on one field at an end of an interval, yield the constant that satisfies it.

    It follows the end, the condition and the field's index.
    """
    samples = pde_system.conditions.boundary_samples
    for index, condition_index in enumerate(pde_system.conditions.find_condition_indices(samples)):
        sample = samples[np.array([index])]
        inputs = {**values, **bind_normals(pde_system.domain.coordinates, sample.normals)}
        for form in pde_system.conditions.on_boundary[condition_index].forms:
            field = form.terms[0].field
            value_term = Term(field, (0,))
            if form.is_linear and value_term in form.terms and all(term.field == field for term in form.terms):
                rows, offset = form.linearise_about_function(None, sample.points, inputs)
                if weight := float(rows.weights[0, form.terms.index(value_term)]):
                    yield sample, form, field, -float(offset[0]) / weight


def _compute_diffusivities(pde_system: PdeSystem, points: Floats, values: Values, term: Term, value: float) -> Floats:
    """Return each equation's coefficient of the field's second derivative, with `term` at `value` and the others 1."""
    diffusivities = []
    for equation in pde_system.equations:
        term_values = [value if other == term else 1.0 for other in equation.terms]
        rows, _ = equation.evaluate_with_jacobian(points, values, term_values)
        diffusivities.append(np.abs(rows.weights[0, [other == Term(term.field, (2,)) for other in rows.terms]]).sum())
    return np.array(diffusivities)


def _find_excited_samples(pde_system: PdeSystem, face: BoundarySamples, inputs: Values, start: Mean) -> Mask:
    """Return where `start` violates a condition; in a steady problem, also where a value is prescribed."""
    is_excited = np.zeros(len(face), dtype=bool)
    if pde_system.time and not pde_system.time.initial_values:
        return is_excited
    condition_indices = pde_system.conditions.find_condition_indices(face)
    centre = (pde_system.domain.lower + pde_system.domain.upper) / 2
    for index in np.unique(condition_indices[condition_indices >= 0]):
        part = face[condition_indices == index]
        part_inputs = {**inputs, **bind_normals(pde_system.domain.coordinates, part.normals)}
        for form in pde_system.conditions.on_boundary[index].forms:
            rows, offset = form.linearise_about_function(start, part.points, part_inputs)
            # Where every term is zero, as for sin(pi*x) at x = 1, the same terms inside the box give the scale.
            inner_terms = start(replace(rows, points=rows.points + _INNER_FRACTION * (centre - rows.points)))
            scales = np.abs(offset) + np.abs(np.nan_to_num(inner_terms + offset))
            is_violated = np.abs(start(rows) + offset) > _MIN_RELATIVE_RESIDUAL * scales
            is_excited[condition_indices == index] |= is_violated | (not (pde_system.time or form.order))
    return is_excited


@np.errstate(all="ignore")
def _estimate_decay_rate(pde_system: PdeSystem, face: BoundarySamples, axis: int, inputs: Values, start: Mean) -> float:
    """Return the largest λ for which exp(−λ·depth) solves an equation, in the median over the face."""
    rates = [1e-300]
    for equation in pde_system.equations:
        rows, _ = equation.linearise_about_function(start, face.points, inputs)
        higher_order_fields = {term.field for term in rows.terms if term.orders[axis] > 2}
        for field in {term.field for term in rows.terms if term.orders[axis] == 2} - higher_order_fields:
            zeroth, first, second = np.zeros((3, len(face)))
            for term, weights in zip(rows.terms, rows.weights.T, strict=True):
                if term.field == field and sum(term.orders) == term.orders[axis]:
                    (zeroth, first, second)[term.orders[axis]][:] = weights * face.normals[:, axis] ** term.orders[axis]
            centre = -first / second / 2
            rates.append(float(np.median(np.nan_to_num(centre + np.sqrt(centre**2 - zeroth / second), posinf=0))))
    return max(rates)


def _evaluate_zero_function(functionals: Functionals) -> Floats:
    return np.zeros(len(functionals))
