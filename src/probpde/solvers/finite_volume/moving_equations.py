"""The equations of a time step on a moving mesh.

The difference formula is applied to each node's volume V times its storage, and the faces sweep the volumes that the
same formula gives for V alone. So mass is still conserved to rounding, and a uniform state stays exactly uniform.
"""

import math
from collections.abc import Sequence

import numpy as np

from probpde.numerics.arrays import Floats, Values
from probpde.solvers.finite_volume.assembly import Layout
from probpde.solvers.finite_volume.discrete_form import HISTORY_FACTOR
from probpde.solvers.finite_volume.geometry import Geometry
from probpde.solvers.finite_volume.mesh import IntervalMesh
from probpde.solvers.finite_volume.monotone_flux import get_velocity_name
from probpde.solvers.finite_volume.stencil_algebra import LEFT, RIGHT
from probpde.solvers.finite_volume.step_equations import StepEquations
from probpde.solvers.finite_volume.trajectory import MAX_ORDER

_VELOCITY_NAMES = get_velocity_name(LEFT), get_velocity_name(RIGHT)


class MovingStepEquations(StepEquations):
    """All members have the same mesh."""

    def __init__(self, layout: Layout, meshes: Sequence[IntervalMesh], members: Sequence[Values]) -> None:
        self._geometry = Geometry(layout.form, meshes[0], members[0])
        self._initial_inputs, halves = self._geometry.bind_mesh(meshes[0].get_snapshot(layout.form.time.start))
        super().__init__(layout, meshes, members)
        self.initial_state[..., -layout.node_count :] = self.snapshot.knots
        self._step_inputs |= self._initial_inputs | {HISTORY_FACTOR: np.ones(layout.node_count)}
        self._volumes = self._geometry.sum_over_nodes(halves)
        self._earlier_volumes = [self._volumes]
        """Latest first."""
        self._nodal_selectors = [
            self.selectors[name] for name in (*self.form.pde_system.fields, *self.form.storage_names)
        ]

    def begin_step(self, times: Sequence[float], states: Sequence[Floats], guess: Floats, history: Floats) -> Floats:
        self.snapshot = self.meshes[0].get_snapshot(times[0])
        guess[..., -len(self.snapshot) :] = self.snapshot.knots
        inputs, halves = self._geometry.bind_mesh(self.snapshot)
        self._volumes = volumes = self._geometry.sum_over_nodes(halves)
        delays = [times[0] - time for time in times[1:]]
        shift = sum(1 / delay for delay in delays)
        # The history of any y is Σ weights[j]·y(times[1 + j]).
        weights = [
            math.prod([other / (other - delay) for other in delays if other != delay]) / (shift * delay)
            for delay in delays
        ]
        weighted_volumes = np.array(weights)[:, None] * self._earlier_volumes[: len(delays)]
        volume_history = weighted_volumes.sum(axis=0)
        swept_volumes = shift * (volumes - volume_history).cumsum()[: halves.shape[1]] * self.snapshot.is_regular
        inputs |= zip(_VELOCITY_NAMES, swept_volumes * self.snapshot.widths / 2 / halves, strict=True)
        # A volume that changes too fast for this step has no valid history, and Newton's method then fails.
        inputs[HISTORY_FACTOR] = np.where(volume_history > 0, volume_history / volumes, np.nan)
        self._step_inputs |= inputs
        if len(delays) > 1:
            history = history.copy()
            fractions = weighted_volumes[1:] / volume_history
            changes = np.array(states[-2 : -len(delays) - 1 : -1]) - states[-1]
            for selector in self._nodal_selectors:
                nodal_changes = changes[(slice(None), *np.index_exp[selector])]
                history[selector] = states[-1][selector] + np.einsum("jn,j...n->...n", fractions, nodal_changes)
        return super().begin_step(times, states, guess, history)

    def accept_step(self) -> None:
        self._earlier_volumes = [self._volumes, *self._earlier_volumes[:MAX_ORDER]]

    def _list_step_inputs(self) -> list[str]:
        return [*super()._list_step_inputs(), *self._initial_inputs, *_VELOCITY_NAMES, HISTORY_FACTOR]
