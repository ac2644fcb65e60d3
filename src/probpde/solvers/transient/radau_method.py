"""The Radau IIA methods, and the linear algebra of one of their steps on a banded problem.

In each step the state is the polynomial of degree s that satisfies the equations at s *stages*, the last of which ends
the step. The order is 2s − 1 at the ends of the steps, and s + 1 between them. Unlike the multistep formulas of IDA,
every order is stable for advection and for dispersive waves, and needs no history after a jump.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import scipy.sparse
from numpy.polynomial import legendre
from numpy.typing import NDArray

from probpde.linalg.banded_lu import BandStructure
from probpde.numerics.arrays import Floats, Indices

type StageSolver = Callable[[Floats], Floats]
"""Maps the right-hand side at each stage to the solution there. Both have shape (stages, unknowns)."""


@dataclass(frozen=True, eq=False)
class RadauMethod:
    """The coefficients for s stages, on a step of length 1.

    Attributes:
        nodes: The time of each stage, with shape (s,).
        rate_matrix: Maps the changes from the start of the step to the rates at the stages, with shape (s, s).
        legendre_matrix: Maps the state at the start and at the stages to its Legendre coefficients; (s + 1, s + 1).
        extrapolation_weights: Give the start of the polynomial through the stages alone, with shape (s,).
        shifts: The eigenvalues of `rate_matrix`, with one of each conjugate pair.
        left_vectors: Their left eigenvectors, as rows.
        right_vectors: Their right eigenvectors, as columns, doubled for a pair.
    """

    nodes: Floats
    rate_matrix: Floats
    legendre_matrix: Floats
    extrapolation_weights: Floats
    shifts: NDArray[np.complex128]
    left_vectors: NDArray[np.complex128]
    right_vectors: NDArray[np.complex128]

    @property
    def stage_count(self) -> int:
        return len(self.nodes)


@cache
def get_radau_method(stage_count: int) -> RadauMethod:
    roots = legendre.legroots(np.r_[np.zeros(stage_count - 1), -1, 1]).real
    roots[-1] = 1
    legendre_matrix = np.linalg.inv(legendre.legvander(np.r_[-1, roots], stage_count))
    rate_matrix = legendre.legvander(roots, stage_count - 1) @ legendre.legder(legendre_matrix, scl=2)[:, 1:]
    eigenvalues, eigenvectors = np.linalg.eig(rate_matrix)
    is_selected = eigenvalues.imag >= 0
    shifts = eigenvalues[is_selected]
    left_vectors = np.linalg.inv(eigenvectors)[is_selected]
    multiplicities = np.where(eigenvalues.imag > 0, 2, 1)
    right_vectors = (eigenvectors * multiplicities)[:, is_selected]
    extrapolation_weights = -legendre_matrix[-1, 1:] / legendre_matrix[-1, 0]
    return RadauMethod(
        nodes=(roots + 1) / 2,
        rate_matrix=rate_matrix,
        legendre_matrix=legendre_matrix,
        extrapolation_weights=extrapolation_weights,
        shifts=shifts.astype(complex),
        left_vectors=left_vectors.astype(complex),
        right_vectors=right_vectors.astype(complex),
    )


class StageSystem:
    """The equations M·(rate matrix·Z)ᵢ/h + Kᵢ·Zᵢ = rhsᵢ for the stages Zᵢ of a step of length h."""

    def __init__(self, method: RadauMethod, pattern: scipy.sparse.csr_array, ordering: tuple[Indices, Indices]) -> None:
        """Matrices are given by their entries on `pattern`. `ordering` has the banded index of each row and column."""
        self.method = method
        self._row_indices, self._column_indices = ordering
        self._row_order = np.argsort(self._row_indices)
        self._size = pattern.shape[0]
        self._entry_rows = np.repeat(self._row_indices, np.diff(pattern.indptr))
        self._entry_columns = self._column_indices[pattern.indices]

    def factorise_uniform(self, stiffness: Floats, mass: Floats, step_size: float) -> StageSolver:
        """With one K for all stages, the eigenvectors of the rate matrix decouple them."""
        method = self.method
        entries = stiffness + (method.shifts / step_size)[:, None] * mass
        solve = self._decoupled_structure.factorise_entries(entries.ravel())

        def solve_stages(rhs: Floats) -> Floats:
            solution = solve((method.left_vectors @ rhs[:, self._row_order]).ravel())
            stages: Floats = (method.right_vectors @ solution.reshape(-1, self._size)).real
            return stages[:, self._column_indices]

        return solve_stages

    def factorise_varying(self, stiffnesses: Floats, mass: Floats, step_size: float) -> StageSolver:
        """`stiffnesses` has shape (stages, entries)."""
        stage_count = self.method.stage_count
        entries = (self.method.rate_matrix.reshape(-1, 1) / step_size) * mass
        entries[:: stage_count + 1] += stiffnesses
        solve = self._coupled_structure.factorise_entries(entries.ravel())

        def solve_stages(rhs: Floats) -> Floats:
            solution: Floats = solve(rhs.T[self._row_order].ravel())
            return solution.reshape(self._size, stage_count)[self._column_indices].T

        return solve_stages

    @cached_property
    def _decoupled_structure(self) -> BandStructure:
        """One diagonal block for each shift."""
        starts = self._size * np.arange(len(self.method.shifts))[:, None]
        rows = starts + self._entry_rows
        columns = starts + self._entry_columns
        return BandStructure(rows.ravel(), columns.ravel(), self._size * len(starts))

    @cached_property
    def _coupled_structure(self) -> BandStructure:
        """The stages of one unknown are adjacent."""
        stage_count = self.method.stage_count
        row_stages, column_stages = np.divmod(np.arange(stage_count**2)[:, None], stage_count)
        rows = stage_count * self._entry_rows + row_stages
        columns = stage_count * self._entry_columns + column_stages
        return BandStructure(rows.ravel(), columns.ravel(), self._size * stage_count)
