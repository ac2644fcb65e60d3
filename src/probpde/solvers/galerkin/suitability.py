"""The one-dimensional problems on which graded elements are faster than collocation, or succeed where it fails.

Only the coefficients are examined, so that a problem without such a feature does not pay for a weak form.
"""

import numpy as np

from probpde.model.formulas.expressions import TIME, get_symbol_names
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Values
from probpde.numerics.functionals import Term
from probpde.solvers.feature_detection import has_unresolved_coefficient
from probpde.solvers.galerkin.boundary_layers import (
    estimate_layer_widths,
    find_degenerate_ends,
    iterate_boundary_values,
)
from probpde.solvers.galerkin.front_paths import estimate_peclet_number
from probpde.solvers.galerkin.radau_scheme import has_long_record
from probpde.solvers.galerkin.singular_ends import find_singular_ends
from probpde.solvers.galerkin.smoothing import has_near_pole
from probpde.solvers.transient.output_times import OutputTimes

# Above this Péclet number a front needs so many points that their dense exponential costs more than time steps.
_MIN_PECLET_NUMBER = 500.0
# As a fraction of the interval: collocation takes several levels to bisect its way to a thinner layer.
_MAX_LAYER_FRACTION = 2e-3
# A barrier that this many uniform cells do not resolve is thin.
_BARRIER_CELL_COUNT = 16


def has_thin_features(pde_system: PdeSystem, values: Values, *, for_inference: bool) -> bool:
    """Whether the steady or spatial `pde_system` has a singular end, a thin barrier or layer, or a sharp front."""
    if find_singular_ends(pde_system, values):
        return True
    domain = pde_system.domain
    if not pde_system.is_linear:
        if find_degenerate_ends(pde_system, values).any() or _has_gradient_dependent_diffusivity(pde_system):
            return True
        boundary_values = iterate_boundary_values(pde_system, values)
        return any(has_near_pole(pde_system, values, field, value) for *_, field, value in boundary_values)
    if pde_system.has_waves or domain.logarithmic[0]:
        return False
    inputs = next(iter(pde_system.iterate_snapshots(values)))
    if has_unresolved_coefficient(pde_system, domain.build_cells(_BARRIER_CELL_COUNT), inputs):
        return True
    first_delay = np.inf
    if pde_system.time:
        if has_long_record(pde_system, values):
            return False
        if estimate_peclet_number(pde_system, values) > _MIN_PECLET_NUMBER:
            return True
        first_delay = OutputTimes(pde_system, values, for_inference=for_inference).find_first_delay()
    layer_widths = estimate_layer_widths(pde_system, values, first_delay, pde_system.solver_settings.tolerance)
    return bool(layer_widths.min() < _MAX_LAYER_FRACTION * domain.widths[0])


def has_varying_transport(pde_system: PdeSystem) -> bool:
    """Whether the coefficients of a linear spatial system depend on time, and only in ways that Radau steps allow."""
    time = pde_system.time
    if time is None or not any(TIME in form.jacobian_names for form in pde_system.forms):
        return False
    for form in (time.dae_forms[equation] for equation in pde_system.equations):
        is_transport = [any(term.orders) for term in form.terms] + [False] * len(form.rates)
        coefficients = zip(is_transport, form.partial_derivatives.expressions, strict=True)
        if any(TIME in get_symbol_names(coefficient) for flag, coefficient in coefficients if not flag):
            return False
    return True


def _has_gradient_dependent_diffusivity(pde_system: PdeSystem) -> bool:
    """As for a power-law fluid. Where the gradient is zero, the strong form has no second derivative to collocate."""
    return any(
        term.orders == (2,) and Term(term.field, (1,)) in equation.nonlinear_terms and term in equation.nonlinear_terms
        for equation in pde_system.equations
        for term in equation.terms
    )
