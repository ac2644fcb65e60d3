"""The inputs of a `DiscreteForm` that depend on the mesh: positions, widths, materials and quadrature weights."""

import numpy as np

from probpde.errors import UndefinedError
from probpde.model.formulas.evaluation import Formula
from probpde.numerics.arrays import Floats, Values
from probpde.solvers.finite_volume.balance_laws import list_limits
from probpde.solvers.finite_volume.discrete_form import NODES, DiscreteForm, get_weight_name
from probpde.solvers.finite_volume.mesh import IntervalMesh
from probpde.solvers.finite_volume.monotone_flux import IS_REGULAR, MIDPOINT, WIDTH
from probpde.solvers.finite_volume.stencil_algebra import LEFT, RIGHT


class Geometry:
    """The inputs for one set of parameter values, on meshes with the same interfaces and the same number of nodes.

    Attributes:
        fixed_inputs: Those that all these meshes share.
    """

    def __init__(self, form: DiscreteForm, mesh: IntervalMesh, values: Values) -> None:
        self._form = form
        self._coordinate = mesh.domain.coordinates[0]
        self._weight = None if form.equations.weight == 1 else Formula(form.equations.weight)
        self._right_nodes = (np.arange(len(mesh.widths)) + 1) % len(mesh)
        self.fixed_inputs = {
            IS_REGULAR: 1.0 * mesh.is_regular,
            **bind_sides(form, mesh, values),
        }
        midpoints = mesh.nodes[: len(mesh.widths)] + mesh.widths / 2
        self._integral_signs = []
        for term in form.integrals:
            limits = list_limits(term)
            start, stop = evaluate_positions(mesh, Formula(*limits), values) if limits else (-np.inf, np.inf)
            self._integral_signs.append((np.sign(midpoints - start) - np.sign(midpoints - stop)) / 2)

    def bind_mesh(self, mesh: IntervalMesh) -> tuple[dict[str, Floats], Floats]:
        """Return the other inputs, and the volumes of the two halves of each cell, with shape (2, cells)."""
        widths = mesh.widths
        starts = mesh.nodes[: len(widths)]
        positions = mesh.nodes.copy()
        for end, is_singular in zip((0, -1), self._form.singular_ends, strict=True):
            if is_singular:
                positions[end] += (1 + 2 * end) * widths[end] / 4
        inputs = {self._coordinate: positions, MIDPOINT: starts + widths / 2, WIDTH: widths}
        volumes = weights = halves = np.array([widths, widths]) / 2
        if self._weight:
            # The equations contain the radial weight at the node. The volume of a half cell has its exact mean.
            quarters = self._weight({self._coordinate: starts + widths * np.linspace(0, 1, 5)[:, None]})
            volumes = halves * (quarters[0:3:2] + 4 * quarters[1:4:2] + quarters[2:5:2]) / 6
            nodal_weights = self._weight({self._coordinate: positions})
            weights = volumes / [nodal_weights[:-1], nodal_weights[1:]]
        inputs |= self._bind_weights(None, weights)
        for index, signs in enumerate(self._integral_signs):
            inputs |= self._bind_weights(index, halves * signs)
        return inputs, volumes

    def sum_over_nodes(self, halves: Floats) -> Floats:
        """Return for each node the sum of its two entries in `halves`, of shape (2, cells)."""
        sums = np.bincount(self._right_nodes, halves[1])
        sums[: halves.shape[1]] += halves[0]
        return sums

    def _bind_weights(self, integral_index: int | None, halves: Floats) -> dict[str, Floats]:
        locations = {NODES: self.sum_over_nodes(halves), LEFT: halves[0], RIGHT: halves[1]}
        return {get_weight_name(integral_index, location): weights for location, weights in locations.items()}


def bind_sides(form: DiscreteForm, mesh: IntervalMesh, values: Values) -> dict[str, Floats]:
    """Return for each level set whether it is non-negative at each node."""
    materials = form.pde_system.materials
    return {
        name: 1.0 * (materials.evaluate_level_set(index, mesh.inner_nodes[:, None], values) >= 0)
        for index, name in enumerate(form.side_names)
    }


def evaluate_positions(mesh: IntervalMesh, formula: Formula, values: Values) -> Floats:
    """Return the outputs of `formula`, or raise `UndefinedError` if one is outside the interval."""
    points = formula.evaluate_columns(values, ())[:, None]
    is_outside = (np.abs(points - np.clip(points, mesh.knots[0], mesh.knots[-1])) > mesh.domain.tolerance)[:, 0]
    if is_outside.any():
        raise UndefinedError(mesh.domain.describe_outside_point(points[is_outside.argmax()]))
    return points[:, 0]
