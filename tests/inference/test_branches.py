"""Inference where the equations have several solutions, or none, against posteriors from closed forms."""

import json
import pickle

import numpy as np
import pytest
import scipy.stats
import xarray as xr
from helpers import assert_moments_match, build_problem, compute_moments, get_warning_codes
from scipy.optimize import brentq
from scipy.special import ellipj, ellipk, logsumexp

import probpde
from probpde import LogLikelihood
from probpde.inference.fit import parameters
from probpde.numerics.functionals import Functionals
from probpde.solvers.solution_search import SolutionSearch

X = np.linspace(0.1, 0.9, 9)
# Bratu's solutions lie on one curve, with a parameter c that has this value at the fold.
C_AT_FOLD = 4.798714561


def compute_bratu_curve(c, x=X):
    """Return lam and the solution at `x`, for each value of the curve parameter `c`."""
    c = np.asarray(c, float)
    return c**2 / (2 * np.cosh(c / 4) ** 2), -2 * np.log(np.cosh(np.outer(c, x - 0.5) / 2) / np.cosh(c / 4)[:, None])


def make_bratu_measurements(c, noise):
    return compute_bratu_curve([c])[1][0] + np.random.default_rng(1).normal(0, noise, len(X))


def make_bratu_problem(measurements, noise, **options):
    data = [{"file": {"x": X, "u": measurements}, "noise": noise}]
    return build_problem("u_xx + lam*exp(u) = 0", parameters={"lam": "Uniform(0.1, 5)"}, data=data, **options)


def compute_bratu_posterior(measurements, noise):
    """Return c, lam and the log posterior density in c, along the solution curve."""
    c = np.linspace(0.5, 16, 40_000)
    lam, predicted = compute_bratu_curve(c)
    return c, lam, np.log(np.abs(np.gradient(lam))) - (((predicted - measurements) / noise) ** 2).sum(axis=1) / 2


@pytest.fixture(scope="module")
def fit_near_fold():
    measurements = make_bratu_measurements(4.76, 0.05)
    return measurements, probpde.infer(
        make_bratu_problem(measurements, 0.05, predict={"peak": {"observe": "u", "at": {"x": 0.5}}})
    )


def test_measurements_of_unstable_branch_select_it():
    measurements = make_bratu_measurements(9, 0.02)
    posterior = probpde.infer(make_bratu_problem(measurements, 0.02))
    assert_moments_match(posterior.draws["lam"], *compute_moments(*compute_bratu_posterior(measurements, 0.02)[1:]))
    assert posterior.branch_probabilities == pytest.approx([0, 1], abs=1e-9)
    assert not posterior.warnings


def test_both_branches_have_posterior_mass_near_fold(fit_near_fold):
    measurements, posterior = fit_near_fold
    c, lam, log_density = compute_bratu_posterior(measurements, 0.05)
    lower_probability = np.exp(logsumexp(log_density[c < C_AT_FOLD]) - logsumexp(log_density))
    assert 0.1 < lower_probability < 0.9
    assert posterior.branch_probabilities == pytest.approx([lower_probability, 1 - lower_probability], abs=0.03)
    assert np.mean(posterior.branch == 0) == pytest.approx(lower_probability, abs=0.03)
    assert_moments_match(posterior.draws["lam"], *compute_moments(lam, log_density))
    assert_moments_match(posterior.draws["peak"], *compute_moments(2 * np.log(np.cosh(c / 4)), log_density))
    assert "several-solutions" in get_warning_codes(posterior)


def test_saved_result_records_branch_of_each_draw(fit_near_fold, tmp_path):
    posterior = fit_near_fold[1]
    posterior.save(tmp_path)
    with xr.open_datatree(tmp_path / "posterior.nc") as tree:
        is_upper = tree["sample_stats"]["branch"].to_numpy()[0] == 1
        is_high = tree["posterior"]["peak"].to_numpy()[0] > 2 * np.log(np.cosh(C_AT_FOLD / 4))
    assert np.mean(is_upper == is_high) > 0.97
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [branch["probability"] for branch in summary["branches"]] == posterior.branch_probabilities
    assert "data:image/png" in (tmp_path / "report.html").read_text()


def test_likelihood_averages_over_branches_and_is_zero_beyond_fold(fit_near_fold):
    measurements, posterior = fit_near_fold
    log_likelihood = pickle.loads(pickle.dumps(LogLikelihood(posterior._inference)))
    for lam in (3.513, 3.5, 3.4):
        roots = [
            brentq(lambda c, lam=lam: compute_bratu_curve([c])[0][0] - lam, *bracket)
            for bracket in [(0, C_AT_FOLD), (C_AT_FOLD, 9)]
        ]
        log_likelihoods = scipy.stats.norm.logpdf(measurements, compute_bratu_curve(roots)[1], 0.05).sum(axis=1)
        assert log_likelihood([lam]) == pytest.approx(logsumexp(log_likelihoods) - np.log(2), abs=0.05, rel=0.01)
    assert log_likelihood([3.52]) == log_likelihood([4.9]) == -np.inf
    assert np.isfinite(log_likelihood([3.51]))


def test_three_branches_past_bifurcation_have_equal_prior_weight():
    measurements = 0.3 * np.sin(np.pi * X)
    noise = 0.4
    k = np.linspace(5, 25, 4001)
    m = np.linspace(0, 0.999, 4000)
    m = np.interp(k, (2 * ellipk(m)) ** 2, m)[:, None]
    buckled_solution = 2 * np.arcsin(np.sqrt(m) * ellipj(np.sqrt(k)[:, None] * X, m)[0])
    is_past_bifurcation = k > np.pi**2
    density = np.exp(
        [-(((sign * buckled_solution - measurements) / noise) ** 2).sum(axis=1) / 2 for sign in (0, 1, -1)]
    )
    density *= np.where(is_past_bifurcation, 1 / 3, [[1], [0], [0]])
    # The measurements are smooth, so by default their residuals would be taken for drift.
    data = [{"file": {"x": X, "u": measurements}, "noise": noise, "correlation": "none"}]
    posterior = probpde.infer(build_problem("u_xx + k*sin(u) = 0", parameters={"k": "Uniform(5, 25)"}, data=data))
    exact = np.sort(density.sum(axis=1) / density.sum())
    assert np.sort(posterior.branch_probabilities) == pytest.approx(exact, rel=0.15, abs=1e-4)
    assert_moments_match(posterior.draws["k"], *compute_moments(k, np.log(density.sum(axis=0))))
    assert any("number of solutions changes" in warning.message for warning in posterior.warnings)


def test_initial_guess_restricts_likelihood_to_one_branch():
    measurements = make_bratu_measurements(4, 0.8)
    c, lam, _ = compute_bratu_posterior(measurements, 0.8)
    log_likelihood = probpde.likelihood(
        make_bratu_problem(measurements, 0.8, guess={"u": "5*sin(pi*x)"}, solver={"branches": "first"})
    )
    for index in np.searchsorted(c, [5.5, 7]):
        exact = scipy.stats.norm.logpdf(measurements, compute_bratu_curve([c[index]])[1], 0.8).sum()
        assert log_likelihood([lam[index]]) == pytest.approx(exact, abs=0.05)


def test_branch_is_continued_as_interface_moves_between_nonlinear_layers():
    equation = "diff(where(x < a, 1, 5)*(1 + b*u)*u_x, x) = 0"
    conditions = {"x = 0": "u = 0", "x = 1": "u = 2"}
    search = SolutionSearch(
        build_problem(
            equation, conditions, parameters={"a": "Uniform(0, 1)", "b": "Uniform(0, 3)"}
        )._inverse_problem.systems[0]
    )
    (branch,) = search.find_new_branches({"a": 0.53, "b": 1.7})
    for a, b in [(0.21, 0.5), (0.82, 2.7), (0.06, 1.0)]:
        kirchhoff = (2 + 2 * b) * (np.minimum(X, a) + np.maximum(X - a, 0) / 5) / (a + (1 - a) / 5)
        solution = branch.solve({"a": a, "b": b}).evaluate_mean(Functionals.from_points(X[:, None]))
        np.testing.assert_allclose(solution, (np.sqrt(1 + 2 * b * kirchhoff) - 1) / b, atol=5e-3)
        assert search.find_new_branches({"a": a, "b": b}) == []


def test_fit_survives_states_between_draws_that_lie_beyond_a_curved_fold(monkeypatch):
    measurements = make_bratu_measurements(4.76, 0.05)
    problem = make_bratu_problem(measurements, 0.05, solver={"branches": "first"}, sampler={"draws": 400})
    # With one parameter the solvable states are convex, so the test stretches the step towards the fold instead.
    monkeypatch.setattr(parameters, "_REFINEMENT_POINT_FRACTION", 30.0)
    monkeypatch.setattr(parameters, "select_edge_draws", lambda states, _: [states.max(axis=0)])
    posterior = probpde.infer(problem)
    c, lam, log_density = compute_bratu_posterior(measurements, 0.05)
    is_lower = c < C_AT_FOLD
    mean, sd = compute_moments(lam[is_lower], log_density[is_lower])
    assert posterior.draws["lam"].mean() == pytest.approx(mean, abs=0.3 * sd)
