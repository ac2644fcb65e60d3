"""The error of a front that travels along an interval.

The adjoint of an output is then a pulse that travels back, which the resolvents of the error indicator smear out. They
weight the inlet and the sensors, although the error arises equally in every cell that the front crosses.
"""

import numpy as np

from probpde.model.pde.time_dependence import SHIFT
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.solvers.galerkin.posterior import GalerkinField
from probpde.solvers.scaling import get_sample_points

# Below this Péclet number a front is about as wide as the resolvents' adjoints.
_MIN_PECLET_NUMBER = 100.0
# The path is sampled at this many times for each cell, so that a front crosses no cell unseen.
_TIMES_PER_CELL = 3
_MIN_TIME_COUNT = 48
_PATH_WEIGHT = 0.9
# In widths of the front at the end of its path: the size of a cell whose highest modes survive that long.
_PERSISTENT_WIDTH_COUNT = 4.0


def add_path_errors(cell_errors: Floats, field: GalerkinField, last_time: float) -> Floats:
    """Return each cell's fraction of the error, including that of any front which crosses it before `last_time`."""
    finer = field.finer_mean.discretisation
    pde_system = finer.pde_system
    time = pde_system.time
    if not (time and pde_system.is_linear and finer.mesh.dimension == 1):
        return cell_errors
    peclet_number = estimate_peclet_number(pde_system, field.mean.values)
    if peclet_number < _MIN_PECLET_NUMBER:
        return cell_errors
    time_count = max(_TIMES_PER_CELL * len(finer.mesh), _MIN_TIME_COUNT)
    states = field.finer_mean.compute_states(np.linspace(time.start, last_time, time_count + 1)[1:])
    path_errors = np.zeros(len(finer.mesh))
    for start, space in zip(finer.starts, finer.spaces, strict=False):
        # The energy of the highest modes is what the lower order loses, and no upstream error pollutes it.
        highest = states[:, start + space.cell_dofs[:, -1]]
        variation = np.ptp(states[:, start + space.cell_dofs[:, :2]]) + 1e-300
        path_errors += np.sqrt(np.mean((highest / variation) ** 2, axis=0) * finer.mesh.volumes)
    # Diffusion removes most of an error that is narrower than the front will be at the end of its path.
    final_width = pde_system.domain.widths[0] * np.sqrt(2 / peclet_number)
    path_errors *= np.minimum(finer.mesh.volumes / (_PERSISTENT_WIDTH_COUNT * final_width), 1) ** 2
    return (1 - _PATH_WEIGHT) * cell_errors + _PATH_WEIGHT * path_errors / (path_errors.sum() + 1e-300)


@np.errstate(all="ignore")
def estimate_peclet_number(pde_system: PdeSystem, values: Values) -> float:
    """Return the largest median, over the interval, of a field's speed times its length over the diffusivity."""
    inputs = {**next(iter(pde_system.iterate_snapshots(values))), SHIFT: 0.0}
    points = get_sample_points(pde_system)
    ratios = [0.0]
    for equation in pde_system.equations:
        rows, _ = equation.linearise_about_function(None, points, inputs)
        columns = {(term.field, term.orders[0]): index for index, term in enumerate(rows.terms)}
        for field, order in columns:
            if order == 1 and (field, 2) in columns:
                quotients = rows.weights[:, columns[field, 1]] / rows.weights[:, columns[field, 2]]
                ratios.append(float(np.median(np.nan_to_num(np.abs(quotients)))))
    return max(ratios) * float(pde_system.domain.widths[0])
