"""The numbering of the unknowns on a mesh, and the sparse map from a formula's outputs to the linear system."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.sparse

from probpde.linalg.bordered_band import BorderedBandSolver
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.caching import BoundedCache
from probpde.solvers.finite_volume.discrete_form import CELLS, NODES, POINT, DiscreteForm, Output, get_point_location
from probpde.solvers.finite_volume.stencil_algebra import LEFT, RIGHT, Unknown

type Selector = int | slice | Indices


@dataclass(frozen=True)
class Layout:
    """A state has the unknowns of the lower end, each node, the upper end and the scalars; then the storages.

    On a moving mesh, the positions of the nodes follow, so that the time steps are controlled for them too.

    Attributes:
        point_cells: The cell at each of the form's `points`.
    """

    form: DiscreteForm
    node_count: int
    point_cells: tuple[int, ...]

    @cached_property
    def selectors(self) -> dict[str, int | slice]:
        """By name, the entries of each unknown and each storage in a state."""
        form = self.form
        fields = form.pde_system.fields
        start = len(fields) * bool(form.boundaries)
        stop = start + len(fields) * self.node_count
        selectors: dict[str, int | slice] = {
            name: slice(start + index, stop, len(fields)) for index, name in enumerate(fields)
        }
        for boundary, offset in zip(form.boundaries, (0, stop), strict=False):
            selectors |= {symbol.name: offset + index for index, symbol in enumerate(boundary.unknowns)}
        selectors |= {name: stop + start + index for index, name in enumerate(form.pde_system.scalars)}
        for index, name in enumerate(form.storage_names):
            selectors[name] = slice(self.size + index * self.node_count, self.size + (index + 1) * self.node_count)
        return selectors

    @cached_property
    def size(self) -> int:
        """The number of unknowns."""
        pde_system = self.form.pde_system
        return len(pde_system.fields) * (self.node_count + len(self.form.boundaries)) + len(pde_system.scalars)

    @property
    def state_size(self) -> int:
        return self.size + (len(self.form.storage_names) + self.form.is_moving) * self.node_count

    @cached_property
    def locations(self) -> dict[str, Selector]:
        """By name, the nodes of each location."""
        locations: dict[str, Selector] = {LEFT: slice(None), RIGHT: np.roll(np.arange(self.node_count), -1)}
        if self.form.boundaries:
            locations = {LEFT: slice(None, -1), RIGHT: slice(1, None)}
        for boundary, end, neighbour in zip(self.form.boundaries, (0, -1), (1, -2), strict=False):
            locations |= {boundary.location: end, boundary.neighbour_location: neighbour}
        for index, cell in enumerate(self.point_cells):
            locations |= {get_point_location(index, LEFT): cell, get_point_location(index, RIGHT): cell + 1}
        return locations

    def get_indices(self, unknown: Unknown) -> Indices:
        """Return the index of `unknown` in a state; for a field, an array of them."""
        indices = np.arange(self.state_size)[self.selectors[unknown.name]]
        return indices[self.locations[unknown.location]] if unknown.location else indices


@dataclass(frozen=True, eq=False)
class OutputMap:
    """`matrix` maps the concatenation of some outputs, in which each has one of `slices`, to the packed system."""

    slices: list[slice]
    matrix: scipy.sparse.csr_array
    _repeated: BoundedCache[int, scipy.sparse.csr_array] = field(default_factory=lambda: BoundedCache(4))

    def repeat_matrix(self, count: int) -> scipy.sparse.csr_array:
        """Return the block-diagonal matrix for a batch. A product with several columns would need two transposes."""

        def build_matrix() -> scipy.sparse.csr_array:
            matrix = self.matrix
            offsets = np.arange(count, dtype=np.int32)[:, None]
            indices = (matrix.indices + offsets * matrix.shape[1]).ravel()
            row_starts = np.r_[np.int32(0), (matrix.indptr[1:] + offsets * matrix.nnz).ravel()]
            shape = count * matrix.shape[0], count * matrix.shape[1]
            return scipy.sparse.csr_array((np.tile(matrix.data, count), indices, row_starts), shape=shape)

        return self._repeated.get_or_compute(count, build_matrix)


class Assembly:
    """Attributes:
    band_solver: Its packed system has the Jacobian, and the negative residual.
    output_maps: For the form's `outputs`, and for its `artificial_outputs`.
    """

    def __init__(self, layout: Layout) -> None:
        form = layout.form
        self._size = layout.size
        stages = [_list_entries(layout, outputs) for outputs in (form.outputs, form.artificial_outputs)]
        rows, columns, *_ = np.hstack([entries for _, entries, _ in stages])
        self._rows, self._columns = rows[columns >= 0], columns[columns >= 0]
        # With the last node of a periodic interval in the border, the other nodes form a band.
        border_size = len(form.pde_system.scalars) + len(form.pde_system.fields) * (not form.boundaries)
        self.band_solver = BorderedBandSolver(layout.size, layout.size - border_size, self._rows, self._columns)
        self.output_maps = []
        for slices, (rows, columns, sources), signs in stages:
            targets = np.where(columns < 0, rows, self.band_solver.find_entry_indices(rows, columns))
            shape = self.band_solver.packed_size, slices[-1].stop if slices else 0
            matrix = scipy.sparse.csr_array(
                (np.where(columns < 0, -signs, signs), (targets.astype(np.int32), sources.astype(np.int32))),
                shape=shape,
            )
            self.output_maps.append(OutputMap(slices, matrix))

    @cached_property
    def pattern(self) -> tuple[scipy.sparse.csr_array, Indices]:
        """A matrix with the stored entries of the Jacobian, and the index of each in the packed system."""
        entries = np.divmod(np.unique(self._rows * self._size + self._columns), self._size)
        matrix = scipy.sparse.csr_array((np.ones(len(entries[0])), entries), shape=(self._size,) * 2)
        return matrix, self.band_solver.find_entry_indices(*entries)


def _list_entries(layout: Layout, outputs: Sequence[Output]) -> tuple[list[slice], Indices, Floats]:
    """Return where each of `outputs` is in their concatenation, and where it is added.

    Returns:
        The slices; the row, the column and the index in the concatenation of each entry, with shape (3, entries) and
        the column −1 for the residual; and the factor of each entry.
    """
    lengths = {NODES: layout.node_count, CELLS: layout.node_count - bool(layout.form.boundaries), POINT: 1}
    slices: list[slice] = []
    entries = [np.empty((3, 0), dtype=int)]
    factors = [np.empty(0)]
    for (_, support, rows), column in outputs:
        start = slices[-1].stop if slices else 0
        slices.append(slice(start, start + lengths[support]))
        sources = np.arange(start, start + lengths[support])
        columns = -1 if column is None else layout.get_indices(column)
        for row, factor in rows:
            entries.append(np.array(np.broadcast_arrays(layout.get_indices(row), columns, sources)))
            factors.append(np.full(len(sources), factor))
    return slices, np.hstack(entries), np.concatenate(factors)
