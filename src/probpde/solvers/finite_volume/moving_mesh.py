"""A mesh whose nodes follow a front, along paths that are taken from an earlier solution.

In the frame of such nodes a travelling front is almost steady, so it needs few nodes and few time steps. The paths are
prescribed, not solved for, so the equations keep their band and their conservation.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from probpde.numerics.arrays import Floats, Indices
from probpde.solvers.finite_volume.mesh import MIN_SEGMENT_CELL_COUNT, IntervalMesh

if TYPE_CHECKING:
    from scipy.interpolate import BSpline

_DEGREE = 3
# A coefficient averages the meshes at these fractions of the distance to its neighbours. That removes the jitter of a
# front which crosses the cells of the earlier mesh, and is exact for a constant speed.
_AVERAGING_OFFSETS = np.linspace(-0.8, 0.8, 5)


@dataclass(frozen=True, eq=False)
class MovingMesh(IntervalMesh):
    """Each node is a cubic spline in time. The interfaces and the ends do not move. `knots` are those at the start.

    Attributes:
        spline_knots: In time.
        coefficients: Shape (basis functions, nodes). Each row is sorted, so the nodes never cross.
    """

    spline_knots: Floats
    coefficients: Floats

    @classmethod
    def from_histories(
        cls, mesh: IntervalMesh, times: Floats, compute_widths: Callable[[Floats], tuple[Floats, Floats]]
    ) -> MovingMesh:
        """Return the mesh that approximates given widths at each time.

        Args:
            mesh: That of the earlier solution.
            times: Where the pieces of the splines meet, from the start to the stop.
            compute_widths: Maps times to the knots of `mesh` and the widths there, each of shape (times, nodes).
        """
        spline_knots = np.pad(times, _DEGREE, mode="edge")
        centres = np.convolve(spline_knots[1:-1], np.full(_DEGREE, 1 / _DEGREE), mode="valid")
        distances = np.r_[0, np.diff(centres), 0]
        sample_times = centres[:, None] + np.minimum(distances[:-1], distances[1:])[:, None] * _AVERAGING_OFFSETS
        positions, widths = compute_widths(np.clip(sample_times.ravel(), times[0], times[-1]))
        densities = 1 / widths
        counts = np.cumsum(np.diff(positions) * (densities[:, :-1] + densities[:, 1:]) / 2, axis=1)
        counts = np.pad(counts, ((0, 0), (1, 0)))
        segments = []
        for before, last in itertools.pairwise(np.r_[-1, mesh.interface_cells, len(mesh) - 1].tolist()):
            nodes = slice(before + 1, last + 1)
            segment_counts = np.ptp(counts[:, nodes], axis=1)
            median_count = float(np.median(segment_counts))
            cell_count = max(round(median_count), MIN_SEGMENT_CELL_COUNT)
            fractions = np.linspace(0, 1, cell_count + 1)
            samples = [
                np.interp(row_counts[0] + fractions * np.ptp(row_counts), row_counts, row_positions)
                for row_counts, row_positions in zip(counts[:, nodes], positions[:, nodes], strict=True)
            ]
            segment = np.reshape(samples, (*sample_times.shape, -1)).mean(axis=1)
            segment[:, [0, -1]] = mesh.knots[[before + 1, last]]
            segments.append(segment)
        coefficients = np.hstack(segments)
        return cls(coefficients[0], mesh.domain, spline_knots, coefficients)

    def get_snapshot(self, time: float) -> IntervalMesh:
        knots = self.knots + self._displacement(time)
        return IntervalMesh(knots, self.domain)

    def compute_positions(self, nodes: Indices, times: Floats, time_order: int = 0) -> Floats:
        rows, weights = self._evaluate_basis(times, time_order)
        displacements = np.vecmat(weights, self._displacement.c[rows[:, :, None], nodes[:, None]])
        return displacements + self.knots[nodes] * (time_order == 0)

    def find_cells_at(self, positions: Floats, times: Floats) -> Indices:
        rows, weights = self._evaluate_basis(times, 0)
        lower = np.zeros(len(positions), dtype=int)
        upper = np.full(len(positions), len(self) - 1)
        for _ in range(len(self).bit_length()):
            middle = (lower + upper) // 2
            knots = self.knots[middle] + np.vecdot(weights, self._displacement.c[rows, middle[:, None]])
            is_above = (positions >= knots) | (middle == lower)
            lower, upper = np.where(is_above, middle, lower), np.where(is_above, upper, middle)
        return lower

    def bisect_cells(self) -> MovingMesh:
        midpoints = ((self.coefficients[:, :-1] + self.coefficients[:, 1:]) / 2)[:, np.diff(self.knots) > 0]
        coefficients = np.sort(np.hstack([self.coefficients, midpoints]))
        return MovingMesh(coefficients[0], self.domain, self.spline_knots, coefficients)

    @cached_property
    def _displacement(self) -> BSpline:
        """That from the start, which is exactly zero for a node that does not move."""
        from scipy.interpolate import BSpline

        return BSpline(self.spline_knots, self.coefficients - self.knots, _DEGREE)

    def _evaluate_basis(self, times: Floats, time_order: int) -> tuple[Indices, Floats]:
        """Return the basis functions that are nonzero at each time, and their values, each of shape (times, 4)."""
        from scipy.interpolate import BSpline

        count = len(self.coefficients)
        pieces = np.clip(np.searchsorted(self.spline_knots, times, side="right") - 1, _DEGREE, count - 1)
        rows = pieces[:, None] + np.arange(-_DEGREE, 1)
        # Basis functions whose indices are equal modulo 4 do not overlap, so they can share a column.
        columns = BSpline(self.spline_knots, np.eye(_DEGREE + 1)[np.arange(count) % (_DEGREE + 1)], _DEGREE)
        return rows, np.take_along_axis(columns(times, time_order), rows % (_DEGREE + 1), axis=1)
