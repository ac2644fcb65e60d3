"""Noise in lookup tables, against the dense covariance of linear models."""

import numpy as np
import pytest
from helpers import assert_moments_match, build_problem
from hypothesis import given, settings
from hypothesis import strategies as st

import probpde
from probpde import InputError
from probpde.model.building.table_variants import add_table_noise
from probpde.model.formulas.table_noise import estimate_noise_sd

X = np.linspace(0.05, 0.95, 19)
NOISE = 0.002


def build_table_problem(knots, values, noise, measurements=X, equation="-u_xx = s + f(x)", block=None, **overrides):
    table = {"file": {"x": knots, "f": values, "sd": 0.1 + knots}, "argument": "x", "value": "f", "noise": noise}
    data = {"file": {"x": X, "u": measurements}, "noise": NOISE, "correlation": "none", "distribution": "normal"}
    return build_problem(
        equation, parameters={"s": "Normal(0, 10)"}, tables={"f": table}, data=data | (block or {}), **overrides
    )


def compute_sensitivities(points, knots):
    """Return the solution of −u'' = f at `points` for a unit value in each row of the table f."""
    y = (np.arange(4000) + 0.5) / 4000
    green = np.minimum.outer(points, y) * (1 - np.maximum.outer(points, y))
    return green @ np.column_stack([np.interp(y, knots, row) for row in np.eye(len(knots))]) / len(y)


def solve_regression(shape, residuals, covariance):
    """Return the mean and the sd of s."""
    weights = np.linalg.solve(covariance, shape)
    variance = 1 / (weights @ shape + 0.01)
    return variance * weights @ residuals, np.sqrt(variance)


@pytest.mark.parametrize(("row_count", "noise"), [(6, "sd/5"), (120, 0.3)])
def test_source_table_noise_matches_dense_covariance(row_count, noise):
    generator = np.random.default_rng(0)
    knots = np.linspace(0, 1, row_count)
    sd = (0.1 + knots) / 5 if isinstance(noise, str) else np.full(row_count, noise)
    points = np.r_[X, 0.33]
    sensitivities = compute_sensitivities(points, knots)
    shape = points * (1 - points) / 2
    measurements = generator.normal(2 * shape + sensitivities @ knots, NOISE)[:-1]
    values = generator.normal(knots, sd)
    predict = {"inner": {"observe": "u", "at": {"x": 0.33}}}
    posterior = probpde.infer(build_table_problem(knots, values, noise, measurements, predict=predict))

    outputs = sensitivities @ values
    covariance = sensitivities * sd**2 @ sensitivities.T
    noise_covariance = NOISE**2 * np.eye(len(X))
    residuals = measurements - outputs[:-1]
    expected = solve_regression(shape[:-1], residuals, covariance[:-1, :-1] + noise_covariance)
    assert_moments_match(posterior.draws["s"], *expected)
    covariance += 100 * np.outer(shape, shape)
    gain = np.linalg.solve(covariance[:-1, :-1] + noise_covariance, covariance[:-1, -1])
    expected = outputs[-1] + gain @ residuals, np.sqrt(covariance[-1, -1] - gain @ covariance[:-1, -1])
    assert_moments_match(posterior.draws["inner"], *expected)
    exact_fit = posterior._inference.independent_noise_result
    assert_moments_match(exact_fit.parameters["s"], *solve_regression(shape[:-1], residuals, noise_covariance))
    assert not posterior.warnings


@pytest.mark.parametrize("block", [{"observe": "u + f(x)", "value": "u"}, {"value": "u - f(x)"}])
def test_table_noise_in_a_data_block_adds_to_the_measurement_noise(block):
    shape = X * (1 - X) / 2
    problem = build_table_problem(X, 0 * X, 0.05, 2 * shape, "-u_xx = s", block)
    expected = solve_regression(shape, 2 * shape, (NOISE**2 + 0.05**2) * np.eye(len(X)))
    assert_moments_match(probpde.infer(problem).draws["s"], *expected)


def test_gain_on_a_long_noisy_table_is_not_attenuated():
    generator = np.random.default_rng(1)
    x = np.linspace(0, 1, 600)
    signal = np.sin(40 * x)
    table = {"file": {"x": x, "f": generator.normal(signal, 0.25)}, "argument": "x", "value": "f"}
    data = {"file": {"x": x, "u": generator.normal(2 * signal, 0.5)}, "observe": "u + s*f(x)", "value": "u"}
    data |= {"noise": 0.5, "correlation": "none"}
    problem = build_problem("u_xx = 0", parameters={"s": "Uniform(0, 5)"}, tables={"f": table}, data=data)
    posterior = probpde.infer(problem)
    exact_draws = posterior._inference.independent_noise_result.parameters["s"]
    assert exact_draws.mean() < 2 - 6 * exact_draws.std()
    assert abs(posterior.draws["s"].mean() - 2) < 2 * posterior.draws["s"].std() < 0.1


def test_design_allows_for_table_noise():
    knots = np.linspace(0, 1, 6)
    problem = build_table_problem(knots, knots, 0.05, X * (1 - X) + (X - X**3) / 6)
    contents = probpde.design(problem, 1, at={"x": [0.42]})._summary
    points = np.r_[X, 0.42]
    sensitivities = 0.05 * compute_sensitivities(points, knots)
    covariance = sensitivities @ sensitivities.T + NOISE**2 * np.eye(len(points))
    _, expected_sd = solve_regression(points * (1 - points) / 2, points, covariance)
    assert contents["parameters"]["s"]["sd_after"] == pytest.approx(expected_sd, rel=0.03)


@settings(max_examples=30)
@given(seed=st.integers(0, 1000), sd=st.floats(0.003, 0.2), is_regular=st.booleans())
def test_noise_of_a_dense_series_is_estimated(seed, sd, is_regular):
    generator = np.random.default_rng(seed)
    times = 1e9 + np.cumsum(np.ones(1000) if is_regular else generator.uniform(0.2, 1.8, 1000))
    values = generator.normal(np.sin(times / 8) + (times > times[500]), sd)
    assert estimate_noise_sd(times, values) == pytest.approx(sd, rel=0.2)


def test_noise_of_a_smooth_short_or_scheduled_series_is_zero():
    times = np.arange(100.0)
    noise = np.random.default_rng(0).standard_normal(100)
    for values in [np.sin(times / 2), np.interp(times, [0, 30, 35, 99], [0, 0, 5, 2]), noise, (times + noise)[:12]]:
        assert estimate_noise_sd(times[: len(values)], values) == 0


def test_synthetic_tables_get_the_stated_noise():
    knots = np.linspace(0, 1, 400)
    problem = add_table_noise(build_table_problem(knots, knots, 0.3)._inverse_problem, np.random.default_rng(0))
    changes = problem.experiments[0].namespace.tables["f"].evaluate(knots) - knots
    assert changes.std() == pytest.approx(0.3, rel=0.1)
    assert not build_table_problem(knots, knots + changes, 0)._inverse_problem.noisy_tables


@pytest.mark.parametrize(
    ("noise", "message"),
    [(-1, "zero or more is needed, not -1"), ("0.5 - sd", "row 9: a standard deviation"), ("s", "must be a number")],
)
def test_invalid_table_noise_is_an_input_error(noise, message):
    with pytest.raises(InputError, match=f"tables.f: noise: .*{message}"):
        build_table_problem(X, X, noise)
