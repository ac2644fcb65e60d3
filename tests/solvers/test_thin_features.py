"""Singular ends, barriers, thin layers and dead cores in steady problems, against closed forms."""

import numpy as np
import pytest
from helpers import assert_error_within_sd, assert_moments_match, build_problem, compute_moments
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, special

import probpde

X = (np.arange(101) + 0.5) / 101
ZERO_TO_ONE = {"x = 0": "u = 0", "x = 1": "u = 1"}
SLAB = {"x = 0": "u_x = 0", "x = 1": "u = 1"}


@settings(max_examples=6)
@given(st.floats(0.1, 0.9), st.sampled_from([0.0, -3.0, 7.0]), st.floats(-4, 4))
def test_power_law_is_resolved_at_any_origin_and_scale(power, origin, log_length):
    length = 10**log_length
    lower = origin * length
    equation = f"diff((x - {lower!r})^{1 - power!r}*u_x, x) = 0"
    conditions = {f"x = {lower!r}": "u = 2", "boundary": "u = 5"}
    solution = probpde.solve(build_problem(equation, conditions, {"x": [lower, lower + length]}))
    assert_error_within_sd(solution, lower + length * X, 2 + 3 * X**power)
    assert solution.mean([lower]) == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(
    ("equation", "conditions", "expected"),
    [
        ("diff((x*(1 - x))^0.7*u_x, x) = 0", ZERO_TO_ONE, special.betainc(0.3, 0.3, X)),
        ("x*u_xx + 0.85*u_x = 0", ZERO_TO_ONE, X**0.15),
        ("diff(x^2*u_x, x) = 0.11*u", SLAB, X**0.1),
        ("u_xx = 0.11*x^-0.9", SLAB, X**1.1),
        ("diff((x + 1e-9)*u_x, x) = 0", ZERO_TO_ONE, np.log1p(X / 1e-9) / np.log1p(1e9)),
        ("1e-8*u_xx - u_x = -1", "u = 0", X),
        (
            "diff(sqrt(abs(x - 0.4))*u_x, x) = 0",
            ZERO_TO_ONE,
            (np.sign(X - 0.4) * np.sqrt(abs(X - 0.4)) + 0.4**0.5) / (0.4**0.5 + 0.6**0.5),
        ),
        ("diff(u^3*u_x, x) = 0", ZERO_TO_ONE, X**0.25),
    ],
    ids=["both ends", "expanded", "fin", "source", "log law", "outflow layer", "interior", "nonlinear"],
)
def test_singularity_or_layer_is_resolved(equation, conditions, expected):
    solution = probpde.solve(build_problem(equation, conditions))
    assert solution.engine == "galerkin"
    assert_error_within_sd(solution, X, expected)


def test_singularity_beyond_floating_point_is_unresolved_within_its_sd():
    solution = probpde.solve(build_problem("(1 - x)*u_xx - 0.8*u_x = 0", ZERO_TO_ONE), strict=False)
    assert not solution.verified
    assert np.all(np.abs(solution.mean(X) - 1 + (1 - X) ** 0.2) < 3 * solution.sd(X))


def test_ice_sheet_is_found_from_a_guess_that_meets_its_margin():
    conditions = {"x = 0": "u_x = 0", "x = 1": "u = 0"}
    options = {"guess": {"u": "0.6*(1 - x^2)"}, "solver": {"branches": "first"}}
    solution = probpde.solve(build_problem("diff(u^5*u_x^3, x) = -1", conditions, **options))
    assert_error_within_sd(solution, X, (2 - 2 * X ** (4 / 3)) ** (3 / 8))


def test_flux_at_a_singular_end_is_refused_and_not_taken_as_zero():
    data = {"file": {"x": X[::10], "u": np.sqrt(X[::10])}, "noise": 0.01}
    definition = build_problem(
        "diff(sqrt(x)*u_x, x) = 0",
        {"x = 0": "u = 0", "x = 1": "u = a"},
        parameters={"a": "Normal(1, 1)"},
        data=[data],
        predict={"flux": {"observe": "sqrt(x)*u_x", "at": {"x": 0}}},
    )
    with pytest.raises(probpde.UnresolvedError, match=r"singular at x = 0.*just inside"):
        probpde.infer(definition)


@pytest.mark.parametrize("observe", ["integral(u)", "integral(u, x, 0, 1)"])
def test_integral_counts_a_layer_between_the_uniform_quadrature_points(observe):
    definition = build_problem(
        "1e-10*u_xx = u",
        {"x = 0": "u = a", "x = 1": "u = 0"},
        parameters={"a": "Normal(1, 1)"},
        data=[{"file": {"x": [0.0], "u": [2.0]}, "noise": 0.01}],
        predict={"mass": {"observe": observe}},
    )
    assert probpde.infer(definition).draws["mass"].mean() == pytest.approx(2e-5, rel=2e-3)


def compute_dead_core(x, order, rate):
    """Return the solution of u_xx = rate·u^order with u(1) = 1, if it is exhausted before x = 0."""
    power = 2 / (1 - order)
    depth = np.sqrt(power * (power - 1) / rate)
    return np.maximum(1 - (1 - x) / depth, 0) ** power


@pytest.mark.parametrize(
    ("reaction", "order", "rate"),
    [
        ("max(u, 0)^0.3", 0.3, 40),
        ("sqrt(u)", 0.5, 30_000),
        ("where(u > 0, 1, 0)", 0, 22),
        ("u/(1e-7 + u)", 0, 22),
    ],
)
def test_dead_core_matches_closed_form(reaction, order, rate):
    solution = probpde.solve(build_problem(f"u_xx = {rate}*{reaction}", SLAB))
    assert len(solution.branches) == 1
    assert_error_within_sd(solution, X, compute_dead_core(X, order, rate), reference_error=1e-5)


@pytest.mark.parametrize(("sink", "outflux"), [(0.1, 0), (0, 0.02)])
def test_clipped_reaction_lets_a_sink_make_the_solution_negative(sink, outflux):
    def integrate_from(start):
        def compute_rates(x, state):
            return [state[1], 60 * np.sqrt(max(state[0], 0)) + sink]

        return integrate.solve_ivp(compute_rates, [0, 1], [start, outflux], rtol=1e-8, atol=1e-10, dense_output=True)

    expected = integrate_from(optimize.brentq(lambda start: integrate_from(start).y[0, -1] - 1, -1, 0.1)).sol(X)[0]
    conditions = {"x = 0": f"u_x = {outflux}", "x = 1": "u = 1"}
    solution = probpde.solve(build_problem(f"u_xx = 60*sqrt(max(u, 0)) + {sink}", conditions))
    assert expected[0] < -0.01
    assert_error_within_sd(solution, X, expected, reference_error=1e-5)


def test_root_of_a_negative_solution_is_not_verified():
    with pytest.raises(probpde.UnresolvedError, match="passes zero"):
        probpde.solve(build_problem("u_xx = 60*sqrt(u) + 0.1", SLAB))


def test_rate_constant_of_a_dead_core_is_inferred():
    x = np.linspace(0.05, 0.98, 20)
    measured = compute_dead_core(x, 0.5, 60) + np.random.default_rng(0).normal(0, 0.005, len(x))
    definition = build_problem(
        "u_xx = k*sqrt(max(u, 0))",
        SLAB,
        parameters={"k": "Uniform(20, 100)"},
        data=[{"file": {"x": x, "u": measured}, "noise": 0.005}],
        solver={"branches": "first"},
    )
    rates = np.linspace(50, 70, 401)
    misfits = (compute_dead_core(x, 0.5, rates[:, None]) - measured) / 0.005
    draws = probpde.infer(definition).draws["k"]
    assert_moments_match(draws, *compute_moments(rates, -(misfits**2).sum(axis=1) / 2))
