"""Linear functionals that evaluate derivatives of fields at points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from probpde.numerics.arrays import Floats, Indices


class Term(NamedTuple):
    """One partial derivative of one field: `Term(0, (2, 1))` is u_xxy."""

    field: int
    orders: tuple[int, ...]


@dataclass(frozen=True)
class Functionals:
    """Linear functionals, one per row. Pointwise row i maps u to Σ_k weights[i, k] · (terms[k] of u at points[i]).

    Attributes:
        points: Shape (..., n, dimension). Leading axes are a batch.
        terms: The derivatives that the columns of `weights` multiply.
        weights: Shape (..., n, terms).
        sums: None, or a sparse matrix of shape (rows, n). The rows are then its linear combinations of the
            pointwise rows, such as differences, integrals or test functions.
    """

    points: Floats
    terms: tuple[Term, ...]
    weights: Floats
    sums: Any = None

    @classmethod
    def from_term(cls, term: Term, points: Floats) -> Functionals:
        """Return the functionals that evaluate `term` at each point."""
        return cls(points, (term,), np.ones((*points.shape[:-1], 1)))

    @classmethod
    def from_points(cls, points: Floats, field: int = 0) -> Functionals:
        """Return the functionals that evaluate the field of index `field` at each point."""
        return cls.from_term(Term(field, (0,) * points.shape[-1]), points)

    @classmethod
    def from_blocks(cls, blocks: Sequence[Functionals]) -> Functionals:
        """Concatenate the rows of `blocks`, over the union of their terms."""
        if len(blocks) == 1:
            return blocks[0]
        terms = sorted({term for block in blocks for term in block.terms})
        points = np.concatenate([block.points for block in blocks])
        weights = np.zeros((len(points), len(terms)))
        start = 0
        for block in blocks:
            stop = start + len(block.points)
            columns = [terms.index(term) for term in block.terms]
            weights[start:stop, columns] = block.weights
            start = stop
        if all(block.sums is None for block in blocks):
            return cls(points, tuple(terms), weights)
        block_sums = [scipy.sparse.eye_array(len(block)) if block.sums is None else block.sums for block in blocks]
        return cls(points, tuple(terms), weights, scipy.sparse.block_diag(block_sums, format="csr"))

    def __len__(self) -> int:
        return int(self.points.shape[-2] if self.sums is None else self.sums.shape[0])

    def __getitem__(self, rows: slice | Indices) -> Functionals:
        if self.sums is None:
            return Functionals(self.points[..., rows, :], self.terms, self.weights[..., rows, :])
        sums = self.sums[rows]
        used_points = np.unique(sums.indices)
        return Functionals(self.points[used_points], self.terms, self.weights[used_points], sums[:, used_points])

    @property
    def pointwise(self) -> Functionals:
        """The rows before `sums` combines them."""
        return self if self.sums is None else Functionals(self.points, self.terms, self.weights)

    def apply_sums(self, pointwise_results: Any) -> Any:
        """Convert results for the `pointwise` rows, of shape (n, ...), to results of shape (rows, ...)."""
        return pointwise_results if self.sums is None else self.sums @ pointwise_results

    def combine_rows(self, matrix: Any) -> Functionals:
        """Return the linear combinations of these rows given by `matrix`, of shape (new rows, rows)."""
        sums = matrix if self.sums is None else matrix @ self.sums
        return Functionals(self.points, self.terms, self.weights, scipy.sparse.csr_array(sums))

    def find_unique_rows(self) -> tuple[Functionals, Indices]:
        """Remove duplicates from pointwise rows.

        Returns:
            The unique rows, and for each original row its index among them, with shape (n,).
            If two different rows hash to the same key, no row is removed.
        """
        rows = np.hstack([self.points, self.weights])
        # Sorting one key per row is many times faster than sorting the rows.
        keys: Any = sum(column * np.sqrt(2 + np.pi * index) for index, column in enumerate(rows.T))
        unique_keys = np.unique(keys)
        inverse: Indices = np.searchsorted(unique_keys, keys)
        representatives = np.empty(len(unique_keys), dtype=int)
        representatives[inverse] = np.arange(len(rows))
        has_duplicates = len(representatives) < len(rows)
        if has_duplicates and np.array_equal(rows[representatives].take(inverse, axis=0), rows):
            return self[representatives], inverse
        return self, np.arange(len(rows))

    def drop_unused_terms(self) -> Functionals:
        """Return the same functionals without the terms whose weight is zero in every row."""
        leading_axes = tuple(range(self.weights.ndim - 1))
        is_used = np.asarray(self.weights.any(axis=leading_axes))
        if is_used.all():
            return self
        terms = tuple(term for term, is_term_used in zip(self.terms, is_used, strict=True) if is_term_used)
        return Functionals(self.points, terms, self.weights[..., is_used], self.sums)

    def apply_to_constants(self, field_count: int) -> Floats:
        """Return each row's value if one field is 1 everywhere and the others are 0, with shape (rows, field_count)."""
        pointwise_values = np.zeros((len(self.points), field_count))
        for column, term in enumerate(self.terms):
            if not any(term.orders):
                pointwise_values[:, term.field] = self.weights[:, column]
        return self.apply_sums(pointwise_values)


Mean = Callable[[Functionals], Floats]
"""A function on the domain, represented as the map from any functionals to their values."""
