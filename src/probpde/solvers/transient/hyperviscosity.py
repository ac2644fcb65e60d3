"""Hyperviscosity, which keeps advection and waves stable where the spacing changes and where flow meets a boundary.

Each equation gets a multiple of its field's leave-one-out residual, at the rate at which the equations carry a
disturbance across one cell. That term vanishes to high order on a smooth solution, and is absent for pure diffusion.
"""

from collections.abc import Sequence

import numpy as np

from probpde.numerics.arrays import Floats
from probpde.solvers.transient.abstract_dae import zero_non_finite
from probpde.solvers.transient.semidiscretisation import Semidiscretisation

# Multiples of the cell-crossing rate: for a field that advects itself, and for two that drive each other as in a wave.
_ADVECTION_COEFFICIENT = 1.0
_WAVE_COEFFICIENT = 0.35


def build_hyperviscosity(discretisation: Semidiscretisation, jacobians: Sequence[tuple[Floats, Floats]]) -> Floats:
    """Return the weights to add to those of the stiffness matrix.

    Args:
        discretisation: Defines the layout of the weights.
        jacobians: The weights of the stiffness and mass matrices at a few times.
    """
    system = discretisation.system
    terms = discretisation.terms
    field_count = discretisation.field_count
    interior = discretisation.interior_indices
    orders = np.array([term.orders for term in terms])
    all_magnitudes = [np.abs(stiffness[: len(terms), interior]) for stiffness, _ in jacobians]
    magnitudes = np.max(all_magnitudes, axis=0)
    magnitudes = zero_non_finite(magnitudes)
    node_widths = system.tree.cells.widths[system.nodes.cell_indices]
    width_powers = node_widths ** orders[:, None]
    derivative_scales = 1 / np.prod(width_powers, axis=-1)
    _, mass_weights = jacobians[0]

    # rates[k, i, j]: how fast field j changes field i in the shortest wave, through its value (k = 0) and through
    # its derivatives (k = 1).
    rates = np.zeros((2, field_count, field_count, interior.shape[1]))
    evolved_fields = {}
    for equation_index, form in enumerate(system.pde_system.equations):
        dae_form = discretisation.time_dependence.dae_forms[form]
        rate_terms = [term for term in dae_form.rates if not any(term.orders) and term.field < field_count]
        if not rate_terms:
            continue
        evolved = next((term for term in rate_terms if term.field == equation_index), rate_terms[0])
        mass = mass_weights[terms.index(evolved), interior[equation_index]]
        evolved_fields[equation_index] = evolved.field, mass
        is_nonlinear_advection = all(sum(term.orders) < 2 for term in form.nonlinear_terms)
        for layer, term in enumerate(terms):
            order = sum(term.orders)
            magnitude = magnitudes[layer, equation_index]
            if order and is_nonlinear_advection and term in form.nonlinear_terms:
                magnitude = magnitude.max()  # Any speed that the solution has somewhere may arrive here.
            if term.field < field_count and (term.field != evolved.field or order % 2):
                rate = magnitude * derivative_scales[layer] / (np.abs(mass) + 1e-300)
                rates[int(order > 0), evolved.field, term.field] += rate

    total_rates = rates.sum(axis=0)
    squared_rates = total_rates * total_rates.swapaxes(0, 1) - rates[0] * rates[0].swapaxes(0, 1)
    crossing_rates = np.sqrt(np.maximum(squared_rates, 0))
    # In 1-D, the eigenvalues of a string or a beam are already purely imaginary, and any damping only disturbs that.
    is_undamped_wave = system.tree.dimension == 1 and orders.max() > 1
    coefficients = np.where(np.eye(field_count), _ADVECTION_COEFFICIENT, 0 if is_undamped_wave else _WAVE_COEFFICIENT)
    damping_rates = zero_non_finite(crossing_rates * coefficients[..., None])

    weights = discretisation.create_zero_weights()
    for equation_index, (field_index, mass) in evolved_fields.items():
        layer_weights = weights[len(terms) + field_index]
        layer_weights[interior[equation_index]] = damping_rates[field_index].max(axis=0) * mass
        advection_weights = damping_rates[field_index, field_index] * mass
        near_boundary = discretisation.near_boundary_indices[equation_index]
        layer_weights[near_boundary] = advection_weights[discretisation.nearest_interior_nodes]
    return weights
