"""Limits on Newton's step, separately for each node.

From outside a narrow range of latent heat, or from dry soil, the linearisation sees almost no storage, and the step
jumps far across the root. A line search would slow every node for the sake of one. Instead each node goes only as far
as its own balance justifies, with its own terms evaluated exactly and those of its neighbours linearised.
"""

import numpy as np

from probpde.numerics.arrays import Floats
from probpde.solvers.finite_volume.stencil_algebra import Unknown
from probpde.solvers.finite_volume.step_equations import StepEquations

# A step may change a balance by this fraction more than its linearisation does.
_MAX_OVERSHOOT = 0.3
_MAX_BISECTION_COUNT = 30
# Relative to the terms of a balance, whose difference is no better than this.
_ROUNDING_ERROR = 1e-12


class StepLimiter:
    def __init__(self, equations: StepEquations) -> None:
        self._equations = equations
        self._formulas = {name: equations.bind_formula(item) for name, item in equations.form.local_formulas.items()}
        self._diagonal_indices = {}
        for name in self._formulas:
            indices = equations.layout.get_indices(Unknown(name))
            self._diagonal_indices[name] = equations.assembly.band_solver.find_entry_indices(indices, indices)

    def limit_step(self, time: float, shift: float, state: Floats, history: Floats, step: Floats) -> Floats:
        """Return Newton's last `step` from `state`, or a copy in which some nodes move less."""
        limited = step
        for name in self._formulas:
            fractions = self._find_fractions(name, (time, shift), state, history, step)
            if fractions is not None:
                limited = limited.copy()
                limited[self._equations.selectors[name]] *= fractions
        return limited

    def _find_fractions(
        self, name: str, clock: tuple[float, float], state: Floats, history: Floats, step: Floats
    ) -> Floats | None:
        """Return the fraction of its step that each node of one field takes, or None if all take the whole."""
        formula = self._formulas[name]
        selector = self._equations.selectors[name]
        trial = state.copy()
        inputs = self._equations.list_inputs(*clock, trial, history)
        start = self._equations.form.local_start + 4 * list(self._formulas).index(name)
        start_term, start_flux, term_slope, flux_slope = self._equations.outputs[start : start + 4]
        change = step[selector]
        linear_change = self._equations.packed_system[..., self._diagonal_indices[name]] * change
        if self._equations.form.storage_terms.integrands:
            # Diffusion would carry a node in a narrow cell across a whole latent heat. So it takes the storage that
            # the step gives it, which is Newton's method in the enthalpy.
            linear_change = term_slope * change
        signs = np.sign(linear_change)
        budget = np.abs(linear_change) + self._equations.resolutions[name] * np.abs(term_slope) + 1e-300
        budget += _ROUNDING_ERROR * (np.abs(start_term) + np.abs(start_flux))

        def compute_overshoots(fractions: Floats | float) -> Floats:
            """Return by what fraction of `budget` each balance passes the value that Newton's step aims at."""
            # `inputs` are views of `trial`.
            changes = fractions * change
            trial[selector] = state[selector] + changes
            term, flux = formula(*inputs)
            excess = signs * (term - start_term - term_slope * changes)
            if np.ndim(flux):
                excess += np.maximum(np.abs(flux - start_flux) - np.abs(flux_slope * changes), 0)
            # A step that leaves the domain of a formula is too long.
            return np.fmin(excess / budget + (fractions - 1), np.inf)

        overshoots = compute_overshoots(1.0)
        if overshoots.max() <= _MAX_OVERSHOOT:
            return None
        lower, upper = np.zeros(change.shape), np.ones(change.shape)
        is_active = overshoots > _MAX_OVERSHOOT
        for _ in range(_MAX_BISECTION_COUNT):
            # The root may be many decades below the step.
            fractions = np.where(is_active, np.where(lower > 0, (lower + upper) / 2, upper / 4), upper)
            overshoots = compute_overshoots(fractions)
            is_short = is_active & (overshoots < -_MAX_OVERSHOOT)
            lower = np.where(is_short, fractions, lower)
            upper = np.where(is_short, upper, fractions)
            is_active &= np.abs(overshoots) > _MAX_OVERSHOOT
            if not is_active.any():
                break
        return upper
