"""Detection of algebraic singularities at the boundary from the coefficients alone, by the method of Frobenius.

Where a·u'' + b·u' + c·u has a regular singular point, the solution varies like d^r with the distance d, for a root r of
r·(r − 1) + (d·b/a)·r + d²·c/a = 0. An ordinary point has the roots 0 and 1. If the larger is below 1, a Dirichlet
value is reached with an infinite gradient. A smooth basis then jumps to it within the first cell, and
converges to another solution of the equation on every level. A source that grows like a fractional power of 1/d hides
its mass in that cell in the same way.
"""

from typing import NamedTuple

import numpy as np

from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Mask, Values
from probpde.numerics.functionals import Functionals, Mean

# In units of the rounding allowed to a coordinate, so that the distance is accurate and the next term negligible.
_DISTANCE = 10.0
_EXPONENT_TOLERANCE = 0.01
# Milder sources leave a negligible mass in the first cell.
_MAX_SOURCE_EXPONENT = -0.25


class BoundaryExponents(NamedTuple):
    """The powers of the distance d from each of `Conditions.boundary_samples`, for the most singular field.

    Attributes:
        roots: The larger root r if it is below 1, and otherwise infinity.
        is_dirichlet: Whether the value of the field with that root is prescribed.
        sources: The power with which a source over the coefficient a grows, if it is fractional; otherwise infinity.
        masses: For such a source, the power of d in the flux that it adds within that distance.
    """

    roots: Floats
    is_dirichlet: Mask
    sources: Floats
    masses: Floats

    @property
    def is_singular(self) -> Mask:
        """Where a smooth basis converges to the wrong solution."""
        return (np.isfinite(self.roots) & self.is_dirichlet) | np.isfinite(self.sources)


def has_singular_boundary(pde_system: PdeSystem, values: Values, solution: Mean) -> bool:
    """Whether a second-order equation is singular on the boundary. Nonlinear terms are taken at `solution`."""
    return bool(compute_boundary_exponents(pde_system, values, solution).is_singular.any())


def compute_boundary_exponents(
    pde_system: PdeSystem, values: Values, solution: Mean | None, distance: float = _DISTANCE
) -> BoundaryExponents:
    """Return the exponents at `distance` from the boundary, in units of the rounding allowed to a coordinate.

    Nonlinear terms are taken at `solution`. Without one, every term is 1, and only the coordinates matter.
    """
    boundary = pde_system.conditions.boundary_samples
    condition_indices = pde_system.conditions.find_condition_indices(boundary)
    dirichlet_fields = [
        {term.field for form in condition.forms if not form.order for term in form.terms}
        for condition in pde_system.conditions.on_boundary
    ]
    exponents = BoundaryExponents(
        np.full(len(boundary), np.inf), np.zeros(len(boundary), dtype=bool), *np.full((2, len(boundary)), np.inf)
    )
    samples = np.arange(len(boundary))
    if solution and not any(equation.is_linear for equation in pde_system.equations):
        # Then only the Dirichlet conditions are tested, and it is expensive to evaluate `solution`.
        samples = np.flatnonzero([bool(dirichlet_fields[index]) for index in condition_indices])
    function = solution or _evaluate_unit_terms
    points = boundary.points[samples]
    steps = -distance * boundary.normals[samples] * pde_system.domain.tolerance
    for equation in [equation for equation in pde_system.equations if equation.order == 2 and len(steps)]:
        rows, source = equation.linearise_about_function(function, points + steps, values)
        for field in {term.field for term in equation.terms if sum(term.orders) == 2}:
            zeroth, first, second = _compute_normal_coefficients(rows, field, steps)
            dirichlet_conditions = [index for index, fields in enumerate(dirichlet_fields) if field in fields]
            roots = _compute_larger_root(zeroth, first, second)
            if not (equation.is_linear or np.any(roots < 1 - _EXPONENT_TOLERANCE)):
                continue
            farther_rows, farther_source = equation.linearise_about_function(function, points + 10 * steps, values)
            _, farther_first, farther_second = _compute_normal_coefficients(farther_rows, field, steps)
            # A drift with a finite ratio to the diffusivity makes a thin layer, and no singularity.
            is_layer = np.isclose(farther_first * second, first * farther_second, rtol=0.1, atol=0) & (first != 0)
            roots[is_layer] = 1
            _record_roots(exponents, samples, roots, np.isin(condition_indices[samples], dirichlet_conditions))
            if equation.is_linear:
                with np.errstate(all="ignore"):
                    powers = np.log10(farther_source / farther_second / (source / second))
                    is_fractional = np.abs(powers - powers.round()) > _EXPONENT_TOLERANCE
                    is_lower = is_fractional & (powers < np.minimum(_MAX_SOURCE_EXPONENT, exponents.sources[samples]))
                    exponents.sources[samples[is_lower]] = powers[is_lower]
                    exponents.masses[samples[is_lower]] = (powers + first / second + 1)[is_lower]
    return exponents


def _record_roots(exponents: BoundaryExponents, samples: Indices, roots: Floats, is_dirichlet: Mask) -> None:
    """Keep the smaller root at each of `samples`, except that one at a Dirichlet condition takes precedence."""
    known_roots = exponents.roots[samples]
    was_dirichlet = exponents.is_dirichlet[samples]
    is_singular = roots < 1 - _EXPONENT_TOLERANCE
    is_same_kind = (is_dirichlet == was_dirichlet) | np.isinf(known_roots)
    is_new = is_singular & np.where(is_same_kind, roots < known_roots, is_dirichlet)
    exponents.roots[samples[is_new]] = roots[is_new]
    is_updated = is_new | np.isinf(known_roots)
    exponents.is_dirichlet[samples[is_updated]] = is_dirichlet[is_updated]


def _evaluate_unit_terms(functionals: Functionals) -> Floats:
    return np.ones(len(functionals))


def _compute_normal_coefficients(rows: Functionals, field: int, steps: Floats) -> Floats:
    """Return c, b/d and a/d² at each point, with shape (3, points). `steps` are inward normals of length d."""
    scaled_normals = steps / (steps**2).sum(axis=1, keepdims=True)
    coefficients = np.zeros((3, len(steps)))
    for term, weights in zip(rows.terms, rows.weights.T, strict=True):
        if term.field == field:
            coefficients[sum(term.orders)] += weights * np.prod(scaled_normals**term.orders, axis=1)
    return coefficients


def _compute_larger_root(zeroth: Floats, first: Floats, second: Floats) -> Floats:
    """Return the real part of the larger root of second·r·(r − 1) + first·r + zeroth, or NaN if there is none."""
    with np.errstate(all="ignore"):
        centre = np.where(second == 0, np.nan, (1 - first / second) / 2)
        discriminant = centre**2 - zeroth / second
        half_distance = np.sqrt(np.maximum(discriminant, 0))
        return centre + half_distance
