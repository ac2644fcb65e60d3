"""Correlated noise, full covariances and noise as a formula, against dense matrices and closed forms."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
from helpers import assert_moments_match, build_problem, compute_moments, get_warning_codes
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import probpde
from probpde.inference.density.likelihood import GaussianLikelihood
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.model.observations.noise import find_predecessors

X = np.linspace(0.02, 0.98, 60)
UNIT_SOLUTION = X * (1 - X) / 2
"""The solution of −u'' = 1 with homogeneous Dirichlet conditions."""
COEFFICIENTS = (np.arange(400) + 0.5) / 400


def build_source_problem(measurements, x=X, prior="Normal(0, 10)", parameters=None, sampler=None, **block):
    data = {"file": {"x": x, "u": measurements}, **block}
    return build_problem("-u_xx = s", parameters={"s": prior, **(parameters or {})}, data=data, sampler=sampler or {})


def build_ar1_matrix(coefficient, count=60):
    return scipy.linalg.toeplitz(coefficient ** np.arange(count))


def draw_noise(covariance, seed=0):
    return np.linalg.cholesky(covariance) @ np.random.default_rng(seed).standard_normal(len(covariance))


def solve_regression(measurements, covariance, shape=UNIT_SOLUTION, prior_sd=10):
    """Return the log evidence, the mean and the variance of s."""
    weights = np.linalg.solve(covariance, shape)
    variance = 1 / (weights @ shape + prior_sd**-2)
    mean = variance * weights @ measurements
    misfit = (measurements - mean * shape) @ np.linalg.solve(covariance, measurements - mean * shape) + (
        mean / prior_sd
    ) ** 2
    log_determinant = np.linalg.slogdet(2 * np.pi * covariance)[1] + np.log(prior_sd**2 / variance)
    return -(misfit + log_determinant) / 2, mean, variance


def average_regressions(measurements, covariances):
    """Return the log evidence, mean and sd over equally likely covariances, and each one's log evidence."""
    evidences, means, variances = np.transpose(
        [solve_regression(measurements, covariance) for covariance in covariances]
    )
    weights = special.softmax(evidences)
    mean = weights @ means
    sd = np.sqrt(weights @ (variances + (means - mean) ** 2))
    return special.logsumexp(evidences) - np.log(len(weights)), mean, sd, evidences


def load_summary(posterior, output_directory):
    posterior.save(output_directory)
    return json.loads((output_directory / "summary.json").read_text())


def test_specified_correlation_gives_exact_posterior_in_any_row_order():
    measurements = 2 * UNIT_SOLUTION + draw_noise(1e-4 * build_ar1_matrix(0.7))
    order = np.random.default_rng(0).permutation(len(X))
    evidence, mean, sd, log_densities = average_regressions(
        measurements, [1e-4 * build_ar1_matrix(rho) for rho in COEFFICIENTS]
    )
    posterior = probpde.infer(
        build_source_problem(measurements[order], X[order], noise=0.01, correlation={"along": "x"})
    )
    assert_moments_match(posterior.draws["s"], mean, sd)
    assert_moments_match(posterior.draws["correlation"], *compute_moments(COEFFICIENTS, log_densities))
    assert posterior._inference.log_evidence == pytest.approx(evidence, abs=0.05)
    assert not posterior.warnings


def test_autocorrelation_is_detected_by_default_and_both_fits_are_reported(tmp_path):
    measurements = 2 * UNIT_SOLUTION + draw_noise(1e-4 * build_ar1_matrix(0.85), seed=1)
    noise_sds = np.geomspace(0.003, 0.1, 40)
    coefficients = COEFFICIENTS[2::5]
    _, mean, sd, _ = average_regressions(
        measurements, [s**2 * build_ar1_matrix(rho) for s in noise_sds for rho in coefficients]
    )
    _, independent_mean, independent_sd, _ = average_regressions(
        measurements, [s**2 * np.eye(len(X)) for s in noise_sds]
    )
    posterior = probpde.infer(build_source_problem(measurements))
    assert get_warning_codes(posterior) == {"correlated-noise"}
    # The drift has white noise beside it and may have an offset too, so its interval is wider than under AR(1).
    assert posterior.draws["s"].mean() == pytest.approx(mean, abs=0.5 * sd)
    assert sd < posterior.draws["s"].std() < 2 * sd
    summary = load_summary(posterior, tmp_path)
    independent = summary["independent_fit"]["parameters"]["s"]
    assert (independent["mean"], independent["sd"]) == (
        pytest.approx(independent_mean, abs=0.001),
        pytest.approx(independent_sd, rel=0.06),
    )
    assert sd > 2 * independent_sd
    assert summary["error_model"][0]["components"]["drift"]["along"] == "x"
    assert "independent noise" in repr(posterior)
    assert '<th scope="col">independent noise</th>' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("actual_sd", [0, 0.002])
def test_conservative_noise_is_not_mistaken_for_autocorrelation(actual_sd):
    posterior = probpde.infer(
        build_source_problem(2 * UNIT_SOLUTION + actual_sd * draw_noise(np.eye(len(X))), noise=0.01)
    )
    assert not posterior.warnings
    assert posterior.draws["s"].std() == pytest.approx(0.01 / np.linalg.norm(UNIT_SOLUTION), rel=0.05)


def test_specified_correlation_near_one_warns_of_prior_edge():
    posterior = probpde.infer(
        build_source_problem(
            2 * UNIT_SOLUTION + 1e-5 * draw_noise(np.eye(len(X))), noise=0.01, correlation={"along": "x"}
        )
    )
    assert get_warning_codes(posterior) == {"prior-edge"}


def test_correlation_none_is_respected_and_autocorrelation_is_reported():
    posterior = probpde.infer(
        build_source_problem(2 * UNIT_SOLUTION + draw_noise(1e-4 * build_ar1_matrix(0.85), 1), correlation="none")
    )
    assert list(posterior.draws) == ["s", "noise"]
    assert 'set correlation = { along = "x" }' in posterior.warnings[0].message


def test_autocorrelation_test_needs_no_solve_for_independent_noise():
    measurements = 2 * UNIT_SOLUTION + draw_noise(1e-4 * np.eye(len(X)))
    tested, independent = (
        probpde.infer(build_source_problem(measurements, correlation=setting))._inference
        for setting in ("auto", "none")
    )
    assert tested.solve_count == independent.solve_count
    assert np.array_equal(tested.z, independent.z)


@pytest.mark.parametrize(("along", "shape"), [("t", (4, 40)), ("x", (40, 4))])
def test_autocorrelation_axis_is_selected_from_residuals(along, shape):
    x, t = np.meshgrid(np.linspace(0.1, 0.9, shape[0]), np.linspace(0.05, 1, shape[1]), indexing="ij")
    noise = np.array([draw_noise(1e-4 * build_ar1_matrix(0.8, 40), seed) for seed in range(4)])
    measurements = np.sin(np.pi * x) * np.exp(-0.1 * np.pi**2 * t) + (noise if along == "t" else noise.T)
    posterior = probpde.infer(
        build_problem(
            "u_t = k*u_xx",
            {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"},
            {"x": [0, 1], "t": [0, 1]},
            parameters={"k": "Uniform(0.05, 0.2)"},
            data={"file": {"x": x.ravel(), "t": t.ravel(), "u": measurements.ravel()}, "noise": 0.01},
        )
    )
    assert [warning.code for warning in posterior.warnings] == ["correlated-noise"]
    assert posterior.error_model[0]["components"]["drift"]["along"] == along


def test_autocorrelation_is_detected_on_nonlinear_branch():
    exact = -2 * np.log(np.cosh((X - 0.5) * 1.5171646 / 2) / np.cosh(1.5171646 / 4))  # Bratu's, for lam = 1.
    data = {"file": {"x": X, "u": exact + draw_noise(4e-6 * build_ar1_matrix(0.8))}, "noise": 0.002}
    posterior = probpde.infer(build_problem("-u_xx = lam*exp(u)", parameters={"lam": "Uniform(0.5, 2)"}, data=data))
    assert get_warning_codes(posterior) == {"correlated-noise"}
    assert abs(posterior.draws["lam"].mean() - 1) < 3 * posterior.draws["lam"].std()


def test_correlation_parameter_name_avoids_user_names():
    content = build_source_problem(
        UNIT_SOLUTION, parameters={"correlation": "Normal(0, 1)"}, noise=1, correlation={"along": "x"}
    )
    assert content.parameters == ("s", "correlation", "correlation[u]")


@given(st.integers(0, 10_000), st.integers(0, 5), st.floats(0, 0.999))
def test_likelihood_matches_scipy_for_mixed_noise_models(seed, rank, coefficient):
    generator = np.random.default_rng(seed)
    x = generator.random(7)
    covariance_factor = generator.normal(size=(7, 9))
    factor = generator.normal(size=(21, rank))
    table = {"x": x, "u": generator.normal(size=7)}
    blocks = [
        {"file": table, "noise": "s*(1 + x)", "correlation": {"along": "x"}},
        {"file": table, "covariance": covariance_factor @ covariance_factor.T},
        {"file": table, "noise": "0.5 + abs(predicted)"},
    ]
    inverse_problem = build_problem("-u_xx = s", parameters={"s": "HalfNormal(1)"}, data=blocks)._inverse_problem
    likelihood = pickle.loads(pickle.dumps(GaussianLikelihood(inverse_problem, ErrorCovariance(factor, np.zeros(21)))))
    values = {"s": np.r_[0.7, 1.3], "correlation": np.r_[coefficient, 0.2]}
    outputs = generator.normal(size=(2, 21))
    ranks = np.argsort(np.argsort(x))
    residuals = likelihood.compute_residuals(outputs)
    for row, (s, rho) in enumerate(zip(*values.values(), strict=True)):
        ar1_covariance = s**2 * np.outer(1 + x, 1 + x) * build_ar1_matrix(rho, 7)[np.ix_(ranks, ranks)]
        noise = scipy.linalg.block_diag(
            ar1_covariance, covariance_factor @ covariance_factor.T, np.diag(0.5 + np.abs(outputs[row, 14:])) ** 2
        )
        total_covariance = noise + factor @ factor.T
        expected = scipy.stats.multivariate_normal(cov=total_covariance).logpdf(residuals[row])
        assert likelihood(values, outputs)[row] == pytest.approx(expected, rel=1e-7)
        solved = likelihood.build_covariance(values, outputs).solve(residuals)[row]
        np.testing.assert_allclose(total_covariance @ solved, residuals[row], atol=1e-7)
    whitening = likelihood.noise.build_whitening({name: batch[1:] for name, batch in values.items()}, outputs[1:])
    np.testing.assert_allclose(
        whitening.apply_inverse(np.eye(21)).T @ whitening.apply_inverse(np.eye(21)), noise, atol=1e-9
    )


def test_simulated_measurements_have_noise_covariance():
    likelihood = GaussianLikelihood(
        build_source_problem(UNIT_SOLUTION, noise=2, correlation={"along": "x"})._inverse_problem,
        ErrorCovariance.create_zero(60),
    )
    values = {"s": np.zeros(20_000), "correlation": np.full(20_000, 0.9)}
    measurements = likelihood.simulate_measurements(values, np.ones((20_000, 60)), np.random.default_rng(0))
    np.testing.assert_allclose(np.cov(measurements.T), 4 * build_ar1_matrix(0.9), atol=0.2)
    np.testing.assert_allclose(measurements.mean(axis=0), 1, atol=0.06)


@given(st.integers(0, 10_000))
def test_predecessor_is_previous_measurement_at_same_location(seed):
    generator = np.random.default_rng(seed)
    points = np.column_stack([generator.integers(3, size=20) / 10, generator.random(20)])
    for row, predecessor in enumerate(find_predecessors(points, 1)):
        earlier = [
            index for index in range(20) if points[index, 0] == points[row, 0] and points[index, 1] < points[row, 1]
        ]
        assert predecessor == max(earlier, key=lambda index: points[index, 1], default=row)


def test_noise_formula_may_have_unknown_parameter():
    measurements = 2 * UNIT_SOLUTION + draw_noise(np.diag(0.002**2 + (0.1 * 2 * UNIT_SOLUTION) ** 2))
    s, fraction = np.meshgrid(np.linspace(1.8, 2.2, 201), np.linspace(0.05, 0.2, 201))
    sd = np.hypot(0.002, (fraction * s)[..., None] * UNIT_SOLUTION)
    log_densities = (
        scipy.stats.norm.logpdf(measurements, s[..., None] * UNIT_SOLUTION, sd).sum(axis=-1)
        - s**2 / 200
        - fraction**2 / 2
    )
    posterior = probpde.infer(
        build_source_problem(
            measurements, parameters={"fraction": "HalfNormal(1)"}, noise="sqrt(0.002^2 + (fraction*predicted)^2)"
        )
    )
    assert_moments_match(posterior.draws["s"], *compute_moments(s, log_densities))
    assert_moments_match(posterior.draws["fraction"], *compute_moments(fraction, log_densities))
    assert not posterior.warnings


FULL_COVARIANCE = 1e-4 * (np.exp(-(((X[:, None] - X) / 0.2) ** 2)) + np.diag(0.1 + X))


def test_full_covariance_gives_generalised_least_squares(tmp_path):
    np.savetxt(tmp_path / "noise.txt", FULL_COVARIANCE)
    measurements = 2 * UNIT_SOLUTION + draw_noise(FULL_COVARIANCE)
    evidence, mean, variance = solve_regression(measurements, FULL_COVARIANCE)
    posterior = probpde.infer(build_source_problem(measurements, covariance=tmp_path / "noise.txt"))
    assert_moments_match(posterior.draws["s"], mean, np.sqrt(variance))
    assert posterior._inference.log_evidence == pytest.approx(evidence, abs=0.05)
    assert not posterior.warnings


@pytest.mark.parametrize("covers", ["all rows", "selected rows", "measurements"])
def test_covariance_is_matched_to_selected_rows(covers):
    measurements = np.where(np.arange(60) % 7, UNIT_SOLUTION, np.nan)
    is_selected = (X > 0.3) & ~np.isnan(measurements)
    rows = {"all rows": X > 0, "selected rows": X > 0.3, "measurements": is_selected}[covers]
    content = build_source_problem(measurements, covariance=FULL_COVARIANCE[np.ix_(rows, rows)], where="x > 0.3")
    np.testing.assert_array_equal(
        content._inverse_problem.data_blocks[0].covariance, FULL_COVARIANCE[np.ix_(is_selected, is_selected)]
    )


SMALL_COVARIANCE = pd.DataFrame([[4.5, 1.0, 0.0], [1.0, 3.0, -0.25], [0.0, -0.25, 2.0]])
LABELLED_COVARIANCE = SMALL_COVARIANCE.set_axis(list("abc")).set_axis(list("abc"), axis=1)
WRITERS = {
    "bare.csv": lambda path: SMALL_COVARIANCE.to_csv(path, index=False, header=False),
    "pandas.csv": SMALL_COVARIANCE.to_csv,
    "counted.csv": lambda path: SMALL_COVARIANCE.to_csv(path, index=False),
    "named.csv": LABELLED_COVARIANCE.to_csv,
    "german.csv": lambda path: LABELLED_COVARIANCE.to_csv(path, sep=";", decimal=","),
    "tabs.txt": lambda path: SMALL_COVARIANCE.to_csv(path, sep="\t"),
    "comment.txt": lambda path: np.savetxt(path, SMALL_COVARIANCE, header="from 3 runs"),
    "book.xlsx": LABELLED_COVARIANCE.to_excel,
    "counted.xlsx": SMALL_COVARIANCE.to_excel,
}


@pytest.mark.parametrize("name", WRITERS)
def test_covariance_is_read_from_each_file_format(name, tmp_path):
    WRITERS[name](tmp_path / name)
    content = build_source_problem(UNIT_SOLUTION[:3], X[:3], covariance=tmp_path / name)
    np.testing.assert_array_equal(content._inverse_problem.data_blocks[0].covariance, SMALL_COVARIANCE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4,1,0\n1,3,0\n", "not square"),
        ("4\n1,3\n0,0,2\n", "not square"),
        ("4,1\n1,3\n", "is 2 by 2, but .* each of the 3 measurements"),
        ("4,1,0\n2,3,0\n0,0,2\n", r"not symmetric: entry \(1, 2\)"),
        ("1,2,0\n2,1,0\n0,0,2\n", "not positive definite, from its row 2"),
        ("1,1,0\n1,1,0\n0,0,2\n", "not positive definite"),
        ("4,1,0\n1,0,0\n0,0,2\n", "entry 2 is 0"),
        ("4,1,0\n1,x,0\n0,0,2\n", "row 2, entry 2: 'x' is not a number"),
        ("4,,0\n1,3,0\n0,0,2\n", "row 1, entry 2: a number is needed"),
        ("a,b,c\n", "no rows of numbers"),
    ],
)
def test_invalid_covariance_is_rejected(text, message, tmp_path):
    (tmp_path / "noise.csv").write_text(text)
    with pytest.raises(probpde.InputError, match=rf"data\[1\]: covariance: .*{message}"):
        build_source_problem(UNIT_SOLUTION[:3], X[:3], covariance=tmp_path / "noise.csv")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"covariance": FULL_COVARIANCE, "noise": 1}, "either it or `noise`"),
        ({"covariance": FULL_COVARIANCE, "correlation": {"along": "x"}}, "either it or `correlation`"),
        ({"covariance": "missing.csv"}, "cannot read"),
        ({"covariance": 0.1}, "a square array"),
        ({"correlation": "x"}, "as in { along"),
        ({"correlation": 0.9}, "as in { along"),
        ({"correlation": {"along": "t"}}, "'t' is not a coordinate"),
        ({"correlation": {"along": "x"}, "at": {"x": 0.5}}, "no series along it"),
    ],
)
def test_invalid_noise_keys_are_rejected(block, message):
    with pytest.raises(probpde.InputError, match=message):
        build_source_problem(UNIT_SOLUTION, **block)
