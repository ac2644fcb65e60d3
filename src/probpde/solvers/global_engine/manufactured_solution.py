"""A smooth manufactured solution. A solver that does not recover it from its right-hand side cannot be trusted."""

import numpy as np

from probpde.gp.gram import multiply_gram_matrix
from probpde.gp.kernels import SquaredExponential
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, compute_rms, generate_halton_points
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.collocation.coordinate_maps import create_ungraded_maps, map_functionals

_GAUSSIAN_COUNT = 12


class ManufacturedSolution:
    """In each field, a constant plus a few broad Gaussians with no symmetry."""

    def __init__(self, pde_system: PdeSystem) -> None:
        dimension = pde_system.domain.dimension
        self._field_count = len(pde_system.fields)
        self._coordinate_maps = create_ungraded_maps(pde_system.domain)
        length = 0.09 * dimension**1.2
        self._lengths = [length] * dimension
        centres = generate_halton_points(_GAUSSIAN_COUNT, dimension) / length
        self._centres = Functionals.from_blocks(
            [Functionals.from_points(centres, field) for field in range(self._field_count)]
        )
        self._amplitudes = np.random.default_rng(0).standard_normal(len(self._centres))

    def __call__(self, functionals: Functionals) -> Floats:
        mapped = map_functionals(functionals, self._coordinate_maps, self._lengths)
        gaussians = multiply_gram_matrix(SquaredExponential(), mapped, self._centres, self._amplitudes)
        return gaussians + functionals.apply_to_constants(self._field_count).sum(axis=1)

    def compute_relative_error(self, approximation: Mean, points: Floats) -> float:
        """Return the RMS error of `approximation` at `points` over the sd of the solution, for the worst field."""
        errors = []
        for field in range(self._field_count):
            probes = Functionals.from_points(points, field)
            expected = self(probes)
            errors.append(compute_rms(approximation(probes) - expected) / float(np.std(expected)))
        return max(errors)
