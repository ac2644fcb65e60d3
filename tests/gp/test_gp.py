"""Kernels, Gram matrices and conditioning, against closed forms."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.special
import sympy
from hypothesis import given
from hypothesis import strategies as st

from probpde.gp.conditioning import Conditioner
from probpde.gp.gram import build_gram_matrix, build_lower_gram_matrix, compute_gram_diagonal, multiply_gram_matrix
from probpde.gp.kernels import Matern, SquaredExponential
from probpde.numerics.functionals import Functionals, Term

R = sympy.Symbol("r", positive=True)
KERNEL_FORMULAS = {
    SquaredExponential(): sympy.exp(-(R**2) / 2),
    Matern(2): (1 + sympy.sqrt(5) * R + 5 * R**2 / 3) * sympy.exp(-sympy.sqrt(5) * R),
    Matern(3): (1 + sympy.sqrt(7) * R + 14 * R**2 / 5 + 7 * sympy.sqrt(7) * R**3 / 15) * sympy.exp(-sympy.sqrt(7) * R),
    Matern(4): (1 + 3 * R + 27 * R**2 / 7 + 18 * R**3 / 7 + 27 * R**4 / 35) * sympy.exp(-3 * R),
}


def draw_functionals(generator, count, orders, fields=(0,)):
    terms = tuple(Term(field, term_orders) for field in fields for term_orders in orders)
    return Functionals(
        generator.normal(size=(count, len(orders[0]))), terms, generator.normal(size=(count, len(terms)))
    )


@pytest.mark.parametrize("kernel", KERNEL_FORMULAS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize(
    "orders", [[(0,), (1,), (2,)], [(0, 0), (1, 1), (2, 0), (0, 1)], [(1, 0, 1), (0, 0, 1)]], ids=len
)
def test_gram_matrix_matches_sympy(kernel, orders):
    generator = np.random.default_rng(0)
    left = draw_functionals(generator, 3, orders)
    right = draw_functionals(generator, 4, orders)
    xs = sympy.symbols(f"x:{len(orders[0])}")
    ys = sympy.symbols(f"y:{len(orders[0])}")
    formula = KERNEL_FORMULAS[kernel].subs(R, sympy.sqrt(sum((x - y) ** 2 for x, y in zip(xs, ys, strict=True))))
    expected = np.zeros((3, 4))
    for (i, first), (j, second) in itertools.product(enumerate(orders), repeat=2):
        derivative = formula
        for symbol, order in zip(xs + ys, first + second, strict=True):
            derivative = sympy.diff(derivative, symbol, order, simplify=False)
        values = sympy.lambdify(xs + ys, derivative, cse=True)(*left.points.T[:, :, None], *right.points.T[:, None])
        expected += np.outer(left.weights[:, i], right.weights[:, j]) * values
    np.testing.assert_allclose(build_gram_matrix(kernel, left, right), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("kernel", [Matern(4), SquaredExponential()], ids=lambda kernel: kernel.name)
def test_eighth_derivative_is_accurate_near_zero_distance(kernel):
    eighth_derivative = sympy.lambdify(R, sympy.diff(KERNEL_FORMULAS[kernel], R, 8), "mpmath")
    distances = np.array([0, 1e-13, 1e-7, 1e-3, 0.5])
    left = Functionals.from_term(Term(0, (4,)), distances[:, None])
    right = Functionals.from_term(Term(0, (4,)), np.zeros((1, 1)))
    matrix = build_gram_matrix(kernel, left, right)
    np.testing.assert_allclose(matrix[:, 0], [float(eighth_derivative(mpmath.mpf(r))) for r in distances], rtol=1e-9)


@given(st.integers(1, 9), st.floats(0.01, 5))
def test_matern_kernel_matches_bessel_formula(degree, distance):
    nu = degree + 0.5
    z = np.sqrt(2 * nu) * distance
    expected = 2 ** (1 - nu) / scipy.special.gamma(nu) * z**nu * scipy.special.kv(nu, z)
    assert Matern(degree).evaluate_family(np.array(distance**2), 0)[0] == pytest.approx(expected, rel=1e-11)


def test_gram_routines_match_single_entries():
    generator = np.random.default_rng(1)
    rows = draw_functionals(generator, 330, [(0, 0), (2, 0), (0, 1)], fields=(0, 1))
    rows.weights[:120, 1:] = 0
    kernel = Matern(3)
    vector = generator.normal(size=330)
    full_matrix = build_gram_matrix(kernel, rows, rows)
    for i, j in generator.integers(330, size=(30, 2)):
        assert full_matrix[i, j] == pytest.approx(
            build_gram_matrix(kernel, rows[i : i + 1], rows[j : j + 1])[0, 0], abs=1e-12
        )
    np.testing.assert_allclose(np.tril(build_lower_gram_matrix(kernel, rows)), np.tril(full_matrix), atol=1e-12)
    np.testing.assert_allclose(compute_gram_diagonal(kernel, rows), np.diagonal(full_matrix), atol=1e-12)
    np.testing.assert_allclose(multiply_gram_matrix(kernel, rows, rows, vector), full_matrix @ vector, atol=1e-10)
    assert np.linalg.eigvalsh(full_matrix).min() > -1e-10
    batch = Functionals(rows.points.reshape(33, 10, 2), rows.terms, rows.weights.reshape(33, 10, -1))
    np.testing.assert_allclose(build_gram_matrix(kernel, batch, batch)[20], full_matrix[200:210, 200:210], atol=1e-12)


def test_flat_constant_prior_is_limit_of_wide_gaussian_prior():
    generator = np.random.default_rng(2)
    observed, targets = (draw_functionals(generator, count, [(0, 0), (1, 0)]) for count in (12, 5))
    values = generator.normal(size=12)
    kernel = Matern(2)

    def compute_prior_covariance(left, right):
        return build_gram_matrix(kernel, left, right) + 1e7 * np.outer(left.weights[:, 0], right.weights[:, 0])

    gain = np.linalg.solve(compute_prior_covariance(observed, observed), compute_prior_covariance(observed, targets)).T
    conditioner = Conditioner(kernel, observed, 1)
    covariance = compute_prior_covariance(targets, targets) - gain @ compute_prior_covariance(observed, targets)
    np.testing.assert_allclose(conditioner.compute_mean(values)(targets), gain @ values, atol=1e-5)
    np.testing.assert_allclose(conditioner.compute_covariance(targets, targets), covariance, atol=1e-5)
    np.testing.assert_allclose(conditioner.compute_variance(targets), np.diagonal(covariance), atol=1e-5)
