"""The latent split and its pseudo-marginal chains."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from helpers import assert_moments_match, build_problem, compute_moments

import probpde
from probpde.inference.branches import latent_split, pseudo_marginal
from probpde.inference.branches.screening import BranchScreening
from probpde.inference.forward.forward_model import ForwardModel, SolveStatistics

X = np.linspace(0.1, 0.9, 9)
NOISE = 0.01
LARGE_NOISE = 60.0
BOUNDARY_CONDITIONS = {"x = 0": "u = 1", "x = 1": "u = 1/(sqrt(k/2) + 1)"}


def compute_exact_solution(k):
    """Return the solution of u_xx = k·u³ under `BOUNDARY_CONDITIONS`, with shape (len(k), len(X))."""
    return 1 / (np.sqrt(np.c_[k] / 2) * X + 1)


MEASUREMENTS = compute_exact_solution([8.0])[0] + np.random.default_rng(0).normal(0, NOISE, len(X))
CURVATURES = 8 * MEASUREMENTS**3


def make_split_problem(equation="u_xx = k*u^3", conditions=BOUNDARY_CONDITIONS, **options):
    options.setdefault("data", [{"file": {"x": X, "u": MEASUREMENTS}, "noise": NOISE}])
    sampler = {"method": "pseudo-marginal", "draws": 600}
    return build_problem(equation, conditions, parameters={"k": "Uniform(2, 20)"}, sampler=sampler, **options)


@pytest.fixture(scope="module")
def split():
    """The latent split for measurements of the curvature, which is far from linear in the latent values."""
    data = [{"file": {"x": X, "u_xx": CURVATURES}, "observe": "u_xx", "noise": LARGE_NOISE}]
    curvature_problem = make_split_problem(data=data, solver={"points": 6, "branches": "first"})
    return pseudo_marginal._CoarseBranch(BranchScreening(curvature_problem._inverse_problem, str), 0, str).split


def with_wide_prior(split, latent_dimension):
    """A few latent dimensions make quadrature feasible, and a wide prior makes the nonlinearity matter."""
    split = copy.copy(split)
    split.covariance_factor = 2 * np.sin(np.pi * split.solver.points * [1, 2][:latent_dimension])
    return split


def test_conditional_field_has_latent_values_and_satisfies_equation(split):
    split = with_wide_prior(split, 2)
    table = {"x": split.solver.points[:, 0], "u": np.zeros(len(split.covariance_factor))}
    data = [{"file": table, "observe": text, "value": "u", "noise": 1} for text in ("u", "u_xx")]
    observed_problem = replace(
        split.coarse.problem, data_blocks=make_split_problem(data=data)._inverse_problem.data_blocks
    )
    split.coarse = ForwardModel(observed_problem, split.coarse.solvers, SolveStatistics())
    conditional = split.build_conditional({"k": 8.0}, np.array([0.15]))
    latent_states = np.array([[0.7, -0.4]])
    u, u_xx = np.split(conditional.compute_outputs(latent_states)[0], 2)
    np.testing.assert_allclose(u, conditional.latent_mean + split.covariance_factor @ latent_states[0], atol=1e-5)
    np.testing.assert_allclose(u_xx, 8 * u**3, atol=1e-3)


def compute_likelihood_ratios(split, latent_dimension):
    """Return 600 estimates, and the linearised likelihood, each divided by the likelihood from quadrature."""
    conditional = with_wide_prior(split, latent_dimension).build_conditional({"k": 20.0}, np.array([0.15]))
    axis = np.linspace(-6, 6, 241)
    error = conditional.error
    noise = np.full(len(X), LARGE_NOISE)
    nodes = np.stack(np.meshgrid(*[axis] * latent_dimension), axis=-1).reshape(-1, latent_dimension)
    weights = scipy.stats.norm.pdf(nodes).prod(axis=1) * (axis[1] - axis[0]) ** latent_dimension
    conditional_distribution = scipy.stats.multivariate_normal(
        CURVATURES, error.factor @ error.factor.T + np.diag(error.remainder + noise**2)
    )
    integral = weights @ conditional_distribution.pdf(conditional.compute_outputs(nodes))
    linearised_outputs = (
        conditional.outputs_at_mean + (conditional.compute_outputs(1e-6 * nodes) - conditional.outputs_at_mean) / 1e-6
    )
    generator = np.random.default_rng(0)
    estimates = np.exp([conditional.estimate_likelihood(noise, generator).log_likelihood for _ in range(600)])
    return estimates / integral, weights @ conditional_distribution.pdf(linearised_outputs) / integral


@pytest.mark.parametrize("latent_dimension", [1, 2])
def test_likelihood_estimate_is_unbiased_where_linearisation_is_biased(split, latent_dimension):
    ratios, linearised = compute_likelihood_ratios(split, latent_dimension)
    assert abs(ratios.mean() - 1) < 3 * scipy.stats.sem(ratios) < abs(linearised - 1) / 2


def test_likelihood_estimate_from_two_draws_is_unbiased_but_its_logarithm_is_not(split, monkeypatch):
    monkeypatch.setattr(latent_split, "_LAPLACE_DRAW_COUNT", 1)
    monkeypatch.setattr(latent_split, "_PRIOR_DRAW_COUNT", 1)
    ratios, _ = compute_likelihood_ratios(split, 2)
    assert abs(ratios.mean() - 1) < 3 * scipy.stats.sem(ratios) < -np.log(ratios).mean() / 2


def test_pseudo_marginal_chains_match_exact_posterior(monkeypatch):
    monkeypatch.setattr(pseudo_marginal, "_PILOT_COUNT", 200)
    k = np.linspace(2, 20, 2000)
    log_density = -(((compute_exact_solution(k) - MEASUREMENTS) / NOISE) ** 2).sum(axis=1) / 2
    posterior = probpde.infer(make_split_problem(predict={"slope": {"observe": "u_x", "at": {"x": 0}}}))
    assert_moments_match(posterior.draws["k"], *compute_moments(k, log_density), shift=0.2, ratio=1.15)
    slope = posterior.summary().loc["slope"]
    mean, sd = compute_moments(-np.sqrt(k / 2), log_density)
    assert abs(slope["mean"] - mean) < 0.5 * slope["sd"]
    assert slope["sd"] * np.sqrt(1 - slope["solver_share"]) == pytest.approx(sd, rel=0.15)
    assert np.all(posterior.to_arviz()["sample_stats"]["length"] > 0)


@pytest.mark.parametrize(
    ("equation", "monotone"),
    [
        ("-k*laplace(u) + (u^3 - u)/k = 0", lambda u: u**3 / 2),
        ("k^2*div(grad(u)) = u*(u - 1)*(u + 1)", lambda u: -(u**3)),
        ("(u_xx + u*(1 - u^2))/k = sin(x)", lambda u: -(u**3) / 2),
        ("diff((1 + x)*u_x, x) + u_x = k*(sinh(u) - x)", lambda u: -2 * np.sinh(u)),
        ("u_xx = k*((u + 273)^4 - 300^4) + 5*(u - 20)", lambda u: -2 * (u + 273) ** 4),
        ("(1 + x)*(2 + x)*(k + x)*(u_xx - exp(u)) = 1", lambda u: -4 * np.exp(u)),
    ],
)
def test_split_is_found_for_each_form_of_equation(equation, monotone):
    system = make_split_problem(equation)._inverse_problem.systems[0]
    u = np.linspace(-1, 2, 7)

    def evaluate_at_origin(form):
        linearisation_state = [0.7 if any(term.orders) else u for term in form.terms]
        return form.evaluate_with_jacobian(np.zeros((len(u), 1)), {"k": 2.0}, linearisation_state)[1]

    linear, nonlinear, total = map(evaluate_at_origin, (*system.monotone_split, system.equations[0]))
    assert system.monotone_split.linear.is_linear
    np.testing.assert_allclose(nonlinear, monotone(u))
    np.testing.assert_allclose(linear + nonlinear, total, atol=1e-12)


@pytest.mark.parametrize(
    ("equation", "conditions", "message"),
    [
        ("u_xx = k*u", BOUNDARY_CONDITIONS, "this one is linear"),
        ("u_xx = k*u*u_x", BOUNDARY_CONDITIONS, "a derivative enters nonlinearly"),
        ("diff((1 + u^2)*u_x, x) = k", BOUNDARY_CONDITIONS, "a derivative enters nonlinearly"),
        ("where(k < 5, u_xx - u^3, k*u_xx) = 0", BOUNDARY_CONDITIONS, "inside"),
        ("u_xx = k*u^3", {"x = 0": "u = 1", "x = 1": "u_x = -u^4"}, "a condition is nonlinear"),
        ("u_xx = k*u^3 - delta(x - 0.5)", BOUNDARY_CONDITIONS, "point source"),
        ("diff(where(x < k/25, 1, 5)*u_x, x) = u^3", BOUNDARY_CONDITIONS, "a jump"),
        ("u_xx = k*(u - 0.6)^2/10", BOUNDARY_CONDITIONS, "rises and falls"),
    ],
)
def test_problem_without_split_is_rejected(equation, conditions, message):
    with pytest.raises(probpde.InputError, match=f"monotone function of the field, but .*{message}.*leave `method`"):
        probpde.infer(make_split_problem(equation, conditions, solver={"branches": "first"}))


def test_system_of_equations_is_rejected():
    with pytest.raises(probpde.InputError, match="several equations"):
        make_split_problem(["u_xx = k*u^3", "v_xx = u"], ["u = 1", "v = 0"], fields=["u", "v"], data=[])
