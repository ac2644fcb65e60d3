"""The batched solver for band matrices with a border, against dense elimination."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probpde.linalg.bordered_band import BorderedBandSolver


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 3), st.sampled_from([(), (1,), (3,)]), st.integers(0, 99))
def test_solution_matches_dense_elimination_in_any_units(lower_width, upper_width, border_size, batch_shape, seed):
    generator = np.random.default_rng(seed)
    band_size = 9
    size = band_size + border_size
    rows, columns = np.indices((size, size))
    is_stored = ((rows - columns <= lower_width) & (columns - rows <= upper_width)) | (np.maximum(rows, columns) >= 9)
    matrices = is_stored * generator.normal(size=(*batch_shape, size, size)) + 12 * np.eye(size)
    expected = generator.normal(size=(*batch_shape, size))
    row_units, column_units = 10 ** generator.uniform(-3, 3, (2, size))
    solver = BorderedBandSolver(size, band_size, rows[is_stored], columns[is_stored])
    packed = np.zeros((*batch_shape, solver.packed_size))
    packed[..., :size] = row_units * np.matvec(matrices, expected)
    entries = (row_units[:, None] * matrices / column_units)[..., is_stored]
    packed[..., solver.find_entry_indices(rows[is_stored], columns[is_stored])] = entries
    solution = solver.solve_packed(packed, solver.prepare_scales(column_units))
    assert solution / column_units == pytest.approx(expected, abs=1e-8)
