"""Each sampler against a closed form, and the default sampler against quadrature on difficult posteriors."""

import numpy as np
import pytest
import scipy.stats
from helpers import assert_moments_match, build_fin_problem, build_problem, compute_fin_solution, get_warning_codes
from scipy import special

import probpde
from probpde.inference.sampling.convergence import are_weights_reliable, compute_mixing_diagnostics, estimate_pareto_k

normal_logpdf = scipy.stats.norm.logpdf


def make_midpoint_data(measurement, noise, **options):
    """Return a data block with one measurement at x = 0.5, where −u'' = 8 s gives u = s."""
    return {"file": {"x": [0.5], "u": [measurement]}, "noise": noise, **options}


def assert_matches_quadrature(posterior, axes, log_density, max_ks_distance=0.04):
    """Compare the marginals and the evidence with those of `log_density` on the grid that `axes` spans."""
    log_spacings = [np.log(np.gradient(grid)) for grid in axes.values()]
    log_masses = log_density(*np.meshgrid(*axes.values(), indexing="ij", sparse=True))
    log_masses = log_masses + sum(np.meshgrid(*log_spacings, indexing="ij"))
    for index, (name, grid) in enumerate(axes.items()):
        masses = np.moveaxis(special.softmax(log_masses), index, 0).reshape(len(grid), -1).sum(axis=1)
        ranks = np.interp(posterior.draws[name], grid, np.cumsum(masses) - masses / 2)
        assert scipy.stats.kstest(ranks, "uniform").statistic < max_ks_distance
    inferred = posterior._inference
    assert inferred.log_evidence == pytest.approx(
        special.logsumexp(log_masses), abs=0.01 + 4 * inferred.log_evidence_error
    )


@pytest.mark.parametrize("method", ["importance", "smc", "mcmc", "laplace"])
def test_each_sampler_matches_posterior_and_evidence_of_linear_regression(method):
    x = np.linspace(0.1, 0.9, 7)
    prior = np.diag([4.0, 9.0])
    design_matrix = np.c_[x * (1 - x) / 2, x * (1 - x**2) / 6]
    measurements = design_matrix @ [1, 2] + np.random.default_rng(0).normal(0, 0.01, 7)
    covariance = np.linalg.inv(design_matrix.T @ design_matrix / 1e-4 + np.linalg.inv(prior))
    posterior = probpde.infer(
        build_problem(
            "-u_xx = a + b*x",
            parameters={"a": "Normal(0, 2)", "b": "Normal(0, 3)"},
            data={"file": {"x": x, "u": measurements}, "noise": 0.01},
            sampler={"method": method},
        )
    )
    inferred = posterior._inference
    draws = np.array([posterior.draws["a"], posterior.draws["b"]])
    assert inferred.sampler["method"] == method
    means = covariance @ design_matrix.T @ measurements / 1e-4
    for parameter_draws, mean, variance in zip(draws, means, np.diag(covariance), strict=True):
        assert_moments_match(parameter_draws, mean, np.sqrt(variance), shift=0.1, ratio=1.06)
    np.testing.assert_allclose(np.cov(draws), covariance, rtol=0.12)
    exact = scipy.stats.multivariate_normal(cov=design_matrix @ prior @ design_matrix.T + 1e-4 * np.eye(7)).logpdf(
        measurements
    )
    assert 0 < inferred.log_evidence_error < 0.03
    assert inferred.log_evidence == pytest.approx(exact, abs=4 * inferred.log_evidence_error + 0.002)


def test_mixing_check_rejects_r_hat_above_the_published_threshold():
    draws = np.random.default_rng(0).normal(size=(40, 200))
    assert compute_mixing_diagnostics(draws[None]).check_mixing() is None
    draws[::2] += 0.33
    diagnostics = compute_mixing_diagnostics(draws[None])
    assert min(diagnostics.min_bulk_ess, diagnostics.tail_ess) > 400
    assert 1.01 < diagnostics.r_hat < 1.02
    assert "have not mixed" in diagnostics.check_mixing().message


def test_mixing_check_rejects_chains_that_stick_in_the_tail():
    draws = np.random.default_rng(0).normal(size=(4, 4000))
    # Each half chain visits the upper tail only once, in a single run of draws.
    for half in draws.reshape(8, -1):
        order = np.argsort(half > np.quantile(half, 0.95), stable=True)
        half[:] = np.roll(half[order], 1000)
    diagnostics = compute_mixing_diagnostics(draws[None])
    assert diagnostics.r_hat < 1.01
    assert diagnostics.tail_ess < 400 < diagnostics.min_bulk_ess
    assert "tail ESS" in diagnostics.check_mixing().message


@pytest.mark.parametrize(("sample_size", "expected"), [(100, False), (10_000, True)])
def test_pareto_threshold_depends_on_sample_size(sample_size, expected):
    weights = scipy.stats.genpareto.ppf((np.arange(sample_size) + 0.5) / sample_size, 0.62)
    assert 0.5 < estimate_pareto_k(weights) < 0.7
    assert are_weights_reliable(weights / weights.sum()) == expected


def test_evidence_error_matches_sd_over_seeds():
    fits = [probpde.infer(build_fin_problem(sampler={"seed": seed, "draws": 100}))._inference for seed in range(8)]
    evidence_sd = np.std([fit.log_evidence for fit in fits], ddof=1)
    assert 0.4 < evidence_sd / np.mean([fit.log_evidence_error for fit in fits]) < 2


def test_default_sampler_weights_four_unequal_modes():
    data = {"file": {"x": [0.25, 0.75], "u": [0.421875, 0.515625]}, "noise": 0.002}
    priors = {"a": "Normal(0.5, 1)", "b": "Normal(-0.6, 1)"}
    grid = np.linspace(-1.7, 1.7, 801)

    def log_density(a, b):
        residuals = (0.09375 * (a**2 - 2) + weight * (b**2 - 1) for weight in (0.234375, 0.328125))
        return (
            normal_logpdf(a, 0.5)
            + normal_logpdf(b, -0.6)
            + sum(normal_logpdf(residual, 0, 0.002) for residual in residuals)
        )

    posterior = probpde.infer(build_problem("-u_xx = a^2 + 6*b^2*x", parameters=priors, data=data))
    assert_matches_quadrature(posterior, {"a": grid, "b": grid}, log_density)
    assert get_warning_codes(posterior) == {"multimodal"}


def test_default_sampler_finds_twenty_modes():
    posterior = probpde.infer(
        build_problem("-u_xx = 8*sin(a)", parameters={"a": "Normal(0, 8)"}, data=make_midpoint_data(0.3, 0.01))
    )
    grid = np.linspace(-40, 40, 80_001)
    assert_matches_quadrature(
        posterior, {"a": grid}, lambda a: normal_logpdf(np.sin(a), 0.3, 0.01) + normal_logpdf(a, 0, 8)
    )


def test_default_sampler_finds_modes_of_parameter_that_needs_no_solve():
    data = [make_midpoint_data(0.5, 0.01, observe="u*sin(a^2)", value="u"), make_midpoint_data(1, 0.02)]
    posterior = probpde.infer(
        build_problem("-u_xx = 8*s", parameters={"s": "Normal(1, 1)", "a": "Uniform(0, 3)"}, data=data)
    )
    assert_matches_quadrature(
        posterior,
        {"a": np.linspace(0, 3, 5001), "s": np.linspace(0.85, 1.15, 101)},
        lambda a, s: (
            normal_logpdf(s * np.sin(a**2), 0.5, 0.01) + normal_logpdf(s, 1, 0.02) + normal_logpdf(s, 1) - np.log(3)
        ),
    )


def test_default_sampler_covers_funnel_of_unknown_noise_with_few_solves():
    x = np.array([0.2, 0.7])
    measurements = np.array([0.161, 0.2125])
    posterior = probpde.infer(
        build_problem("-u_xx = s", parameters={"s": "Normal(0, 10)"}, data={"file": {"x": x, "u": measurements}})
    )
    axes = {
        "s": 2 + np.sinh(np.linspace(-11, 11, 2000)) / 1000,
        "noise": measurements.std() * np.geomspace(1e-6, 10, 400),
    }

    def log_density(s, noise):
        log_likelihood = sum(
            normal_logpdf(u, s * point * (1 - point) / 2, noise) for point, u in zip(x, measurements, strict=True)
        )
        return log_likelihood + normal_logpdf(s, 0, 10) - np.log(noise * np.log(1e7))

    assert_matches_quadrature(posterior, axes, log_density)
    assert posterior._inference.solve_count < 400


def test_default_sampler_covers_half_cauchy_tail():
    posterior = probpde.infer(
        build_problem("-k*u_xx = 8", parameters={"k": "HalfCauchy(1)"}, data=make_midpoint_data(0.04, 0.02))
    )
    grid = np.geomspace(1e-3, 1e9, 20_001)
    assert_matches_quadrature(
        posterior, {"k": grid}, lambda k: scipy.stats.halfcauchy.logpdf(k) + normal_logpdf(1 / k, 0.04, 0.02)
    )


def test_default_sampler_covers_posterior_in_corner_of_prior():
    priors = {"a": "Uniform(0, 1)", "b": "Beta(0.5, 0.5)"}
    grid = 1 - np.geomspace(0.3, 1e-10, 800)
    posterior = probpde.infer(
        build_problem("-u_xx = 8*(a + b)", parameters=priors, data=make_midpoint_data(2.02, 0.01))
    )
    assert_matches_quadrature(
        posterior,
        {"a": grid, "b": grid},
        lambda a, b: scipy.stats.beta.logpdf(b, 0.5, 0.5) + normal_logpdf(a + b, 2.02, 0.01),
    )
    assert get_warning_codes(posterior) == {"prior-edge"}


def make_ring_problem(method):
    priors = {"a": "Normal(0.5, 1)", "b": "Normal(0, 1)"}
    return build_problem(
        "-u_xx = 8*(a^2 + b^2)", parameters=priors, data=make_midpoint_data(1.5, 0.02), sampler={"method": method}
    )


def test_default_sampler_falls_back_to_smc_when_importance_sampling_fails():
    with pytest.raises(probpde.UnresolvedError, match=r"too uneven|misses part of a ridge"):
        probpde.infer(make_ring_problem("importance"))
    posterior = probpde.infer(make_ring_problem("auto"))
    grid = np.linspace(-1.4, 1.4, 801)
    assert posterior._inference.sampler["method"] == "smc"
    assert_matches_quadrature(
        posterior,
        {"a": grid, "b": grid},
        lambda a, b: normal_logpdf(a, 0.5) + normal_logpdf(b) + normal_logpdf(a**2 + b**2, 1.5, 0.02),
        max_ks_distance=0.05,
    )


@pytest.mark.parametrize(
    ("observe", "prior"), [("u + effect_size", "Normal(0, 0.1)"), ("u*(1 + effect_size)", "Normal(0, 0.1)")]
)
def test_per_sensor_offsets_and_gains_need_no_extra_solves(observe, prior):
    generator = np.random.default_rng(3)
    rate = np.linspace(4, 9, 501)
    x = generator.uniform(0.05, 0.95, (40, 4))

    def compute_effect_sd(exact):
        return 0.1 * (exact if "*" in observe else np.ones_like(exact))

    measurements = compute_fin_solution(x, 6, 2) + compute_effect_sd(compute_fin_solution(x, 6, 2)) * generator.normal(
        size=(40, 1)
    )
    measurements += generator.normal(0, 0.02, x.shape)
    table = {"x": x.ravel(), "y": measurements.ravel(), "sensor": np.repeat(np.arange(40), 4)}
    posterior = probpde.infer(
        build_fin_problem(
            {"file": table, "observe": observe, "value": "y", "noise": 0.02},
            parameters={"rate": "Uniform(4, 9)", "effect_size": {"prior": prior, "per": "sensor"}},
            define={"base": 2},
        )
    )
    exact = compute_fin_solution(x, rate[:, None, None], 2)
    covariances = 0.02**2 * np.eye(4) + compute_effect_sd(exact)[..., None] * compute_effect_sd(exact)[..., None, :]
    residuals = measurements - exact
    misfits = (residuals * np.linalg.solve(covariances, residuals[..., None])[..., 0]).sum(axis=-1)
    log_densities = -0.5 * (misfits + np.linalg.slogdet(2 * np.pi * covariances)[1]).sum(axis=1) - np.log(5)
    assert_matches_quadrature(posterior, {"rate": rate}, lambda _: log_densities)
    assert posterior._inference.solve_count < 250


@pytest.mark.parametrize(
    ("equation", "priors", "combination", "value"),
    [
        ("-k*u_xx = 8*q", {"k": "LogUniform(0.3, 6)", "q": "Normal(0, 20)"}, "q/k", 2),
        ("-u_xx = 8*a^2*b", {"a": "LogNormal(0, 0.5)", "b": "LogNormal(0, 2)"}, "b*a^2", 2),
        ("-u_xx = 8*(b - 3*a)", {"a": "Normal(0, 1)", "b": "Normal(0, 5)"}, "b - 3*a", 2),
        ("-u_xx = 8*(1/a + 1/b)", {"a": "LogUniform(0.7, 3)", "b": "LogUniform(0.3, 9)"}, "1/b + 1/a", 2),
    ],
)
def test_unidentifiable_warning_names_the_identified_combination(equation, priors, combination, value):
    posterior = probpde.infer(build_problem(equation, parameters=priors, data=make_midpoint_data(value, 0.01)))
    assert get_warning_codes(posterior) == {"unidentifiable"}
    assert f"They do fix {combination} = " in posterior.warnings[0].message
    assert list(posterior._inference.combinations) == [combination]
    assert_moments_match(posterior._inference.combinations[combination], value, 0.01)


def test_unidentifiable_warning_names_no_combination_for_unused_parameter():
    posterior = probpde.infer(
        build_fin_problem(parameters={"rate": "LogNormal(1, 1)", "base": "Normal(0, 5)", "idle": "Normal(0, 1)"})
    )
    assert (
        posterior.warnings[0].message
        == "The measurements do not constrain idle: the priors decide. Fix one, or measure more."
    )
