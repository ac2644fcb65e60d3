"""The norm in which time steps and Newton's method are controlled."""

from dataclasses import dataclass

import numpy as np

from probpde.numerics.arrays import Floats, Mask
from probpde.solvers.finite_volume.step_equations import StepEquations
from probpde.solvers.transient.output_times import OutputTimes

# A variable is measured against at least this fraction of its current RMS distance from its initial mean.
_CURRENT_SIZE_FRACTION = 0.3
# Smaller variations than this fraction of a variable's magnitude, or of the largest variable's, may be rounding error.
_MIN_OWN_FRACTION = 1e-8
_MIN_SHARED_FRACTION = 1e-10
# A variable that reacts may grow back from a tiny value, and with it its error. So its scale is at most this multiple
# of its magnitude, down to the second fraction of its usual scale.
_MAX_SCALE_TO_MAGNITUDE = 5.0
_MIN_DECAY_FRACTION = 1e-14
# The squares of smaller magnitudes underflow.
_MIN_SCALE = 1e-140
# A storage changes abruptly at each node that a front passes, and its errors cancel between neighbours.
_STORAGE_WEIGHT = 0.1
# Of the tolerance.
_NEGLIGIBLE_FRACTION = 0.1


@dataclass(frozen=True)
class StepControl:
    """Arrays have an entry for each field, scalar and storage.

    Attributes:
        scales: The expected sd of each over space and time; 0 where that is not yet known.
        is_relative: Which are measured against their current magnitude instead.
        max_step: The longest time step.
        outputs: When the solution is needed.
    """

    scales: Floats
    is_relative: Mask
    max_step: float
    outputs: OutputTimes


class ErrorNorm:
    """The RMS over the interval in units of the tolerance, for the worst member of a batch."""

    def __init__(self, equations: StepEquations, control: StepControl, tolerance: float) -> None:
        form = equations.form
        self._equations = equations
        self._control = control
        self._tolerance = tolerance
        self._variable_count = len(form.pde_system.variables)
        self._names = [*form.pde_system.variables, *form.storage_names]
        indices = np.arange(len(self._names))
        self._is_controlled = np.isin(indices, form.differential_variables) & (control.scales > 0)
        self._may_grow = np.isin(indices, form.reacting_variables)
        self._importances = np.where(indices < self._variable_count, 1, _STORAGE_WEIGHT)
        self._fractions = self._build_fractions(equations.snapshot.node_fractions)
        self.set_origin(equations.initial_state)

    def set_origin(self, state: Floats) -> None:
        """Measure each variable from its mean in `state`, unless it is relative."""
        means = np.where(self._control.is_relative, 0, state @ self._fractions.T)
        self._origin = means @ (self._fractions > 0)
        self._min_scales = np.maximum(_MIN_OWN_FRACTION * np.abs(means), self._control.scales)
        self._min_scales = np.where(self._control.is_relative, 0, self._min_scales) + _MIN_SCALE
        self.update_scales(state)

    def update_scales(self, state: Floats) -> None:
        if self._equations.form.is_moving:
            self._fractions = self._build_fractions(self._equations.snapshot.node_fractions)
        sizes = np.sqrt(np.square(state - self._origin) @ self._fractions.T)
        scales = np.maximum(_CURRENT_SIZE_FRACTION * sizes, self._min_scales)
        if self._may_grow.any():
            magnitudes = np.sqrt(np.square(state) @ self._fractions.T)
            limits = np.maximum(_MAX_SCALE_TO_MAGNITUDE * magnitudes, _MIN_DECAY_FRACTION * scales)
            scales = np.where(self._may_grow & (magnitudes > 0), np.minimum(scales, limits), scales)
        if self._variable_count > 1:
            is_unknown = (self._control.scales == 0) & ~self._control.is_relative
            scales += (
                _MIN_SHARED_FRACTION * is_unknown * scales[..., : self._variable_count].max(axis=-1, keepdims=True)
            )
        self._equations.set_scales(scales[0] if scales.ndim > 1 else scales, _NEGLIGIBLE_FRACTION * self._tolerance)
        self._scales = scales
        self._squared_weights = np.square(self._importances / (self._tolerance * scales)) @ self._fractions
        if self._equations.form.is_moving:
            self._add_position_weights(state)

    def __call__(self, vector: Floats) -> float:
        squares = np.vecdot(vector * vector, self._squared_weights)
        return float(squares.max() if squares.ndim else squares) ** 0.5

    def compute_norms(self, vectors: Floats) -> list[float]:
        """Return the norm of each of `vectors`, which are stacked along a further leading axis."""
        squares = np.vecdot(vectors * vectors, self._squared_weights)
        return list(np.sqrt(squares.max(axis=1) if squares.ndim > 1 else squares).tolist())

    def measure_change(self, change: Floats) -> float:
        """Return the largest mean magnitude of the `change` of a differential variable, relative to its scale."""
        # A condition or an interface changes the nodes on it at once, however short the step.
        mesh = self._equations.snapshot
        node_fractions = mesh.node_fractions.copy()
        node_fractions[np.r_[0, -1, mesh.interface_cells, mesh.interface_cells + 1]] = 0
        fractions = self._build_fractions(node_fractions)[self._is_controlled]
        relative_changes = np.abs(change) @ fractions.T / self._scales[..., self._is_controlled]
        return float(relative_changes.max(initial=0))

    def _add_position_weights(self, state: Floats) -> None:
        """An error in the path of a node is an error in each field, in proportion to its slope."""
        mesh = self._equations.snapshot
        form = self._equations.form
        inverse_widths = (mesh.is_regular / mesh.widths)[: len(mesh) - 1]
        for name in (*form.pde_system.fields, *form.storage_names):
            selector = self._equations.selectors[name]
            squared_slopes = np.square(np.diff(state[selector]) * inverse_widths)
            weights = self._squared_weights[selector]
            self._squared_weights[..., 1 - len(mesh) :] += (
                np.minimum(weights[..., 1:], weights[..., :-1]) * squared_slopes
            )

    def _build_fractions(self, node_fractions: Floats) -> Floats:
        """Return the matrix that maps a state to the mean of each variable and storage."""
        layout = self._equations.layout
        fractions = np.zeros((len(self._names), layout.state_size))
        for row, name in zip(fractions, self._names, strict=True):
            row[layout.selectors[name]] = 1 if name in layout.form.pde_system.scalars else node_fractions
        return fractions
