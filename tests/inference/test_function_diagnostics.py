"""The diagnostics of a fit apply with an unknown function as they do without one."""

import numpy as np
import pytest
from helpers import build_problem, get_warning_codes

import probpde

X = np.linspace(0.06, 0.94, 12)
SOURCE_PRIOR = "GaussianField(x, mean=1, sd=0.3, length=0.3)"


def infer_source(measurements, right_value, priors, x=X, noise=0.02, **overrides):
    """Fit -u'' = q with u(0) = 0 and u(1) = `right_value`."""
    content = build_problem(
        "-u_xx = q",
        {"x = 0": "u = 0", "x = 1": f"u = {right_value}"},
        parameters={**priors, "q": SOURCE_PRIOR},
        data=[{"file": {"x": x, "u": measurements}, "noise": noise, "correlation": "none"}],
        **{"sampler": {"draws": 400}, **overrides},
    )
    return probpde.infer(content)


def simulate_measurements(right_value, x=X, noise=0.02):
    return x * (1 - x) / 2 + right_value * x + np.random.default_rng(0).normal(0, noise, len(x))


def test_fit_with_function_has_no_warning_for_correct_model():
    assert not infer_source(simulate_measurements(2), "b", {"b": "Uniform(0, 4)"}).warnings


def test_prior_edge_is_reported_with_function():
    posterior = infer_source(simulate_measurements(2), "b", {"b": "Uniform(2.04, 4)"})
    assert any(warning.code == "prior-edge" and "lower edge" in warning.message for warning in posterior.warnings)


def test_unidentifiable_parameters_are_reported_with_function():
    posterior = infer_source(simulate_measurements(2), "a + b", {"a": "Normal(1, 1)", "b": "Normal(1, 1)"})
    assert get_warning_codes(posterior) == {"unidentifiable"}
    total = posterior._inference.combinations["b + a"]
    assert total.mean() == pytest.approx(2, abs=3 * total.std())
    assert total.std() < 0.05


def test_outlier_is_down_weighted_with_function():
    measurements = simulate_measurements(2) + 0.4 * (np.arange(len(X)) == 5)
    posterior = infer_source(measurements, "b", {"b": "Normal(2, 1)"})
    assert [row["index"] for row in posterior.error_model[0]["down_weighted"]] == [5]
    assert not posterior.warnings


def test_plug_in_likelihood_is_reported_with_function():
    measurements = simulate_measurements(2, noise=1e-5)
    overrides = {"solver": {"points": 8}, "sampler": {"draws": 400, "likelihood": "plug-in"}}
    assert "plug-in" in get_warning_codes(infer_source(measurements, "2", {}, noise=1e-5, **overrides))


def test_disagreeing_blocks_get_separate_estimates_with_function():
    blocks = [
        {"file": {"x": x, "u": simulate_measurements(value, x)}, "noise": 0.02, "correlation": "none"}
        for value, x in ((2.0, X), (2.3, X + 0.01))
    ]
    content = build_problem(
        "-u_xx = q",
        {"x = 0": "u = 0", "x = 1": "u = b"},
        parameters={"b": "Normal(2, 1)", "q": SOURCE_PRIOR},
        data=blocks,
        sampler={"draws": 400},
    )
    posterior = probpde.infer(content)
    assert "poor-fit" in get_warning_codes(posterior)
    estimates = [block_estimates["b"] for block_estimates in posterior._inference.disagreement.estimates.values()]
    for (value, sd), expected in zip(estimates, (2.0, 2.3), strict=True):
        assert value == pytest.approx(expected, abs=3 * sd)
        assert sd < 0.03
