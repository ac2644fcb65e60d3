"""A fit refines for its outputs and spends few solves, and still has the posterior that quadrature gives."""

import numpy as np
import pytest
from helpers import assert_moments_match, build_problem, compute_moments
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import probpde
from probpde.inference.forward.forward_model import has_failed, is_solved
from probpde.inference.forward.parameter_space import compute_parameter_values
from probpde.inference.optimisation.mirror_modes import find_mirror_starts
from probpde.inference.optimisation.parameter_modes import maximise_density
from probpde.inference.refinement.coarse_solvers import create_coarse_forward
from probpde.inference.refinement.error_budget import create_plug_in_target
from probpde.inference.sampling.multiquadric import MultiquadricRegression
from probpde.inference.sampling.polynomials import PolynomialRegression, sum_errors
from probpde.numerics.arrays import compute_rms
from probpde.numerics.step_budget import count_steps
from probpde.parallel.progress import ignore_progress

TIMES = np.linspace(0.1, 2, 12)


def create_forward(problem):
    return create_coarse_forward(problem._inverse_problem, ignore_progress)[0]


def build_decay_problem(measured):
    """A uniform field with Michaelis-Menten decay, which needs time stepping."""
    return build_problem(
        "u_t = 0.1*u_xx - V*u/(K + u)",
        {"t = 0": "u = 1", "boundary": "u_x = 0"},
        domain={"x": [0, 1], "t": [0, 2]},
        parameters={"V": "LogUniform(0.05, 50)", "K": "LogUniform(0.01, 10)"},
        data=[{"file": {"t": TIMES, "u": measured}, "at": {"x": 0.5}, "noise": 0.003, "correlation": "none"}],
    )


def compute_decay(max_rate, saturation):
    return saturation * special.wrightomega((1 - max_rate * TIMES) / saturation - np.log(saturation))


@pytest.mark.parametrize("true_rate", [15.0, 19.0])
def test_tiny_prediction_has_relative_accuracy(true_rate):
    """At the larger rate it is below the global engine's rounding error."""
    x = np.linspace(0.0125, 0.125, 10)
    rates = np.geomspace(10, 30, 4001)
    predicted = np.cosh(rates[:, None] * (1 - x)) / np.cosh(rates[:, None])
    measured = np.cosh(true_rate * (1 - x)) / np.cosh(true_rate)
    problem = build_problem(
        "u_xx = m^2*u",
        {"x = 0": "u = 1", "x = 1": "u_x = 0"},
        parameters={"m": "LogUniform(1, 60)"},
        data=[{"file": {"x": x, "u": measured}, "noise": 0.02}],
        predict={"leak": {"observe": "u", "at": {"x": 1}}},
    )
    leaks = probpde.infer(problem).draws["leak"]
    log_density = -0.5 * (((predicted - measured) / 0.02) ** 2).sum(axis=1)
    assert_moments_match(np.log(leaks), *compute_moments(-np.log(np.cosh(rates)), log_density))


def test_curved_ridge_is_sampled_on_a_surrogate():
    x = np.linspace(0.25, 1, 4)

    def compute_fin(m, h):
        return (m * np.cosh(m * (1 - x)) + h * np.sinh(m * (1 - x))) / (m * np.cosh(m) + h * np.sinh(m))

    measured = compute_fin(1.2, 1.2)
    problem = build_problem(
        "u_xx = m^2*u",
        {"x = 0": "u = 1", "x = 1": "-u_x = h*u"},
        parameters={"m": "LogUniform(0.01, 10)", "h": "LogUniform(0.01, 100)"},
        data=[{"file": {"x": x, "u": measured}, "noise": 0.02}],
    )
    posterior = probpde.infer(problem)
    m, h = np.meshgrid(np.geomspace(0.01, 10, 600), np.geomspace(0.01, 100, 600))
    log_density = -0.5 * (((compute_fin(m[..., None], h[..., None]) - measured) / 0.02) ** 2).sum(axis=-1)
    assert_moments_match(posterior.draws["m"], *compute_moments(m, log_density))
    assert_moments_match(posterior.draws["h"], *compute_moments(h, log_density))
    assert posterior._inference.solve_count < 600


def test_fit_with_time_stepping_takes_under_120_solves():
    measured = compute_decay(1.0, 0.4)
    posterior = probpde.infer(build_decay_problem(measured))
    max_rate, saturation = np.meshgrid(np.geomspace(0.8, 1.25, 200), np.geomspace(0.28, 0.55, 200))
    residuals = compute_decay(max_rate[..., None], saturation[..., None]) - measured
    log_density = -0.5 * ((residuals / 0.003) ** 2).sum(axis=-1)
    assert_moments_match(posterior.draws["V"], *compute_moments(max_rate, log_density))
    assert_moments_match(posterior.draws["K"], *compute_moments(saturation, log_density))
    assert posterior._inference.solve_count < 120


def test_step_limit_fails_a_solve_only_for_the_limited_model():
    forward = create_forward(build_decay_problem(compute_decay(1.0, 0.4)))
    with count_steps() as counter:
        forward.evaluate_outputs({"V": 1.0, "K": 0.4})
    z = np.array([[0.3, -0.2]])
    assert has_failed(forward.with_step_limit(counter.count // 10)(z)).all()
    assert "needs more than" in forward.statistics.last_failure
    assert is_solved(forward(z)).all()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("c*a*(exp(-a*x) - exp(-b*x))/(b - a)", {"a": 1, "b": 6, "c": 2}),
        ("c + a^2*x + b^3*x^2", {"a": -6, "b": 1, "c": 2}),
        ("c + a*x + b*x^2", None),
    ],
    ids=["exchange", "sign", "linear"],
)
def test_mirror_starts_are_the_symmetries_of_the_outputs(source, expected):
    x = np.linspace(0.05, 0.95, 15)
    priors = dict.fromkeys("abc", "Normal(0, 5)")

    def create_model(measured):
        block = {"file": {"x": x, "u": measured}, "noise": 1e-6}
        return create_forward(build_problem(f"-u_xx = {source}", parameters=priors, data=[block]))

    forward = create_model(create_model(x).evaluate_outputs({"a": 6.0, "b": 1.0, "c": 2.0}))
    target = create_plug_in_target(forward)
    starts = find_mirror_starts(target, maximise_density(target, np.array([6.0, 1.0, 2.0]) / 5, []))
    images = [compute_parameter_values(forward.problem, start) for start in starts]
    if expected:
        assert pytest.approx(expected, abs=0.02) in images
    else:
        assert not images


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 3))
def test_leave_one_out_error_of_polynomial_matches_refits(seed, variable_count):
    generator = np.random.default_rng(seed)
    points = generator.standard_normal((25, variable_count))
    targets = generator.standard_normal((25, 2))
    weights = generator.uniform(0.2, 1, 25)
    errors = []
    for is_training in ~np.eye(25, dtype=bool):
        regression = PolynomialRegression(points[is_training], targets[is_training], weights[is_training], 2)
        fitted = regression.evaluate_basis(points[~is_training]) @ regression.fit_coefficients(targets[is_training])
        errors.append(targets[~is_training] - fitted)
    expected = sum_errors(np.vstack(errors), weights)
    assert PolynomialRegression(points, targets, weights, 2).error == pytest.approx(expected)


@pytest.mark.parametrize("is_whitened", [False, True])
def test_kernel_regression_fits_saturating_outputs_that_a_polynomial_cannot(is_whitened):
    def compute_outputs(points):
        return np.column_stack([np.tanh(2 * points[:, 0] + points[:, 1] / 1e3), special.expit(points[:, 1] / 300)])

    generator = np.random.default_rng(0)
    points, test_points = (
        generator.uniform(-1, 1, (count, 2)) * [size, 1e3 * size] for count, size in ((120, 2), (200, 1.5))
    )
    targets = compute_outputs(points)
    weights = np.ones(len(points))
    regression = MultiquadricRegression(points, targets, weights, is_whitened=is_whitened)
    fitted = regression.evaluate_basis(test_points) @ regression.fit_coefficients(targets)
    assert compute_rms(fitted - compute_outputs(test_points)) < 0.01
    assert regression.error < PolynomialRegression(points, targets, weights, 5).error / 5


def test_ridge_is_followed_into_a_plateau():
    """The measurements end before the growth saturates, so a few per cent of the mass has a far larger capacity."""
    times = np.linspace(0.5, 6, 12)

    def compute_growth(rate, capacity):
        return capacity / (1 + (capacity / 0.05 - 1) * np.exp(-rate * times))

    measured = compute_growth(0.7, 5.0)
    problem = build_problem(
        "u_t = 0.1*u_xx + r*u*(1 - u/K)",
        {"t = 0": "u = 0.05", "boundary": "u_x = 0"},
        domain={"x": [0, 1], "t": [0, 6]},
        parameters={"r": "LogUniform(0.05, 20)", "K": "LogUniform(0.1, 100)"},
        data=[{"file": {"t": times, "u": measured}, "at": {"x": 0.5}, "noise": 0.08, "correlation": "none"}],
    )
    rate, capacity = np.meshgrid(np.geomspace(0.5, 1, 300), np.geomspace(1.5, 100, 300))
    log_density = -0.5 * (((compute_growth(rate[..., None], capacity[..., None]) - measured) / 0.08) ** 2).sum(axis=-1)
    expected = compute_moments(capacity > 20, log_density)[0]
    assert expected > 0.02
    assert np.mean(probpde.infer(problem).draws["K"] > 20) == pytest.approx(expected, rel=0.35)


def test_late_growth_does_not_hide_early_measurements():
    times = np.linspace(0.02, 0.2, 10)
    problem = build_problem(
        "u_t = u_xx + r*u",
        {"t = 0": "u = 1 + cos(pi*x)/2", "boundary": "u_x = 0"},
        domain={"x": [0, 1], "t": [0, 1]},
        parameters={"r": "Uniform(15, 30)"},
        data=[{"file": {"t": times, "u": np.exp(24 * times)}, "at": {"x": 0.5}, "noise": 0.2}],
        predict={"final": {"observe": "u", "at": {"x": 0.5, "t": 1}}},
    )
    sd = 0.2 / np.linalg.norm(times * np.exp(24 * times))
    assert_moments_match(np.log(probpde.infer(problem).draws["final"]), 24, sd)
