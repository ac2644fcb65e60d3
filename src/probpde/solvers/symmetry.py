"""The reflections and permutations of a box's axes, and the detection of those that a solution has."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Mask, generate_halton_points
from probpde.numerics.functionals import Functionals, Mean

# The relative asymmetry that is ignored. Enforcing an approximate symmetry on the nodes costs only a few of them.
_MAX_ASYMMETRY = 0.02


@dataclass(frozen=True)
class Symmetry:
    axes: Indices
    """The permutation of the axes."""
    flips: Mask
    """The axes that are then reflected."""

    def __call__(self, coordinates: Any, upper_bounds: Any = 1) -> Any:
        """Map `coordinates`, of shape (n, dimension), which run from zero to `upper_bounds`."""
        permuted = coordinates[:, self.axes]
        return np.where(self.flips, upper_bounds - permuted, permuted)


def list_box_symmetries(dimension: int) -> list[Symmetry]:
    """Return the symmetry group of a cube, with the identity first."""
    permutations = itertools.permutations(range(dimension))
    reflections = itertools.product((False, True), repeat=dimension)
    return [Symmetry(np.array(axes), np.array(flips)) for axes, flips in itertools.product(permutations, reflections)]


def add_symmetric_images(unit_coordinates: Floats) -> Floats:
    """Return the points under each symmetry of the unit cube in turn, with shape (symmetries × n, dimension)."""
    return np.vstack([symmetry(unit_coordinates) for symmetry in list_box_symmetries(unit_coordinates.shape[1])])


def find_solution_symmetries(solution: Mean, pde_system: PdeSystem) -> list[Symmetry]:
    """Return the symmetries, except the identity, that map each field to some field up to its sign and offset."""
    domain = pde_system.domain
    symmetries = list_box_symmetries(domain.dimension)
    unit_coordinates = generate_halton_points(200 // len(symmetries) + 6, domain.dimension) * 0.97
    points = domain.lower + domain.widths * add_symmetric_images(unit_coordinates)
    is_inside = domain.contains_exactly(points)
    fields = np.zeros((len(pde_system.fields), len(points)))
    for field_index, field_values in enumerate(fields):
        field_values[is_inside] = solution(Functionals.from_points(points[is_inside], field_index))
        field_values[is_inside] -= field_values[is_inside].mean()
    original, *images = fields.reshape(len(fields), len(symmetries), -1).swapaxes(0, 1)
    max_distances = _MAX_ASYMMETRY * np.linalg.norm(original, axis=1)

    def is_invariant(image: Floats) -> bool:
        distances = np.linalg.norm(original[:, None] - np.vstack([image, -image]), axis=-1)
        return bool(np.all(distances.min(axis=1) <= max_distances))

    return [symmetry for symmetry, image in zip(symmetries[1:], images, strict=True) if is_invariant(image)]
