"""The groups `log_likelihood` and `prior`, and `compare`, against exact leave-one-out densities."""

import zipfile
from dataclasses import replace
from pathlib import Path

import arviz
import numpy as np
import pytest
import scipy.linalg
from helpers import build_problem
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from typer.testing import CliRunner

import probpde
from probpde import InputError
from probpde.cli import app
from probpde.errors import ResultWarning, WarningCode
from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.density.pointwise import compute_pointwise_log_likelihood
from probpde.inference.forward.solver_error import ErrorCovariance

X = np.linspace(0.02, 0.98, 30)
NOISE = 0.01
SHAPES = {"1": X * (1 - X) / 2, "x": (X - X**3) / 6}
"""The solution of −u'' = f with homogeneous Dirichlet conditions, by f."""
MEASUREMENTS = np.random.default_rng(0).normal(2 * SHAPES["1"], NOISE)


def build_source_problem(source="1", x=X, measurements=MEASUREMENTS, **block):
    data = {"file": {"x": x, "u": measurements}, "noise": NOISE, "correlation": "none", "distribution": "normal"}
    predict = {"double": "2*s", "centre": {"observe": "u", "at": {"x": 0.5}}}
    return build_problem(f"-u_xx = s*{source}", parameters={"s": "Normal(0, 5)"}, data=data | block, predict=predict)


def compute_conditional_densities(residuals, covariance):
    def compute_joint_density(rows):
        return stats.multivariate_normal(cov=covariance[np.ix_(rows, rows)]).logpdf(residuals[rows])

    rows = np.arange(len(residuals))
    return np.array([compute_joint_density(rows) - compute_joint_density(np.delete(rows, row)) for row in rows])


@pytest.fixture(scope="module")
def posteriors():
    sloping = probpde.infer(build_source_problem("(1 + x)", X[::-1], MEASUREMENTS[::-1]))
    return {"sloping": sloping, "uniform": probpde.infer(build_source_problem())}


@settings(max_examples=8)
@given(kind=st.sampled_from(["independent", "ar1", "dense"]), seed=st.integers(0, 100))
def test_pointwise_likelihood_is_the_conditional_density(kind, seed):
    generator = np.random.default_rng(seed)
    coefficient = generator.uniform(0.1, 0.9) * (kind != "independent")
    covariance = NOISE**2 * scipy.linalg.toeplitz(coefficient ** np.arange(len(X)))
    keys = {"ar1": {"correlation": {"along": "x"}}, "dense": {"covariance": covariance, "noise": None}}.get(kind, {})
    factor = NOISE * generator.standard_normal((len(X), 2))
    error = ErrorCovariance(factor, np.zeros(len(X)))
    likelihood = create_likelihood(build_source_problem(**keys)._inverse_problem, error, NOISE)
    values = {"s": np.full(2, 2.0), "correlation": np.full(2, coefficient)}
    densities = compute_pointwise_log_likelihood(likelihood, values, np.tile(2 * SHAPES["1"], (2, 1)))
    expected = compute_conditional_densities(MEASUREMENTS - 2 * SHAPES["1"], covariance + factor @ factor.T)
    assert densities[1] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("distribution", "tolerance"), [("normal", 0.01), ("StudentT(4)", 0.1)])
def test_pointwise_likelihood_of_censored_rows_matches_quadrature(distribution, tolerance):
    is_censored = MEASUREMENTS < 0.1
    cells = np.where(is_censored, "<0.1", MEASUREMENTS.astype(str))
    problem = build_source_problem(measurements=cells, distribution=distribution)._inverse_problem
    likelihood = create_likelihood(problem, ErrorCovariance(np.full((len(X), 1), 0.03), np.zeros(len(X))), NOISE)
    outputs = 2 * SHAPES["1"] + 0.02
    densities = compute_pointwise_log_likelihood(likelihood, {"s": np.ones(1)}, outputs[None])[0]
    weights = np.linspace(-3, 3, 1001)[:, None]
    noise = stats.norm() if distribution == "normal" else stats.t(4)
    scores = (np.maximum(MEASUREMENTS, 0.1) - outputs - 0.03 * weights) / NOISE
    terms = np.where(is_censored, noise.logcdf(scores), noise.logpdf(scores) - np.log(NOISE))
    joint = terms.sum(axis=1, keepdims=True) - weights**2 / 2
    expected = special.logsumexp(joint) - special.logsumexp(joint - terms, axis=0)
    assert densities == pytest.approx(expected, abs=tolerance)


def test_comparison_matches_closed_forms_and_arviz(posteriors):
    table = probpde.compare(**posteriors).summary()
    assert list(table.index) == ["uniform", "sloping"]
    assert table["loo_rank"].tolist() == [1, 2]
    pointwise = {}
    for name, shape in {"uniform": SHAPES["1"], "sloping": SHAPES["1"] + SHAPES["x"]}.items():
        covariance = NOISE**2 * np.eye(len(X)) + 25 * np.outer(shape, shape)
        pointwise[name] = compute_conditional_densities(MEASUREMENTS, covariance)
        evidence = stats.multivariate_normal(cov=covariance).logpdf(MEASUREMENTS)
        assert table.loc[name, "log_evidence"] == pytest.approx(evidence, abs=0.2)
        assert table.loc[name, "elpd_loo"] == pytest.approx(pointwise[name].sum(), abs=0.3)
    differences = pointwise["sloping"] - pointwise["uniform"]
    assert table.loc["sloping", "elpd_difference_error"] == pytest.approx(len(X) ** 0.5 * differences.std(), rel=0.05)
    trees = {name: posterior.to_arviz() for name, posterior in posteriors.items()}
    assert arviz.loo(trees["sloping"]).elpd == pytest.approx(table.loc["sloping", "elpd_loo"], abs=0.02)
    # Unlike `compare`, ArviZ needs the measurements in one order.
    for group in ("observed_data", "log_likelihood"):
        readings = trees["sloping"][group]["readings"]
        readings.values = readings.values[..., ::-1]
    assert list(arviz.compare(trees).index) == ["uniform", "sloping"]


def test_prior_group_has_draws_of_the_prior(posteriors):
    tree = posteriors["uniform"].to_arviz()
    assert stats.kstest(tree.prior["double"].values[0], stats.norm(0, 10).cdf).pvalue > 0.01
    assert "s" in arviz.plot_prior_posterior(tree, var_names=["s", "double"], backend="none").viz["plot"]


def test_command_marks_unverified_results_and_refuses_other_measurements(posteriors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uniform = posteriors["uniform"]
    uniform.save("uniform")
    inference = replace(uniform._inference, warnings=[ResultWarning(WarningCode.UNRESOLVED, "A check failed.")])
    probpde.Posterior(uniform._origin, uniform._inputs, inference).save("failed")
    result = CliRunner().invoke(app, ["compare", "uniform", "failed/"])
    assert result.exit_code == 3
    assert "failed (NOT VERIFIED)" in result.output

    with zipfile.ZipFile(Path(__file__).parents[1] / "data/format-1.zip") as archive:
        archive.extractall("released")
    result = CliRunner().invoke(app, ["compare", "uniform", "released/infer"])
    assert result.exit_code == 2
    assert "fits of different measurements" in result.output
    comparison = probpde.compare(first="released/infer", second="released/infer")
    assert comparison.summary()["probability"].tolist() == [0.5, 0.5]
    assert "No LOO for first" in repr(comparison)
    for fits, message in [(["uniform"], "at least two"), (["uniform", "released/solve"], "a result of `solve`")]:
        with pytest.raises(InputError, match=message):
            probpde.compare(*fits)
