"""Fits of many specimens, against closed forms and nested quadrature."""

import pickle

import numpy as np
import pytest
from helpers import assert_moments_match, build_problem, compute_fin_solution, compute_moments
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import probpde
from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.specimens.fit import SpecimenFit
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.polynomial import fit_polynomial
from probpde.inference.specimens.residuals import iterate_misfit_warnings
from probpde.inference.specimens.sensitivity import Sensitivities
from probpde.inference.specimens.small_matrices import factorise_cholesky, solve_lower, solve_transposed
from probpde.inference.specimens.validation import validate_surrogate
from probpde.model.building.regrouping import expand_specimens
from probpde.parallel.progress import ignore_progress

X = np.array([0.25, 0.5, 1.0])
NOISE = 0.02
FIN_CONDITIONS = {"x = 0": "u = 1", "x = 1": "u_x = 0"}
POPULATION = {"mu": "Normal(1, 1)", "tau": "HalfNormal(0.5)"}
STATED_NOISE = {"noise": NOISE, "correlation": "none", "distribution": "normal"}
MU = np.linspace(-1, 3, 401)
TAU = (np.arange(130) + 0.5) * 0.01


def simulate_fins(log_rates, seed=0):
    sample = np.repeat(np.arange(len(log_rates)), len(X))
    x = np.tile(X, len(log_rates))
    noise = np.random.default_rng(seed).normal(0, NOISE, len(x))
    return {"sample": sample, "x": x, "u": compute_fin_solution(x, np.exp(log_rates[sample]), 1) + noise}


def build_fin_population(table, block=STATED_NOISE, **overrides):
    parameters = POPULATION | {"rate": {"prior": "LogNormal(mu, tau)", "per": "sample"}}
    return build_problem(
        "u_xx = rate*u", FIN_CONDITIONS, parameters=parameters, data=block | {"file": table}, **overrides
    )


def integrate_fins(table):
    """Return the log of the prior times the likelihood on the grid of `MU` and `TAU`."""
    log_rates = np.linspace(-1, 3, 801)
    fitted = compute_fin_solution(X, np.exp(log_rates)[:, None], 1)
    likelihoods = stats.norm.pdf(table["u"].reshape(-1, 1, len(X)), fitted, NOISE).prod(axis=-1)
    offsets = np.arange(-800, 801) * 0.005
    log_density = stats.norm.logpdf(MU, 1, 1)[:, None] + stats.halfnorm.logpdf(TAU, scale=0.5)
    for index, tau in enumerate(TAU):
        kernel = 0.005 * stats.norm.pdf(offsets, 0, tau)
        marginals = np.lib.stride_tricks.sliding_window_view(kernel, 801)[::-2] @ likelihoods.T
        log_density[:, index] += np.log(marginals + 1e-300).sum(axis=1)
    return log_density


def assert_population_matches(posterior, log_density):
    assert_moments_match(posterior.draws["mu"], *compute_moments(MU, special.logsumexp(log_density, axis=1)))
    assert_moments_match(posterior.draws["tau"], *compute_moments(TAU, special.logsumexp(log_density, axis=0)))
    log_evidence = special.logsumexp(log_density) + np.log((MU[1] - MU[0]) * (TAU[1] - TAU[0]))
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.15)


def test_population_in_a_funnel_matches_quadrature_and_reopens(tmp_path):
    table = simulate_fins(np.random.default_rng(1).normal(1, 0.03, 30))
    predict = {"tip": {"observe": "u", "at": {"x": 1}}, "median": "exp(mu)"}
    posterior = probpde.infer(build_fin_population(table, predict=predict), workers=1)
    assert_population_matches(posterior, integrate_fins(table))
    assert posterior.draws["tip[7]"] == pytest.approx(compute_fin_solution(1, posterior.draws["rate[7]"], 1), abs=1e-3)
    assert posterior.draws["median"] == pytest.approx(np.exp(posterior.draws["mu"]))
    assert len(repr(posterior).splitlines()) < 20

    posterior.save(tmp_path)
    saved = probpde.load_result(tmp_path)
    variable = saved.to_arviz()["posterior"]["rate"]
    assert variable.dims == ("chain", "draw", "sample")
    assert np.array_equal(variable.sel(sample="7")[0], posterior.draws["rate[7]"])
    assert np.array_equal(saved.draws["tip[7]"], posterior.draws["tip[7]"])
    assert saved.table().equals(posterior.table())
    assert saved.problem.parameters[:4] == ("mu", "tau", "rate[0]", "rate[1]")


def test_experiments_that_spell_out_a_population_are_fitted_as_specimens():
    table = simulate_fins(np.random.default_rng(2).normal(1, 0.4, 6))
    experiments = {f"s{index}": {"parameters": {"z": "Normal(0, 1)"}} for index in range(6)}
    data = [
        STATED_NOISE | {"file": table, "where": f"sample = {index}", "experiment": f"s{index}"} for index in range(6)
    ]
    problem = build_problem(
        "u_xx = exp(mu + tau*z)*u",
        FIN_CONDITIONS,
        parameters=POPULATION,
        experiments=experiments,
        data=data,
        predict={"third": {"observe": "mu + tau*z", "experiment": "s2"}},
    )
    posterior = probpde.infer(problem, workers=1)
    draws = posterior.draws
    assert_population_matches(posterior, integrate_fins(table))
    assert draws["third"] == pytest.approx(draws["mu"] + draws["tau"] * draws["z[s2]"])
    assert "z[s2]" in posterior.to_arviz()["posterior"]


def test_linear_model_with_a_covariate_and_two_local_parameters_matches_closed_form():
    # u = a + (b + g·load)·x, with ragged rows and a shared g.
    generator = np.random.default_rng(3)
    count = 60
    sample = np.repeat(np.arange(count), generator.integers(2, 6, count))
    x = generator.uniform(0, 1, len(sample))
    load = generator.uniform(1, 3, count)[sample]
    indicators = np.eye(count)[sample]
    design = np.column_stack([np.ones_like(x), load * x, indicators, indicators * x[:, None]])
    prior_sds = np.r_[2.0, 1.0, np.full(count, 0.2), np.full(count, 0.1)]
    u = design @ (prior_sds * generator.standard_normal(len(prior_sds))) + generator.normal(0, NOISE, len(x))
    parameters = {
        "m": "Normal(0, 2)",
        "g": "Normal(0, 1)",
        "a": {"prior": "Normal(m, 0.2)", "per": "sample"},
        "b": {"prior": "Normal(0, 0.1)", "per": "sample"},
    }
    data = STATED_NOISE | {"file": {"sample": sample, "x": x, "load": load, "u": u}}
    problem = build_problem(
        "u_xx = 0", {"x = 0": "u = a", "x = 1": "u_x = b + g*load"}, parameters=parameters, data=data
    )
    posterior = probpde.infer(problem, workers=1)

    covariance = np.linalg.inv(design.T @ design / NOISE**2 + np.diag(prior_sds**-2))
    mean = covariance @ design.T @ u / NOISE**2
    for name, index in {"m": 0, "g": 1, "b[5]": 2 + count + 5}.items():
        assert_moments_match(posterior.draws[name], mean[index], covariance[index, index] ** 0.5)
    marginal = stats.multivariate_normal(cov=design * prior_sds**2 @ design.T + NOISE**2 * np.eye(len(x)))
    assert posterior.log_evidence == pytest.approx(marginal.logpdf(u), abs=0.2)

    log_likelihood = pickle.loads(pickle.dumps(posterior._create_likelihood()))
    values = dict.fromkeys(log_likelihood.names, 0.0) | {name: draws[0] for name, draws in posterior.draws.items()}
    a, b = (np.array([values[f"{name}[{index}]"] for index in sample]) for name in "ab")
    expected = stats.norm.logpdf(u, a + (b + values["g"] * load) * x, NOISE).sum()
    assert log_likelihood(values) == pytest.approx(expected, abs=0.05)


@np.errstate(all="ignore")
def test_spikes_are_found_and_do_not_inflate_an_unknown_noise():
    table = simulate_fins(np.random.default_rng(4).normal(1, 0.3, 60))
    table["u"][[10, 50, 91, 140]] += [0.5, -0.4, 0.6, -0.5]
    fit = SpecimenFit(build_fin_population(table, block={})._inverse_problem, ignore_progress)
    assert fit.has_noise_defects()
    fit.extend_noise_model()
    is_outlier = fit.model.layout.flatten_rows(fit.model.likelihood.find_outliers(fit.compute_residuals()))
    assert np.flatnonzero(is_outlier).tolist() == [10, 50, 91, 140]
    assert fit.approximation.mode_values["noise"] == pytest.approx(NOISE, rel=0.2)


@np.errstate(all="ignore")
def test_gross_misfit_is_not_verified():
    table = simulate_fins(np.random.default_rng(5).normal(1, 0.3, 10))
    problem = build_fin_population(table, block=STATED_NOISE | {"noise": NOISE / 30})
    fit = SpecimenFit(problem._inverse_problem, ignore_progress)
    (warning,) = iterate_misfit_warnings(fit.model.likelihood, fit.compute_residuals())
    assert warning.code == "unresolved"


@pytest.mark.parametrize("keys", [{"distribution": "StudentT(3)"}, {"correlation": {"along": "x"}}, {}])
def test_likelihood_of_specimens_equals_the_ordinary_one(keys):
    table = simulate_fins(np.array([0.5, 1.0, 1.5]))
    if "correlation" not in keys:
        table["u"] = ["<0.7", *map(str, table["u"][1:-1]), ">0.3"]
    problem = build_fin_population(table, block={"noise": "0.01 + 0.05*predicted"} | keys)
    model = SpecimenModel(problem._inverse_problem)
    ordinary = expand_specimens(problem._inverse_problem, problem._inputs.recording, "this test")
    outputs = compute_fin_solution(table["x"], 3.0, 1)[None]
    values = {"correlation": np.array([0.6])}
    expected = create_likelihood(ordinary, ErrorCovariance.create_zero(outputs.size))(values, outputs)
    values = {"correlation": np.array([[0.6]]), model.likelihood.error_names[0]: np.zeros((1, 1))}
    assert model.likelihood.compute_log_likelihoods(values, outputs.reshape(1, 3, 3)).sum() == pytest.approx(
        expected[0]
    )


@np.errstate(all="ignore")
def test_surrogate_of_a_sharp_front_is_split_and_a_biased_one_is_rejected():
    generator = np.random.default_rng(6)
    sample = np.repeat(np.arange(12), 40)
    x = np.tile(np.linspace(0, 1, 40), 12)
    y = np.tanh(30 * (x - np.linspace(0.1, 0.9, 12)[sample])) + generator.normal(0, NOISE, len(x))
    block = STATED_NOISE | {"file": {"sample": sample, "x": x, "y": y}, "observe": "tanh(30*u)", "value": "y"}
    parameters = {"front": {"prior": "Normal(0.5, 0.3)", "per": "sample"}}
    problem = build_problem("u_xx = 0", "u = x - front", parameters=parameters, data=block)
    fit = SpecimenFit(problem._inverse_problem, ignore_progress)
    assert len(fit.surrogate.pieces) > 1
    assert fit.approximation.mode_values["front"][0] == pytest.approx(np.linspace(0.1, 0.9, 12), abs=0.003)

    draws = fit.approximation.draw_values(20, generator, 1.0)
    sensitivities = Sensitivities(fit.approximation, fit.surrogate)
    arguments = (fit.model, fit.surrogate, draws, sensitivities, fit.solver_checks.forward.statistics, generator)
    assert validate_surrogate(*arguments) is None
    for piece in fit.surrogate.pieces:
        piece._coefficients[0] += NOISE / 10
    assert "no surrogate matched" in validate_surrogate(*arguments).message


def test_calibration_simulates_and_ranks_a_whole_population():
    calibration = probpde.calibrate(build_fin_population(simulate_fins(np.ones(12))), 1, workers=1, strict=False)
    (trial,) = calibration._summary["trials"]
    assert all(0.001 < trial["ranks"]["marginal"][name] < 0.999 for name in ("mu", "tau", "rate"))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 4), st.integers(0, 1000))
def test_small_matrix_solves_match_lapack(size, seed):
    generator = np.random.default_rng(seed)
    roots = generator.standard_normal((5, size, size))
    matrices = roots @ roots.swapaxes(1, 2) + np.eye(size)
    vectors = generator.standard_normal((size, 5))
    factors = factorise_cholesky(np.moveaxis(matrices, 0, -1))
    expected = np.linalg.solve(matrices, vectors.T[..., None])[..., 0].T
    assert solve_transposed(factors, solve_lower(factors, vectors)) == pytest.approx(expected)


def test_sparse_polynomial_gives_each_variable_the_degree_that_it_needs():
    def compute_outputs(points):
        return (np.cos(3 * points[0]) + 0.01 * points[1])[:, None]

    training_points, new_points = np.random.default_rng(0).uniform(-1, 1, (2, 3, 80))
    polynomial = fit_polynomial(training_points, compute_outputs(training_points), np.ones(1), 1e-10)
    assert polynomial.degrees[:, 0].max() >= 10
    assert polynomial.evaluate_basis(new_points).T @ polynomial.coefficients == pytest.approx(
        compute_outputs(new_points), abs=1e-4
    )
