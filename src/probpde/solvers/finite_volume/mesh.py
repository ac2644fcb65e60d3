"""Meshes of an interval.

An interface is a cell of negligible width. So each node lies in one material, and a field that does not diffuse may
jump there. A periodic interval has such a cell between its ends.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats, Indices, Mask

# An interface cell has this fraction of the width of its narrower neighbour. A smaller one would add rounding error.
_INTERFACE_FRACTION = 1e-6
_MIN_INTERFACE_ULPS = 64
# The width of the cells grows by at most this fraction of the distance.
_MAX_WIDTH_SLOPE = 0.3
# Cubic interpolation needs four nodes between two interfaces.
MIN_SEGMENT_CELL_COUNT = 3
# As a fraction of the coordinate's magnitude, so that differences of positions keep some digits after bisections.
MIN_RELATIVE_WIDTH = 1e-9


@dataclass(frozen=True, eq=False)
class IntervalMesh:
    """Attributes:
    knots: The sorted positions of the nodes, with that of each interface twice.
    """

    knots: Floats
    domain: Domain

    @classmethod
    def from_widths(cls, domain: Domain, interfaces: Floats, positions: Floats, widths: Floats) -> IntervalMesh:
        """Return a smoothly graded mesh whose cells are no wider than `widths` at `positions`, which span it."""
        order = np.argsort(positions, kind="stable")
        breakpoints = np.r_[domain.lower, interfaces, domain.upper]
        widths = np.maximum(widths, MIN_RELATIVE_WIDTH * np.abs(positions))
        positions, widths = positions[order], limit_slope(positions[order], widths[order])
        samples = np.union1d(positions, breakpoints)
        widths = np.interp(samples, positions, widths)
        # A segment with few cells must not border on far wider ones.
        segment_widths = np.diff(breakpoints) / MIN_SEGMENT_CELL_COUNT
        indices = np.searchsorted(samples, breakpoints)
        widths[indices[:-1]] = np.minimum(widths[indices[:-1]], segment_widths)
        widths[indices[1:]] = np.minimum(widths[indices[1:]], segment_widths)
        widths = limit_slope(samples, widths)
        # The number of cells up to a position is the integral of 1/width, for a width that is piecewise linear.
        slopes = np.diff(widths) / np.diff(samples)
        slopes[np.abs(slopes) < 1e-12] = 1e-12
        counts = np.r_[0, np.cumsum(np.log1p(slopes * np.diff(samples) / widths[:-1]) / slopes)]
        segments = []
        for first, last in itertools.pairwise(indices):
            cell_count = max(round(counts[last] - counts[first]), MIN_SEGMENT_CELL_COUNT)
            targets = np.linspace(counts[first], counts[last], cell_count + 1)[1:-1]
            rows = np.searchsorted(counts, targets) - 1
            exponents = slopes[rows] * (targets - counts[rows])
            offsets = widths[rows] * np.expm1(exponents) / slopes[rows]
            inner = samples[rows] + offsets
            ends = samples[[first, last]]
            segments.append(np.insert(ends, 1, inner))
        return cls(np.concatenate(segments), domain)

    def __len__(self) -> int:
        return len(self.knots)

    @property
    def is_periodic(self) -> bool:
        return self.domain.periodic[0]

    @cached_property
    def interface_cells(self) -> Indices:
        """Cell i joins the nodes i and i + 1."""
        return np.flatnonzero(np.diff(self.knots) == 0)

    @property
    def interfaces(self) -> Floats:
        return self.knots[self.interface_cells]

    @cached_property
    def is_regular(self) -> Mask:
        """For each cell, whether it is neither an interface nor the joint of periodic ends."""
        return np.r_[np.diff(self.knots) > 0, np.zeros(int(self.is_periodic), dtype=bool)]

    @cached_property
    def nodes(self) -> Floats:
        """The `knots`, with the two nodes of each interface cell moved apart."""
        widths = np.diff(self.knots)
        left = self.interface_cells
        if self.is_periodic:
            left = np.r_[left, len(self) - 1]
        right = (left + 1) % len(self)
        min_offsets = _MIN_INTERFACE_ULPS * np.spacing(np.abs(self.knots[left]))
        offsets = np.maximum(_INTERFACE_FRACTION / 2 * np.minimum(widths[left - 1], widths[right]), min_offsets)
        nodes = self.knots.copy()
        nodes[left] -= offsets
        nodes[right] += offsets
        return nodes

    @cached_property
    def inner_nodes(self) -> Floats:
        """The `nodes`, with the ends just inside the interval, where a step at the boundary has its inner value."""
        nodes = self.nodes.copy()
        nodes[[0, -1]] += _INTERFACE_FRACTION * (nodes[[1, -2]] - nodes[[0, -1]])
        return nodes

    @cached_property
    def widths(self) -> Floats:
        nodes = self.nodes
        joint = [nodes[0] - self.knots[0] + self.knots[-1] - nodes[-1]] if self.is_periodic else []
        return np.r_[np.diff(nodes), joint]

    @cached_property
    def cell_fractions(self) -> Floats:
        """The fraction of the interval between successive knots, on the coordinate's scale."""
        lengths = np.diff(np.log(self.knots) if self.domain.logarithmic[0] else self.knots)
        return lengths / lengths.sum()

    @cached_property
    def node_fractions(self) -> Floats:
        return np.convolve(self.cell_fractions, [0.5, 0.5])

    def bisect_cells(self) -> IntervalMesh:
        midpoints = ((self.knots[:-1] + self.knots[1:]) / 2)[np.diff(self.knots) > 0]
        return IntervalMesh(np.sort(np.r_[self.knots, midpoints]), self.domain)

    def move_interfaces(self, interfaces: Floats) -> IntervalMesh:
        """Return the mesh with each segment stretched to lie between the new `interfaces`."""
        old, new = (np.r_[self.knots[0], positions, self.knots[-1]] for positions in (self.interfaces, interfaces))
        return IntervalMesh(np.interp(self.knots, old, new), self.domain)

    def sample_widths(self) -> tuple[Floats, Floats]:
        """Return the arguments of `from_widths` that give a mesh like this one."""
        widths = np.diff(self.knots)
        midpoints = (self.knots[:-1] + widths / 2)[widths > 0]
        widths = widths[widths > 0]
        return np.r_[self.knots[0], midpoints, self.knots[-1]], np.r_[widths[0], widths, widths[-1]]

    def get_snapshot(self, time: float) -> IntervalMesh:
        """Return the stationary mesh that this one is at `time`."""
        return self

    def compute_positions(self, nodes: Indices, times: Floats, time_order: int = 0) -> Floats:
        """Return the knots of `nodes`, of shape (n, k), or a time derivative of them, at `times`, of shape (n,)."""
        return self.knots[nodes] * (time_order == 0)

    def find_cells_at(self, positions: Floats, times: Floats) -> Indices:
        return self.find_cells(positions)

    def find_cells(self, positions: Floats) -> Indices:
        """Return the regular cell that contains each position; at an interface, the one above it."""
        return np.clip(np.searchsorted(self.knots, positions, side="right") - 1, 0, len(self) - 2)

    def find_segments(self, cells: Indices) -> tuple[Indices, Indices]:
        """Return the first and the last node of the segment between interfaces that contains each of `cells`."""
        bounds = np.r_[-1, self.interface_cells, len(self) - 1]
        indices = np.searchsorted(bounds, cells)
        return bounds[indices - 1] + 1, bounds[indices]


def limit_slope(positions: Floats, widths: Floats) -> Floats:
    """Return the largest widths below `widths` that change by at most `_MAX_WIDTH_SLOPE` along the last axis."""
    ramps = _MAX_WIDTH_SLOPE * (positions - positions[..., :1])
    from_below = np.minimum.accumulate(widths - ramps, axis=-1) + ramps
    from_above = np.minimum.accumulate((widths + ramps)[..., ::-1], axis=-1)[..., ::-1] - ramps
    # The subtractions may round a tiny width to zero.
    return np.clip(np.minimum(from_below, from_above), widths.min(), widths)
