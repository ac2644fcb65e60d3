"""The points at which a level's error is measured, and relative errors over them."""

from dataclasses import dataclass

import numpy as np

from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats, generate_halton_points
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.posterior import GalerkinField
from probpde.solvers.transient.output_times import OutputTimes

_PROBE_COUNT = 700
# Without sensors the error is often confined to a small region at the earliest times, which fewer probes would miss.
_SPACE_TIME_PROBE_COUNT = 3000


@dataclass(frozen=True)
class Probes:
    """A quadrature rule for averages over the domain, and over time if there is any.

    Attributes:
        points: Shape (n, dimension).
        weights: They sum to 1.
        curved_sizes: The size of the base cell that contains each point if it is curved, and otherwise 0.
    """

    points: Floats
    weights: Floats
    curved_sizes: Floats

    @classmethod
    def from_mesh(cls, mesh: Mesh, domain: Domain, output_times: OutputTimes | None) -> Probes:
        """Small cells get more points than their volume would give them, since that is where the error is."""
        centres = mesh.geometry.corners.mean(axis=1)
        root_volumes = np.sqrt(mesh.volumes / np.where(domain.logarithmic, centres, 1).prod(axis=1))
        count = _SPACE_TIME_PROBE_COUNT if output_times and not len(output_times.times) else _PROBE_COUNT
        cells = np.searchsorted(np.cumsum(root_volumes) / root_volumes.sum(), (np.arange(count) + 0.5) / count)
        # The gaps between sorted uniform numbers are uniform on the simplex.
        cuts = np.sort(generate_halton_points(count, mesh.dimension), axis=1)
        points = mesh.geometry.map_points(cells, np.diff(cuts, prepend=0, append=1)[:, None])[:, 0]
        weights = root_volumes[cells] / root_volumes[cells].sum()
        if output_times:
            points, weights = output_times.add_weighted_probe_times(points, weights)
        roots = mesh.roots[cells]
        sizes = np.ptp(mesh.base.corners[roots], axis=1).max(axis=1)
        return cls(points, weights, sizes * (mesh.base.curved_rows[roots] >= 0))

    def estimate_relative_error(self, field: GalerkinField) -> float:
        """Return the RMS of the finer solve's correction over the sd, for the field where that is largest."""
        ratios = []
        for index in range(field.mean.discretisation.pde_system.declared_field_count):
            probes = Functionals.from_points(self.points, index)
            solution = field.finer_mean(probes)
            ratios.append(self._compute_relative_norm(solution - field.mean(probes), solution))
        return max(ratios)

    def estimate_geometry_error(self, field: GalerkinField) -> float:
        """Return the relative error from curved facets: their distance from the true surface, times the gradient."""
        discretisation = field.mean.discretisation
        pde_system = discretisation.pde_system
        distances = discretisation.weak_form.domain.geometry_error * self.curved_sizes
        if not distances.any():
            return 0.0
        units = np.eye(self.points.shape[1], dtype=int)
        derivative_orders = units[pde_system.time.domain.space_axes] if pde_system.time else units
        ratios = []
        for index in range(pde_system.declared_field_count):
            terms = [Term(index, tuple(orders)) for orders in derivative_orders.tolist()]
            gradients = [field.mean(Functionals.from_term(term, self.points)) for term in terms]
            solution = field.mean(Functionals.from_points(self.points, index))
            ratios.append(self._compute_relative_norm(distances * np.linalg.norm(gradients, axis=0), solution))
        return max(ratios)

    def is_geometry_limited(self, field: GalerkinField) -> bool:
        geometry_error = self.estimate_geometry_error(field)
        return geometry_error > 0 and self.estimate_relative_error(field) < geometry_error / 10

    def _compute_relative_norm(self, errors: Floats, solution: Floats) -> float:
        """A field that is uniform up to rounding has no variation for an error to be relative to."""
        mean = self.weights @ solution
        variance = self.weights @ (solution - mean) ** 2 + (1e-9 * mean) ** 2
        return float(np.sqrt(self.weights @ errors**2 / (variance + 1e-300)))
