import pickle

import emcee
import numpy as np
import pytest
import scipy.stats
from helpers import (
    FIN_X,
    assert_moments_match,
    build_fin_grid,
    build_fin_problem,
    build_problem,
    compute_fin_solution,
    compute_moments,
    get_warning_codes,
    simulate_fin_measurements,
)
from hypothesis import given
from hypothesis import strategies as st
from test_docs import read_code_blocks

import probpde
from probpde.inference.density.likelihood import MeasurementCovariance
from probpde.inference.density.noise_covariance import NoiseWhitening
from probpde.inference.sampling.convergence import estimate_pareto_k

MEASUREMENTS = simulate_fin_measurements()["u"]


def compute_fin_log_posterior():
    rate, base, log_prior, predicted = build_fin_grid()
    return rate, base, log_prior - (((MEASUREMENTS - predicted) / 0.02) ** 2).sum(axis=-1) / 2


@pytest.mark.parametrize("method", ["auto", "importance", "smc", "mcmc", "laplace"])
def test_each_sampler_matches_the_exact_posterior(method):
    rate, base, log_density = compute_fin_log_posterior()
    posterior = probpde.infer(build_fin_problem(sampler={"method": method}))
    assert_moments_match(posterior.draws["rate"], *compute_moments(rate, log_density))
    assert_moments_match(posterior.draws["base"], *compute_moments(base, log_density))
    assert not posterior.warnings
    assert posterior.summary()["ess"].min() >= 1000


def test_unknown_noise_is_estimated_jointly_with_parameters():
    rate, _, log_prior, predicted = build_fin_grid()
    squares = ((MEASUREMENTS - predicted) ** 2).sum(axis=-1)
    log_density = log_prior - len(MEASUREMENTS) / 2 * np.log(squares)
    posterior = probpde.infer(build_fin_problem({"file": simulate_fin_measurements()}))
    assert_moments_match(posterior.draws["rate"], *compute_moments(rate, log_density))
    assert np.mean(posterior.draws["noise"] ** 2) == pytest.approx(
        compute_moments(squares / 7, log_density)[0], rel=0.06
    )


def test_noise_formula_may_use_columns_and_predicted_value():
    rate, _, log_prior, predicted = build_fin_grid()
    sd = 0.01 * predicted + 0.02 * FIN_X
    log_density = log_prior + scipy.stats.norm.logpdf(MEASUREMENTS, predicted, sd).sum(axis=-1)
    block = {"file": {**simulate_fin_measurements(), "extra_sd": FIN_X / 50}, "noise": "0.01*predicted + extra_sd"}
    assert_moments_match(probpde.infer(build_fin_problem(block)).draws["rate"], *compute_moments(rate, log_density))


def test_posterior_is_exact_with_parameters_in_nonlinear_observation_and_its_location():
    shift, gain = np.meshgrid(np.linspace(-0.05, 0.05, 301), np.linspace(0.8, 1.2, 301))
    log_measurements = np.log(compute_fin_solution(FIN_X + 0.01, 6, 2)) + np.random.default_rng(0).normal(0, 0.01, 9)
    predicted = gain[..., None] * np.log(compute_fin_solution(FIN_X + shift[..., None], 6, 2))
    log_density = -(((log_measurements - predicted) / 0.01) ** 2).sum(axis=-1) / 2 - ((gain - 1) / 0.3) ** 2 / 2
    block = {"file": {"depth": FIN_X, "v": log_measurements}, "observe": "gain*log(u)", "value": "v", "noise": 0.01}
    posterior = probpde.infer(
        build_fin_problem(
            block | {"at": {"x": "depth + shift"}},
            parameters={"shift": "Uniform(-0.05, 0.05)", "gain": "Normal(1, 0.3)"},
            define={"rate": 6, "base": 2},
        )
    )
    assert_moments_match(posterior.draws["shift"], *compute_moments(shift, log_density))
    assert_moments_match(posterior.draws["gain"], *compute_moments(gain, log_density))


def test_predictions_match_exact_posterior():
    rate, base, log_density = compute_fin_log_posterior()
    predict = {
        "flux": {"observe": "dn(u)", "at": {"x": 0}},
        "depth": "1/sqrt(rate)",
        "insulated": {"observe": "u_x", "at": {"x": 1}},
    }
    posterior = probpde.infer(build_fin_problem(predict=predict))
    assert_moments_match(
        posterior.draws["flux"], *compute_moments(base * np.sqrt(rate) * np.tanh(np.sqrt(rate)), log_density)
    )
    assert_moments_match(posterior.draws["depth"], *compute_moments(rate**-0.5, log_density))
    assert np.abs(posterior.draws["insulated"]).max() < 1e-4


def test_posterior_of_many_linear_parameters_matches_linear_regression():
    generator = np.random.default_rng(0)
    count = 12
    x = generator.random(3000)
    wavenumbers = np.arange(1, count + 1)
    design_matrix = np.sin(np.pi * np.outer(x, wavenumbers)) / (np.pi * wavenumbers) ** 2
    measurements = design_matrix @ generator.normal(size=count) + generator.normal(0, 1e-3, len(x))
    covariance = np.linalg.inv(design_matrix.T @ design_matrix / 1e-6 + np.eye(count))
    equation = "-u_xx = " + " + ".join(f"a{k}*sin({k}*pi*x)" for k in wavenumbers)
    priors = {f"a{k}": "Normal(0, 1)" for k in wavenumbers}
    posterior = probpde.infer(
        build_problem(equation, parameters=priors, data={"file": {"x": x, "u": measurements}, "noise": 1e-3})
    )
    for name, mean, variance in zip(
        priors, covariance @ design_matrix.T @ measurements / 1e-6, np.diagonal(covariance), strict=True
    ):
        assert_moments_match(posterior.draws[name], mean, np.sqrt(variance), shift=0.25)


def compute_exact_solution(theta, x):
    """The solution of −θ u'' = 1/(0.2 + x)² with homogeneous Dirichlet conditions."""
    return (np.log(1 + x / 0.2) - x * np.log(6)) / theta


def build_coarse_problem(measurements, points, noise=5e-5, **sampler):
    return build_problem(
        "-theta*u_xx = 1/(0.2 + x)^2",
        parameters={"theta": "LogNormal(0, 0.3)"},
        data={"file": {"x": FIN_X, "u": measurements}, "noise": noise},
        solver={"points": points, "kernel": "matern72"},
        sampler=sampler,
    )


def test_posterior_converges_to_exact_one_under_refinement():
    measurements = compute_exact_solution(1.2, FIN_X) + np.random.default_rng(1).normal(0, 5e-5, 9)
    theta = np.linspace(1.199, 1.201, 2001)
    misfit = (((measurements - compute_exact_solution(theta[:, None], FIN_X)) / 5e-5) ** 2).sum(axis=1)
    mean, sd = compute_moments(theta, -misfit / 2 - np.log(theta) - (np.log(theta) / 0.3) ** 2 / 2)
    rows = [
        probpde.infer(build_coarse_problem(measurements, points)).summary().loc["theta"] for points in (4, 8, 16, 64)
    ]
    assert all(abs(row["mean"] - mean) < 2 * row["sd"] for row in rows)
    assert rows[0]["sd"] > rows[1]["sd"] > rows[2]["sd"] > 0.95 * sd
    assert rows[0]["solver_share"] > 0.9
    assert rows[0]["solver_share"] == pytest.approx(1 - (sd / rows[0]["sd"]) ** 2, abs=0.01)
    assert rows[-1]["solver_share"] < 0.01
    assert (rows[-1]["mean"], rows[-1]["sd"]) == (pytest.approx(mean, abs=0.1 * sd), pytest.approx(sd, rel=0.05))


def estimate_coverage(max_count, noise, likelihood, threshold):
    """Return the fraction of simulated data sets whose 95% credible interval contains the true θ.

    The simulation stops before `max_count` once a binomial test at the 1% level shows on which side of `threshold`
    the coverage lies.
    """
    generator = np.random.default_rng(0)
    covered_count = 0
    for count in range(1, max_count + 1):
        theta = generator.lognormal(0, 0.3)
        measurements = compute_exact_solution(theta, FIN_X) + generator.normal(0, 5e-5, 9)
        draws = probpde.infer(build_coarse_problem(measurements, 5, noise, likelihood=likelihood, draws=400)).draws[
            "theta"
        ]
        covered_count += 0.025 < np.mean(draws < theta) < 0.975
        binomial = scipy.stats.binom(count, threshold)
        if min(binomial.cdf(covered_count), binomial.sf(covered_count - 1)) < 0.01:
            break
    return covered_count / count


def test_marginal_intervals_are_calibrated_on_coarse_grid():
    assert estimate_coverage(200, 5e-5, "marginal", threshold=0.9) >= 0.9


def test_plug_in_intervals_undercover_on_coarse_grid():
    assert estimate_coverage(50, 5e-5, "plug-in", threshold=0.2) <= 0.2


def test_marginal_intervals_are_calibrated_on_coarse_grid_with_unknown_noise():
    assert estimate_coverage(60, None, "marginal", threshold=0.9) >= 0.9


def test_coarse_grid_raises_warning():
    assert get_warning_codes(probpde.infer(build_coarse_problem(compute_exact_solution(1, FIN_X), 5))) == {
        "coarse-solver"
    }
    assert "plug-in" in get_warning_codes(
        probpde.infer(build_coarse_problem(compute_exact_solution(1, FIN_X), 5, likelihood="plug-in"))
    )


def build_parabola_problem(equation, parameters, value=0.25, noise=0.01, **overrides):
    """One measurement at the midpoint, where −u'' = s gives u = s/8."""
    return build_problem(
        equation, parameters=parameters, data={"file": {"x": [0.5], "u": [value]}, "noise": noise}, **overrides
    )


def test_bimodal_posterior_has_exact_mode_weights():
    posterior = probpde.infer(build_parabola_problem("-u_xx = a^2", {"a": "Normal(0.3, 1)"}))
    a = np.linspace(-3, 3, 20_001)
    log_density = -(((a**2 / 8 - 0.25) / 0.01) ** 2) / 2 - (a - 0.3) ** 2 / 2
    assert np.mean(posterior.draws["a"] > 0) == pytest.approx(compute_moments(a > 0, log_density)[0], abs=0.03)
    assert get_warning_codes(posterior) == {"multimodal"}


def test_draws_cover_whole_curved_ridge():
    posterior = probpde.infer(
        build_parabola_problem("-k*u_xx = q", {"k": "LogUniform(0.3, 6)", "q": "Normal(0, 20)"}, noise=1e-3)
    )
    k = np.linspace(0.3, 6, 2001)
    assert_moments_match(posterior.draws["k"], *compute_moments(k, -((2 * k / 20) ** 2) / 2))
    assert get_warning_codes(posterior) == {"unidentifiable"}


def test_posterior_is_exact_on_plateau_and_at_prior_bound():
    k = np.geomspace(0.01, 1e4, 20_001)
    posterior = probpde.infer(build_parabola_problem("-k*u_xx = 8", {"k": "LogUniform(0.01, 1e4)"}, value=0.03))
    assert_moments_match(
        np.log(posterior.draws["k"]), *compute_moments(np.log(k), -(((1 / k - 0.03) / 0.01) ** 2) / 2), ratio=1.15
    )
    s = np.linspace(0, 1.8, 20_001)
    posterior = probpde.infer(build_parabola_problem("-u_xx = s", {"s": "Uniform(0, 1.8)"}))
    assert_moments_match(posterior.draws["s"], *compute_moments(s, -(((s / 8 - 0.25) / 0.01) ** 2) / 2))
    assert "prior-edge" in get_warning_codes(posterior)


def test_posterior_is_exact_under_very_wide_prior():
    assert_moments_match(
        probpde.infer(build_parabola_problem("-u_xx = s", {"s": "Normal(0, 1e7)"})).draws["s"], 2, 0.08
    )


def test_poor_fit_is_reported_and_result_stays_verified():
    posterior = probpde.infer(build_fin_problem({"file": simulate_fin_measurements(noise=0.1), "noise": 0.02}))
    assert posterior.verified
    assert get_warning_codes(posterior) == {"poor-fit"}


def test_solve_failure_inside_posterior_is_unresolved():
    with pytest.raises(probpde.UnresolvedError, match="no finite value"):
        probpde.infer(
            build_parabola_problem(
                "-u_xx = sqrt(s)", {"s": "Normal(0, 1)"}, value=0.03, noise=0.05, sampler={"method": "importance"}
            )
        )


def test_laplace_sampler_is_unresolved_for_non_gaussian_posterior():
    with pytest.raises(probpde.UnresolvedError, match="Gaussian"):
        probpde.infer(
            build_parabola_problem(
                "-k*u_xx = 8", {"k": "LogUniform(0.01, 1e4)"}, value=0.03, sampler={"method": "laplace"}
            )
        )


def test_seed_determines_draws():
    first, repeated, other = (
        probpde.infer(build_fin_problem(sampler={"seed": seed, "draws": 500})).draws["rate"] for seed in (1, 1, 2)
    )
    assert len(first) == 500
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_likelihood_is_exact_picklable_and_runs_in_emcee():
    log_likelihood = pickle.loads(pickle.dumps(probpde.likelihood(build_fin_problem())))
    assert log_likelihood.names == ("rate", "base")
    exact = scipy.stats.norm.logpdf(MEASUREMENTS, compute_fin_solution(FIN_X, 5.5, 2.1), 0.02).sum()
    assert log_likelihood([5.5, 2.1]) == log_likelihood({"base": 2.1, "rate": 5.5}) == pytest.approx(exact, abs=0.02)
    assert log_likelihood([-1, 2]) == -np.inf
    sampler = emcee.EnsembleSampler(10, 2, log_likelihood, moves=emcee.moves.DEMove())
    start = np.random.default_rng(0).normal([6, 2], [0.1, 0.02], (10, 2))
    sampler.run_mcmc(emcee.State(start, random_state=np.random.RandomState(0).get_state()), 300)
    rate, _, log_density = compute_fin_log_posterior()
    assert_moments_match(
        sampler.get_chain(discard=50)[..., 0], *compute_moments(rate, log_density), shift=0.4, ratio=1.3
    )


def test_documented_emcee_example_gives_exact_posterior():
    names = {}
    k = np.linspace(2.3, 2.7, 4001)
    for block in read_code_blocks("docs/reference/python.md", "python")[::2]:
        seeded = "emcee.State(start, random_state=np.random.RandomState(0).get_state()),"
        exec(block.replace("run_mcmc(start,", f"run_mcmc({seeded}"), names)
    x, measurements = names["x"], names["measurements"]["u"].to_numpy()
    misfit = (((measurements - x * (1 - x) / (2 * k[:, None])) / 0.001) ** 2).sum(axis=1)
    assert_moments_match(names["k"], *compute_moments(k, -misfit / 2 - np.log(k)), shift=0.4, ratio=1.3)


@given(st.integers(0, 10_000), st.integers(0, 9))
def test_low_rank_covariance_matches_scipy(seed, rank):
    generator = np.random.default_rng(seed)
    variance = generator.uniform(0.1, 2, 6)
    factor = 3 * generator.normal(size=(6, rank))
    residual = generator.normal(size=6)
    covariance = MeasurementCovariance(NoiseWhitening(np.sqrt(variance)[None]), factor)
    log_density = -0.5 * (
        covariance.compute_misfits(residual[None]) + covariance.log_determinant + 6 * np.log(2 * np.pi)
    )
    assert log_density[0] == pytest.approx(
        scipy.stats.multivariate_normal(cov=np.diag(variance) + factor @ factor.T).logpdf(residual)
    )


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9])
def test_pareto_k_matches_arviz(shape):
    from arviz_stats.base import array_stats

    weights = scipy.stats.genpareto(shape).rvs(4000, random_state=0)
    assert estimate_pareto_k(weights) == pytest.approx(float(array_stats.psislw(-np.log(weights))[1]), abs=0.02)
