"""Repeated assembly at one set of parameter values, into vectors and into matrices of one sparsity pattern."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from probpde.linalg.orderings import find_band_ordering
from probpde.model.formulas.evaluation import Inputs
from probpde.model.formulas.expressions import TIME
from probpde.numerics.arrays import Floats, Indices
from probpde.solvers.galerkin import assembly
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.integrals import Integral, Key, Operator
from probpde.solvers.galerkin.quadrature import Quadrature

# On a facet, the shape functions of the cell's other entities vanish only to rounding. Entries below this fraction of
# the largest in their cell are zero, so that a row has a mass entry only if it has a time derivative.
_MIN_FACET_ENTRY_FRACTION = 1e-13


class SparsityPattern:
    """The entries between all basis functions that share a cell, for each pair of variables that are coupled.

    Attributes:
        matrix: Its stored entries are the pattern, with sorted indices.
    """

    def __init__(self, discretisation: Discretisation) -> None:
        weak_form = discretisation.weak_form
        size = discretisation.size
        cell_count = len(discretisation.mesh.cells)
        cell_unknowns = [np.full((cell_count, 1), start) for start in discretisation.starts[:-1]]
        for field, space in enumerate(discretisation.spaces):
            cell_unknowns[field] = cell_unknowns[field] + space.cell_dofs
        keys = [key for integral in [*weak_form.stiffness, *weak_form.mass] for key in integral.coefficients]
        pairs = {(test.variable, trial.variable) for test, trial in keys if trial}
        pairs |= {(second, first) for first, second in pairs} | {(index, index) for index in range(len(cell_unknowns))}
        entry_keys = {
            (test, trial): cell_unknowns[test][:, :, None] * size + cell_unknowns[trial][:, None]
            for test, trial in sorted(pairs)
        }
        all_keys = np.concatenate([block.ravel() for block in entry_keys.values()])
        unique_keys, indices = np.unique(all_keys, return_inverse=True)
        blocks = np.split(indices, np.cumsum([block.size for block in entry_keys.values()])[:-1])
        self._entry_indices = {
            pair: block.reshape(entry_keys[pair].shape) for pair, block in zip(entry_keys, blocks, strict=True)
        }
        row_starts = np.searchsorted(unique_keys, size * np.arange(size + 1)).astype(np.int32)
        arrays = np.ones(len(unique_keys)), (unique_keys % size).astype(np.int32), row_starts
        self.matrix = scipy.sparse.csr_array(arrays, shape=(size, size))

    @cached_property
    def band_ordering(self) -> tuple[Indices, Indices]:
        return find_band_ordering(self.matrix)

    def add_cell_matrices(self, entries: Floats, variables: tuple[int, int], cells: Indices, matrices: Floats) -> None:
        """Add to `entries` the `matrices` of `cells`, between a test and a trial variable."""
        np.add.at(entries, self._entry_indices[variables][cells].ravel(), matrices.ravel())


class _Basis(NamedTuple):
    unknowns: Indices
    table: Floats


class _Batch:
    """One integral on one quadrature, with all that does not depend on the time or the state precomputed."""

    def __init__(
        self, discretisation: Discretisation, integral: Integral, quadrature: Quadrature, inputs: Inputs
    ) -> None:
        formula = integral.formula
        slots = discretisation.weak_form.unknowns
        names = sorted(formula.names & slots.keys())
        self.quadrature = quadrature
        self._keys = list(integral.coefficients)
        self._slots = [slots[name] for name in names]
        self._kind_counts: dict[tuple[int, bool], int] = defaultdict(lambda: 1)
        for slot, is_rate in self._slots:
            count = 1 + discretisation.mesh.dimension * (slot.kind > 0)
            self._kind_counts[slot.variable, is_rate] = max(self._kind_counts[slot.variable, is_rate], count)
        variables = {slot.variable for key in self._keys for slot in key if slot}
        variables.update(variable for variable, _ in self._kind_counts)
        self.bases = {variable: _Basis(*discretisation.get_basis(variable, quadrature)) for variable in variables}
        fixed_inputs = {**inputs, **discretisation.bind_geometry(formula.names, quadrature)}
        self._evaluate_formula: Callable[..., list[Any]] = formula.bind_inputs(fixed_inputs, [TIME, *names])

    def evaluate_coefficients(self, time: float, state: Floats, rate: Floats) -> Iterator[tuple[Key, Any]]:
        """Yield each coefficient as an array that broadcasts to (cells, points)."""
        kinds = {}
        for (variable, is_rate), kind_count in self._kind_counts.items():
            unknowns, table = self.bases[variable]
            coefficients = (rate if is_rate else state).take(unknowns)
            kinds[variable, is_rate] = assembly.interpolate_coefficients(
                self.quadrature, table, coefficients, kind_count
            )
        arguments = [kinds[slot.variable, is_rate][..., slot.kind] for slot, is_rate in self._slots]
        return zip(self._keys, self._evaluate_formula(time, *arguments), strict=True)


class BoundOperator:
    """An operator with its parameters fixed. Unlike a `Discretisation`, it raises no error for a NaN."""

    def __init__(self, discretisation: Discretisation, operator: Operator, inputs: Inputs) -> None:
        self._batches = [
            _Batch(discretisation, integral, quadrature, inputs)
            for integral in operator
            for quadrature in discretisation.get_quadratures(integral.region, inputs)
        ]

    def add_to_vector(self, vector: Floats, time: float, state: Floats, rate: Floats) -> None:
        for batch in self._batches:
            by_variable: dict[int, dict[int, Any]] = defaultdict(dict)
            for (test, _), coefficient in batch.evaluate_coefficients(time, state, rate):
                by_variable[test.variable][test.kind] = coefficient
            for variable, by_kind in by_variable.items():
                unknowns, table = batch.bases[variable]
                cell_vectors = assembly.compute_cell_vectors(batch.quadrature, table, by_kind)
                vector += np.bincount(unknowns.ravel(), cell_vectors.ravel(), len(vector))

    def add_to_matrix(
        self, entries: Floats, pattern: SparsityPattern, time: float, state: Floats, rate: Floats
    ) -> None:
        """Add the matrix to its stored `entries` on `pattern`.

        A coefficient counts as zero where it is not finite, as the derivative of max(u, 0)^0.5 is for u < 0. An
        iteration needs only an approximate Jacobian, and a residual that is not finite is still reported.
        """
        for batch in self._batches:
            quadrature = batch.quadrature
            for variables, by_kinds in _group_by_variables(batch.evaluate_coefficients(time, state, rate)).items():
                test_table, trial_table = (batch.bases[variable].table for variable in variables)
                rows, matrices = assembly.compute_cell_matrices(quadrature, test_table, trial_table, by_kinds)
                if quadrature.facets is not None:
                    magnitudes = np.abs(matrices)
                    matrices[magnitudes < _MIN_FACET_ENTRY_FRACTION * magnitudes.max(axis=(1, 2), keepdims=True)] = 0
                pattern.add_cell_matrices(entries, variables, quadrature.cells[rows], matrices)


def _group_by_variables(
    coefficients: Iterator[tuple[Key, Any]],
) -> Mapping[tuple[int, int], dict[tuple[int, int], Any]]:
    groups: dict[tuple[int, int], dict[tuple[int, int], Any]] = defaultdict(dict)
    for (test, trial), coefficient in coefficients:
        assert trial is not None
        groups[test.variable, trial.variable][test.kind, trial.kind] = np.where(
            np.isfinite(coefficient), coefficient, 0
        )
    return groups
