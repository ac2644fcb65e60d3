"""Each method of sparse LU factorisation, against dense solves."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

from probpde.errors import SolveError
from probpde.linalg import orderings, sparse_lu
from probpde.linalg.sparse_lu import Factoriser

FACTOR_TYPES = {
    "banded": sparse_lu._BandedLu,
    "symmetric": sparse_lu._RowPermutedLu,
    "superlu": scipy.sparse.linalg.SuperLU,
}


@pytest.fixture(params=FACTOR_TYPES)
def lu_method(request, monkeypatch):
    if request.param != "banded":
        monkeypatch.setattr(sparse_lu, "_MAX_SMALL_BAND_ENTRIES", 0)
        monkeypatch.setattr(sparse_lu, "_MAX_BAND_ENTRIES", 0)
    if request.param == "superlu":
        monkeypatch.setattr(sparse_lu, "MIN_PIVOT", np.inf)
    return request.param


def draw_normal(generator, shape, dtype):
    return generator.normal(size=shape) + (1j * generator.normal(size=shape) if dtype is complex else 0)


def build_permuted_stencil_matrix(seed=0, dtype=float, side=8):
    """Return asymmetric grid stencils with independently permuted rows and columns, so the diagonal is mostly zero."""
    generator = np.random.default_rng(seed)
    size = side**2
    offsets = (0, 1, -1, 2, side, -side)
    matrix = sum(np.diag(draw_normal(generator, size - abs(k), dtype) + 4 * (k == 0), k) for k in offsets)
    return matrix[generator.permutation(size)][:, generator.permutation(size)]


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("trans", ["N", "T"])
@pytest.mark.parametrize("columns", [(), (3,)])
def test_lu_solve_matches_numpy(lu_method, dtype, trans, columns):
    matrix = build_permuted_stencil_matrix(dtype=dtype)
    rhs = draw_normal(np.random.default_rng(1), (len(matrix), *columns), dtype)
    factors = Factoriser()(scipy.sparse.csr_array(matrix))
    original_rhs = rhs.copy()
    assert isinstance(factors, FACTOR_TYPES[lu_method])
    expected = np.linalg.solve(matrix if trans == "N" else matrix.T, rhs)
    np.testing.assert_allclose(factors.solve(rhs, trans), expected, atol=1e-10)
    np.testing.assert_array_equal(rhs, original_rhs)


def test_factoriser_reuses_ordering_for_different_pattern(lu_method):
    factoriser = Factoriser()
    rhs = np.arange(64.0)
    for matrix in (build_permuted_stencil_matrix(0), build_permuted_stencil_matrix(1)):
        np.testing.assert_allclose(matrix @ factoriser(scipy.sparse.csr_array(matrix)).solve(rhs), rhs, atol=1e-9)


def test_permuted_tridiagonal_matrix_is_factorised_as_banded():
    generator = np.random.default_rng(0)
    size = 20_000
    tridiagonal = scipy.sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(size, size), format="csr")
    matrix = tridiagonal[generator.permutation(size)][:, generator.permutation(size)]
    solution = generator.normal(size=size)
    factors = Factoriser()(matrix)
    assert isinstance(factors, FACTOR_TYPES["banded"])
    np.testing.assert_allclose(factors.solve(matrix @ solution), solution, atol=1e-10)


@pytest.mark.parametrize(
    "matrix",
    [[[1, 2], [2, 4]], [[1, 2], [0, 0]], [[1, 0], [2, 0]], [[1, np.nan], [0, 1]]],
    ids=["dependent", "empty row", "empty column", "nan"],
)
def test_singular_matrix_raises_without_printing(lu_method, matrix, capfd):
    with pytest.raises(SolveError, match="singular"):
        Factoriser()(scipy.sparse.csr_array(np.array(matrix, dtype=float)))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("trans", ["N", "T"])
def test_singleton_rows_are_eliminated(dtype, trans, monkeypatch):
    monkeypatch.setattr(sparse_lu, "_MIN_ENTRIES_FOR_SINGLETON_ELIMINATION", 0)
    matrix = build_permuted_stencil_matrix(dtype=dtype)
    generator = np.random.default_rng(1)
    matrix[:20] *= np.abs(matrix[:20]) == np.abs(matrix[:20]).max(axis=1, keepdims=True)
    factors = Factoriser()(scipy.sparse.csr_array(matrix))
    rhs = draw_normal(generator, (len(matrix), 3), dtype)
    assert isinstance(factors, sparse_lu._SingletonEliminatedLu)
    np.testing.assert_allclose((matrix if trans == "N" else matrix.T) @ factors.solve(rhs, trans), rhs, atol=1e-9)


def test_auction_finds_nearly_optimal_assignment_or_reports_failure():
    generator = np.random.default_rng(0)
    magnitudes = generator.uniform(0.02, 1, (200, 200)) * (
        (generator.random((200, 200)) < 0.03) | np.eye(200, dtype=bool)
    )
    assigned_rows = orderings._assign_by_auction(scipy.sparse.csr_array(magnitudes))
    benefits = np.log(magnitudes + 1e-30)
    assert sorted(assigned_rows) == list(range(200))
    optimum = benefits[scipy.optimize.linear_sum_assignment(-benefits)].mean()
    assert benefits[assigned_rows, np.arange(200)].mean() > optimum - 0.1
    assert orderings._assign_by_auction(scipy.sparse.csr_array([[1, 0, 0], [0.5, 0, 0], [0, 1, 1.0]])).min() == -1
