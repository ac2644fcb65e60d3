"""Refinement of an interval until Gauss rules integrate the resistance 1/k of each diffusion coefficient k.

The resistance of an element of order p is about the p-point Gauss rule of 1/k. Where k has a kink or a sharp minimum
inside a cell, the errors of two orders are erratic and may agree, and a barrier's error shifts the whole solution.
"""

import numpy as np

from probpde.model.formulas.evaluation import Formula
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.space import get_gauss_rule
from probpde.solvers.galerkin.weak_form import WeakForm

_MAX_CELL_COUNT = 1500
_MAX_PASS_COUNT = 60
# A cell is not bisected below this fraction of its coordinate's magnitude, where its points would round together.
_MIN_RELATIVE_WIDTH = 1e-11
# Each pass bisects the cells whose error is at least this fraction of the largest.
_MARKED_FRACTION = 0.1
# The resistance has a pole on the boundary if it is this many times that at the centre of the cell there.
_MIN_POLE_RATIO = 1e10


def resolve_resistances(mesh: Mesh, order: int, weak_form: WeakForm, values: Values, tolerance: float) -> Mesh:
    """Return `mesh`, bisected until elements of `order` have each total resistance to the relative `tolerance`."""
    for _ in range(_MAX_PASS_COUNT):
        errors = _estimate_cell_errors(mesh, order, weak_form, values)
        if errors.sum() <= tolerance or len(mesh) > _MAX_CELL_COUNT:
            break
        corners = mesh.geometry.corners[..., 0]
        is_divisible = np.ptp(corners, axis=1) > _MIN_RELATIVE_WIDTH * np.abs(corners).max(axis=1)
        if errors @ is_divisible <= tolerance:
            break
        mesh = mesh.refine((is_divisible & (errors >= _MARKED_FRACTION * errors[is_divisible].max())).astype(int))
    return mesh


def estimate_resistance_error(mesh: Mesh, point_count: int, weak_form: WeakForm, values: Values) -> float:
    """Return the relative error of a total resistance under the Gauss rule with `point_count` points in each cell."""
    return float(_estimate_cell_errors(mesh, point_count, weak_form, values).sum())


@np.errstate(all="ignore")
def _estimate_cell_errors(mesh: Mesh, point_count: int, weak_form: WeakForm, values: Values) -> Floats:
    """Return the change of each cell's integral when its rule is applied to its thirds, over the total resistance."""
    errors = np.zeros(len(mesh))
    if mesh.dimension > 1:
        return errors
    pde_system = weak_form.pde_system
    if move_mesh := weak_form.domain.move_mesh:
        mesh = mesh.with_base(move_mesh(values))
    for form in pde_system.equations:
        if form.order == 2 and form.resistance_parts:
            inputs = next(iter(pde_system.iterate_snapshots(values)))
            errors = np.fmax(errors, _compare_rules(mesh, point_count, form.resistances, pde_system, inputs))
    return errors


def _compare_rules(mesh: Mesh, point_count: int, resistances: Formula, pde_system: PdeSystem, inputs: Values) -> Floats:
    domain = pde_system.domain
    corners = mesh.geometry.corners[..., 0]

    def evaluate_resistances(fractions: Floats) -> Floats:
        """The result has shape (cells, resistances, fractions)."""
        coordinates = corners @ np.array([1 - fractions, fractions])
        return np.abs(
            resistances.evaluate_columns({**inputs, domain.coordinates[0]: coordinates}, coordinates.shape)
        ).mT

    barycentric, weights = get_gauss_rule(1, 2 * point_count - 1)
    fine_fractions = (barycentric[:, 0] + np.arange(3)[:, None]).ravel() / 3
    integrals = evaluate_resistances(barycentric[:, 0]) @ weights * mesh.volumes[:, None]
    fine_integrals = evaluate_resistances(fine_fractions) @ np.tile(weights / 3, 3) * mesh.volumes[:, None]
    # A pole on the boundary is a singular end, or an axis that no flux crosses.
    samples = evaluate_resistances(np.array([0.0, 1.0, 0.5]))
    is_on_boundary = (corners == domain.lower[0]) | (corners == domain.upper[0])
    has_pole = (~(samples[..., :2] < _MIN_POLE_RATIO * samples[..., 2:]) & is_on_boundary[:, None]).any(axis=2)
    is_counted = ~has_pole & np.isfinite(integrals + fine_integrals)
    changes = np.where(is_counted, np.abs(fine_integrals - integrals), 0)
    return np.max(changes / (fine_integrals.sum(axis=0, where=is_counted) + 1e-300), axis=1)
