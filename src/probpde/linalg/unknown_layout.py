"""The description of a finite-element matrix's unknowns that orderings and preconditioners need."""

from dataclasses import dataclass

import numpy as np

from probpde.numerics.arrays import Floats, Indices


@dataclass(frozen=True, eq=False)
class UnknownLayout:
    """What each unknown of a matrix is. Row i is the equation that is tested with the basis function of unknown i.

    Matrices that are factorised with the same instance share their symbolic analysis, if their patterns are equal.

    Attributes:
        degrees: The polynomial degree of each hierarchical basis function, of shape (unknowns,). It is 1 at a vertex,
            and 0 for a scalar or a multiplier, whose row and column may be dense.
        variables: The index of each unknown's field or scalar, of shape (unknowns,).
        points: The vertex, or the centre of the edge, face or cell, of shape (unknowns, dimension).
    """

    degrees: Indices
    variables: Indices
    points: Floats

    def select_unknowns(self, unknowns: Indices) -> UnknownLayout:
        return UnknownLayout(self.degrees[unknowns], self.variables[unknowns], self.points[unknowns])

    def find_vertices(self) -> tuple[Indices, Indices, int]:
        """Return the unknowns of degree 1, the index of each one's vertex, and the number of vertices."""
        unknowns = np.flatnonzero(self.degrees == 1)
        points = self.points[unknowns]
        order = np.lexsort(points.T)
        is_first = np.r_[True, (np.diff(points[order], axis=0) != 0).any(axis=1)]
        vertex_indices = np.empty(len(unknowns), dtype=np.intp)
        vertex_indices[order] = np.cumsum(is_first) - 1
        return unknowns, vertex_indices, int(is_first.sum())
