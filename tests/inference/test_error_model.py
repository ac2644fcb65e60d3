"""The errors that are selected from the data, against dense matrices and quadrature."""

import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from helpers import build_problem, compute_moments, get_warning_codes
from hypothesis import given, settings
from hypothesis import strategies as st

import probpde
from probpde.inference.density.correlated_noise import CorrelatedWhitening
from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.inference.error_model.description import describe_selection
from probpde.inference.error_model.layouts import Layout
from probpde.inference.error_model.regression import Regression
from probpde.inference.error_model.selection import select_errors
from probpde.inference.forward.solver_error import ErrorCovariance

SENSORS = np.linspace(0.1, 0.6, 6)
X = np.repeat(SENSORS, 30)
UNIT_SOLUTION = X * (1 - X) / 2
"""The solution of −u'' = 1 with homogeneous Dirichlet conditions."""
NOISE = 0.002
SENSOR_PATTERN = np.repeat([1.2, -0.9, 0.3, -1.4, 1.1, -0.3], 30)


def draw_noise(seed=0):
    return np.random.default_rng(seed).normal(0, NOISE, len(X))


def build_source_problem(errors, prior="Normal(0, 10)", **block):
    """Six sensors measure a steady state 30 times each."""
    data = {"file": {"x": X, "u": 2 * UNIT_SOLUTION + errors}, **block}
    return build_problem("-u_xx = s", parameters={"s": prior}, data=data, sampler={"draws": 1000})


def select_source_errors(errors, **block):
    """Return the selection for the closed-form solution, which needs no solver."""
    problem = build_source_problem(errors, **block)._inverse_problem
    measurements = problem.data_blocks[0].values
    estimate = measurements @ UNIT_SOLUTION / (UNIT_SOLUTION @ UNIT_SOLUTION)
    residuals = measurements - estimate * UNIT_SOLUTION
    likelihood = create_likelihood(problem, ErrorCovariance.create_zero(len(X)))
    jacobian = np.outer(np.eye(1, len(problem.priors)), 10 * UNIT_SOLUTION)
    z = np.eye(1, len(problem.priors))[0] * estimate / 10
    fit = LinearisedFit(likelihood, {"s": estimate, "noise": residuals.std()}, residuals, jacobian, z)
    return select_errors(problem, fit, np.zeros((1, len(X))))


def describe_source_errors(errors, **block):
    return describe_selection(select_source_errors(errors, **block)).blocks[0]


@settings(max_examples=20)
@given(st.integers(0, 10_000))
def test_marginal_likelihood_and_whitening_match_dense_matrices(seed):
    generator = np.random.default_rng(seed)
    times = np.sort(generator.integers(8, size=(4, 5))).ravel()
    distances = np.where(np.arange(20) % 5, np.diff(times, prepend=0), np.inf)
    layout = Layout("sensor", np.arange(20), np.arange(0, 20, 5), np.array([0, 3]), distances)
    system, patterns = generator.normal(size=(3, 20)), generator.normal(size=(2, 20))
    drift_scales = generator.uniform(0.1, 1, 20)
    prior_gram = np.diag([1.0, 1.0, 0.0])
    regression = Regression(layout, system, patterns, drift_scales, np.array([1]), prior_gram, has_stated_noise=False)
    sizes = generator.uniform(1, 3, 6) * np.r_[generator.integers(2), 1, generator.integers(2, size=4)]

    sensors = np.arange(20) // 5
    is_same_sensor = sensors[:, None] == sensors
    is_same_experiment = (sensors[:, None] < 3) == (sensors < 3)
    drift = sizes[0] ** 2 / (1 - np.exp(-2 / sizes[1])) * np.exp(-np.abs(times[:, None] - times) / sizes[1])
    drift_covariance = np.eye(20) + is_same_sensor * drift * np.outer(drift_scales, drift_scales)
    effects = sizes[2:5, None] * np.vstack([patterns, system[1]])
    covariance = drift_covariance + is_same_sensor * (effects.T @ effects)
    covariance += is_same_experiment * sizes[5] ** 2 * np.outer(system[1], system[1])
    precision = np.linalg.inv(covariance)

    whitening = CorrelatedWhitening(regression.build_drift(*sizes[:2]), regression.build_effects(sizes))
    np.testing.assert_allclose(whitening.apply_transpose(whitening.whiten(np.eye(20))), precision, atol=1e-9)
    np.testing.assert_allclose(whitening.apply_inverse(whitening.whiten(np.eye(20))), np.eye(20), atol=1e-9)
    np.testing.assert_allclose(whitening.compute_precision_diagonal(), np.diagonal(precision), atol=1e-9)
    assert whitening.log_determinant == pytest.approx(np.linalg.slogdet(covariance)[1], abs=1e-8)
    evaluation = regression.evaluate_sizes(sizes[None])
    information = evaluation.grams[0] * evaluation.white_sds[0] ** 2
    np.testing.assert_allclose(information, system @ precision @ system.T, atol=1e-8)

    # With a stated noise far above the residuals, the variance stays 1 and the marginal likelihood is Gaussian.
    stated = replace(regression, system=system * [[1], [1], [1e-3]], has_stated_noise=True)
    log_likelihood = stated.evaluate_sizes(np.where(np.arange(6) == 0, 0, sizes)[None]).log_likelihoods[0]
    marginal_covariance = covariance - drift_covariance + np.eye(20) + system[:2].T @ system[:2]
    expected = scipy.stats.multivariate_normal(cov=marginal_covariance).logpdf(stated.system[-1])
    assert log_likelihood - 10 * np.log(2 * np.pi) == pytest.approx(expected, abs=1e-6)


def test_clean_data_are_seldom_given_an_error_model():
    assert sum(select_source_errors(draw_noise(seed)) is not None for seed in range(15)) <= 1


def test_offsets_are_selected_with_their_size():
    errors = describe_source_errors(draw_noise() + 3 * NOISE * SENSOR_PATTERN)
    assert errors.offsets.sd == pytest.approx(3 * NOISE, rel=0.5)
    assert errors.white_sd == pytest.approx(NOISE, rel=0.15)


def test_drift_is_selected_beside_white_noise():
    walks = np.cumsum(0.5 * draw_noise(1).reshape(6, 30), axis=1).ravel()
    errors = describe_source_errors(draw_noise() + walks)
    assert errors.drift.length > 5
    assert errors.white_sd == pytest.approx(NOISE, rel=0.2)


def test_noise_may_differ_between_sensors_only_if_omitted():
    errors = draw_noise() * np.where(SENSORS[2] == X, 5, 1)
    smallest, largest = describe_source_errors(errors).group_sd_range
    assert (smallest, largest) == (pytest.approx(NOISE, rel=0.35), pytest.approx(5 * NOISE, rel=0.35))
    assert select_source_errors(errors, noise=5 * NOISE) is None


def test_noise_that_grows_with_signal_is_selected():
    errors = describe_source_errors(draw_noise() * (UNIT_SOLUTION / UNIT_SOLUTION.max()) ** 2, correlation="none")
    smallest, largest = errors.growth_sd_range or errors.group_sd_range
    assert largest / smallest > 2.5


def test_stated_keys_rule_out_components():
    errors = draw_noise() + 3 * NOISE * SENSOR_PATTERN
    assert select_source_errors(errors, correlation="none", noise=4 * NOISE) is None
    errors = draw_noise() + 20 * NOISE * (np.arange(len(X)) == 7)
    assert [outlier.row for outlier in describe_source_errors(errors).outliers] == [7]
    assert select_source_errors(errors, distribution="normal") is None


def test_few_sensors_give_student_t_posterior():
    """With large offsets, only the sensors' means inform s, and its posterior is that of a regression on them."""
    errors = draw_noise() + 5 * NOISE * SENSOR_PATTERN
    posterior = probpde.infer(build_source_problem(errors))
    means = (2 * UNIT_SOLUTION + errors).reshape(6, 30).mean(axis=1)
    s = np.linspace(1.5, 2.5, 2001)
    squares = ((means - s[:, None] * UNIT_SOLUTION[::30]) ** 2).sum(axis=1)
    mean, sd = compute_moments(s, -3 * np.log(squares))
    draws = posterior.draws["s"]
    assert (draws.mean(), draws.std()) == (pytest.approx(mean, abs=0.3 * sd), pytest.approx(sd, rel=0.25))
    assert scipy.stats.kurtosis(draws) > 0.7
    assert draws.std() > 5 * posterior.independent_fit.loc["s", "sd"]
    assert get_warning_codes(posterior) == {"correlated-noise"}
    assert posterior._summary["variance_budget"]["s"]["sensors"] > 0.95


def test_gross_outliers_are_down_weighted_and_reported(tmp_path):
    outlier_rows = [3, 50, 171]
    errors = draw_noise()
    errors[outlier_rows] += [500, 0.05, -0.03]
    posterior = probpde.infer(build_source_problem(errors))
    is_clean = ~np.isin(np.arange(len(X)), outlier_rows)
    norm = np.linalg.norm(UNIT_SOLUTION[is_clean])
    expected = 2 + errors[is_clean] @ UNIT_SOLUTION[is_clean] / norm**2
    assert posterior.draws["s"].mean() == pytest.approx(expected, abs=0.3 * NOISE / norm)
    assert posterior.draws["s"].std() == pytest.approx(NOISE / norm, rel=0.15)
    assert not posterior.warnings
    assert "Error model: 3 outliers down-weighted." in repr(posterior)
    posterior.save(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [row["index"] for row in summary["error_model"][0]["down_weighted"]] == outlier_rows
    assert summary["independent_fit"]["parameters"]["noise"]["mean"] > 1
    report = (tmp_path / "report.html").read_text()
    assert all(heading in report for heading in ("Error model", "Down-weighted measurements", "Variance by source"))


def test_variance_budget_matches_closed_form():
    prior_sd = 0.002
    posterior = probpde.infer(build_source_problem(draw_noise(), f"Normal(2, {prior_sd})", noise=NOISE))
    prior_fraction = 1 / (1 + (prior_sd * np.linalg.norm(UNIT_SOLUTION) / NOISE) ** 2)
    expected = {"noise": 1 - prior_fraction, "sensors": 0, "tables": 0, "solver": 0, "prior": prior_fraction}
    assert posterior._summary["variance_budget"]["s"] == pytest.approx(expected, abs=0.01)
    assert posterior.independent_fit is None


@pytest.mark.parametrize(("kind", "component"), [("parameter", "sensor_parameters"), ("position", "positions")])
def test_precise_sensors_that_disagree_give_their_mean_and_standard_error(kind, component):
    """The noise is so small that the curvature of the model would otherwise pin the parameter."""
    x, t = np.meshgrid([0.15, 0.3, 0.4, 0.65, 0.8], np.linspace(0.05, 2, 30), indexing="ij")
    pattern = np.c_[[1.2, -0.9, 0.3, -1.4, 0.8]]
    rates = 0.1 + 0.01 * pattern * (kind == "parameter")
    measurements = np.sin(np.pi * (x + 0.01 * pattern * (kind == "position"))) * np.exp(-rates * np.pi**2 * t)
    measurements += np.random.default_rng(0).normal(0, 5e-4, x.shape)
    posterior = probpde.infer(
        build_problem(
            "u_t = k*u_xx",
            {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"},
            {"x": [0, 1], "t": [0, 2]},
            parameters={"k": "Uniform(0.02, 0.3)"},
            data={"file": {"x": x.ravel(), "t": t.ravel(), "u": measurements.ravel()}},
            sampler={"draws": 1000},
        )
    )
    assert component in posterior.error_model[0]["components"]
    draws = posterior.draws["k"]
    assert draws.mean() == pytest.approx(0.1, abs=2 * draws.std() if kind == "position" else 0.001)
    if kind == "parameter":
        # The sd of Student's t with 4 degrees of freedom is √2 times its scale.
        assert draws.std() == pytest.approx(np.sqrt(2) * scipy.stats.sem(rates.ravel()), rel=0.3)


@pytest.mark.parametrize("keys", [{"distribution": "StudentT(4)"}, {"is_censored": True}])
def test_offsets_combine_with_non_gaussian_rows(keys):
    errors = draw_noise() + 5 * NOISE * SENSOR_PATTERN
    measurements = 2 * UNIT_SOLUTION + errors
    limit = np.quantile(measurements, 0.08)
    if keys.get("is_censored"):
        keys = {"file": {"x": X, "u": [f"<{limit}" if value < limit else str(value) for value in measurements]}}
    posterior = probpde.infer(build_source_problem(errors, **keys))
    assert "offsets" in posterior.error_model[0]["components"]
    assert posterior.draws["s"].std() > 4 * posterior.independent_fit.loc["s", "sd"]
    assert posterior.draws["s"].mean() == pytest.approx(2, abs=2 * posterior.draws["s"].std())


def test_truth_outside_prior_is_not_verified(tmp_path):
    with pytest.raises(probpde.UnresolvedError, match="Widen the prior") as error:
        probpde.infer(build_source_problem(draw_noise(), "Uniform(0, 1.8)", noise=NOISE))
    error.value.result.save(tmp_path / "out")
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["verified"] is False
    assert any("times the stated noise" in warning["message"] for warning in summary["warnings"])


def test_offsets_explain_misfit_of_stated_noise_unless_ruled_out():
    errors = draw_noise() + 10 * NOISE * SENSOR_PATTERN
    assert probpde.infer(build_source_problem(errors, noise=NOISE)).verified
    with pytest.raises(probpde.UnresolvedError, match="no error model explains"):
        probpde.infer(build_source_problem(errors, noise=NOISE, correlation="none"))


def test_design_gives_new_sensors_the_offsets_of_existing_ones():
    """Six sensors with offsets fix s to about 1/√6 of one's error, so a seventh gains little however precise it is."""
    problem = build_source_problem(draw_noise() + 5 * NOISE * SENSOR_PATTERN)
    estimate = probpde.design(problem, sensors=1)._summary["parameters"]["s"]
    assert 0.8 < estimate["sd_after"] / estimate["sd_before"] < 0.97


def test_calibrate_simulates_the_selected_errors():
    calibration = probpde.calibrate(build_source_problem(draw_noise() + 5 * NOISE * SENSOR_PATTERN), runs=3)
    assert any("error model of `infer`" in remark for remark in calibration._summary["remarks"])
    assert calibration._summary["parameters"]["s"]["marginal"]["median_sd"] > 5 * NOISE / np.linalg.norm(UNIT_SOLUTION)
