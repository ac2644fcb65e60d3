"""Priors whose arguments name other parameters, in fits that sample all the parameters jointly."""

import numpy as np
import pytest
from helpers import assert_moments_match, build_problem, compute_moments, get_warning_codes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import probpde
from probpde import InputError
from probpde.inference.forward.parameter_space import compute_parameter_values, transform_to_normal

NOISE = 0.05
OFFSETS = np.array([0.31, -0.12, 0.05])
X = np.array([0.2, 0.5, 0.8])


def build_offset_problem():
    """The solution is u = x, and each sensor adds its own offset."""
    x = np.tile(X, len(OFFSETS))
    table = {"x": x, "y": x + np.repeat(OFFSETS, len(X)), "sensor": np.repeat(list("ABC"), len(X))}
    parameters = {
        "offset": {"prior": "Normal(mu, tau)", "per": "sensor"},
        "mu": "Normal(0, 1)",
        "tau": "HalfNormal(0.3)",
    }
    block = {"file": table, "observe": "u + offset", "value": "y", "noise": NOISE}
    block |= {"correlation": "none", "distribution": "normal"}
    return build_problem("u_xx = 0", "u = x", parameters=parameters, data=block)


def test_population_of_sensor_offsets_matches_quadrature():
    posterior = probpde.infer(build_offset_problem(), workers=1)
    tau = np.linspace(0, 1.5, 1501)
    identity = np.eye(len(OFFSETS))
    covariances = [(sd**2 + NOISE**2 / len(X)) * identity + 1 for sd in tau]
    log_density = np.array([stats.multivariate_normal.logpdf(OFFSETS, cov=matrix) for matrix in covariances])
    assert_moments_match(posterior.draws["tau"], *compute_moments(tau, log_density + stats.norm.logpdf(tau, 0, 0.3)))
    assert not get_warning_codes(posterior)


def test_likelihood_depends_on_the_values_and_not_on_their_population():
    log_likelihood = probpde.likelihood(build_offset_problem(), workers=1)
    values = {f"offset[{label}]": offset for label, offset in zip("ABC", OFFSETS, strict=True)}
    expected = 9 * stats.norm.logpdf(0, 0, NOISE)
    assert log_likelihood(values | {"mu": 0, "tau": 1}) == pytest.approx(expected, abs=0.01)
    assert log_likelihood(values | {"mu": 1, "tau": 0.1}) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("prior", "create_reference"),
    [
        ("Normal(a, 2*s)", lambda a, s: stats.norm(a, 2 * s)),
        ("LogNormal(a, s)", lambda a, s: stats.lognorm(s, scale=np.exp(a))),
        ("LogUniform(s, 3*s)", lambda a, s: stats.loguniform(s, 3 * s)),
        ("TruncatedNormal(a, s, -1, 1)", lambda a, s: stats.truncnorm((-1 - a) / s, (1 - a) / s, a, s)),
        ("Gamma(2, s)", lambda a, s: stats.gamma(2, scale=1 / s)),
        ("Beta(s, 2)", lambda a, s: stats.beta(s, 2)),
    ],
)
def test_conditional_prior_is_the_quantile_given_its_parents(prior, create_reference):
    parameters = {"k": prior, "a": "Normal(0, 1)", "s": "Uniform(0.5, 2)"}
    problem = build_problem("u_xx = k", parameters=parameters)._inverse_problem

    @settings(max_examples=10, derandomize=True, deadline=None)
    @given(st.lists(st.floats(-3, 3), min_size=3, max_size=3))
    def check_state(z):
        values = compute_parameter_values(problem, np.array(z))
        assert values["k"] == pytest.approx(create_reference(values["a"], values["s"]).ppf(stats.norm.cdf(z[0])))
        assert transform_to_normal(problem, values) == pytest.approx(z, abs=1e-3)

    check_state()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"k": "Normal(a, 1)", "a": "Normal(k, 1)"}, "circular: (k -> a -> k|a -> k -> a)"),
        ({"k": "Normal(k, 1)"}, "circular: k -> k"),
        ({"k": "Normal(0, s)", "s": "Normal(1, 1)"}, "parameters.k: .*sd > 0, which fails for part of the prior of s"),
        ({"k": "Normal(b, 1)", "b": {"prior": "Normal(0, 1)", "per": "sensor"}}, 'needs per = "sensor" too'),
        ({"k": "Normal(u, 1)"}, "a constant or a parameter is needed"),
    ],
)
def test_invalid_hierarchy_is_rejected(parameters, message):
    with pytest.raises(InputError, match=message):
        build_problem("u_xx = k", parameters=parameters)
