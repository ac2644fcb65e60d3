"""Student t noise and censored measurements, against quadrature."""

import numpy as np
import pytest
from helpers import assert_moments_match, build_problem, compute_moments, get_warning_codes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import probpde
from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.density.row_densities import compute_relative_information
from probpde.inference.forward.solver_error import ErrorCovariance

X = np.linspace(0.02, 0.98, 40)
SHAPE = X * (1 - X) / 2
"""The solution of −u'' = 1 with homogeneous Dirichlet conditions."""
NOISE = 0.02


def get_distribution(degrees):
    return stats.t(degrees) if degrees else stats.norm()


def simulate_data(degrees, limits, seed=0):
    """Return the values, their censoring, and the keys of their block."""
    measurements = 2 * SHAPE + NOISE * get_distribution(degrees).rvs(len(X), random_state=seed)
    values = np.clip(measurements, *limits)
    censoring = np.sign(measurements - values).astype(int)
    cells = [["", ">", "<"][side] + repr(value) for value, side in zip(values.tolist(), censoring, strict=True)]
    distribution = f"StudentT({degrees})" if degrees else "normal"
    block = {"file": {"x": X, "u": cells}, "noise": NOISE, "distribution": distribution, "correlation": "none"}
    return values, censoring, block


def build_source_problem(block, **overrides):
    return build_problem("-u_xx = s", **{"parameters": {"s": "Normal(0, 3)"}, "data": block, **overrides})


def compute_log_likelihood(values, censoring, degrees, means, noise=NOISE):
    distribution = get_distribution(degrees)
    standardised = (values - means) / noise
    log_densities = distribution.logpdf(standardised) - np.log(noise)
    return np.where(censoring == 0, log_densities, distribution.logcdf(-censoring * standardised)).sum(axis=-1)


@settings(max_examples=25)
@given(
    degrees=st.sampled_from([None, 2, 4, 30]),
    lower=st.sampled_from([-np.inf, 0.1, 0.2]),
    error_size=st.sampled_from([0, 0.1, 1, 30]),
    seed=st.integers(0, 100),
)
def test_likelihood_matches_quadrature_over_solver_error(degrees, lower, error_size, seed):
    values, censoring, block = simulate_data(degrees, (lower, 0.27), seed)
    column = error_size * NOISE * np.cos(3 * X)
    error = ErrorCovariance(column[:, None], np.zeros(len(X)))
    likelihood = create_likelihood(build_source_problem(block)._inverse_problem, error, NOISE)
    outputs = 2 * SHAPE + 0.7 * column
    weights = np.linspace(-6, 6, 2001) / max(error_size, 1) - 0.7 * (error_size > 1)
    log_terms = compute_log_likelihood(values, censoring, degrees, outputs + np.outer(weights, column))
    expected = special.logsumexp(log_terms + stats.norm.logpdf(weights)) + np.log(weights[1] - weights[0])
    tolerance = 0.3 if degrees else 0.03
    assert likelihood({"s": np.ones(1)}, outputs[None])[0] == pytest.approx(
        expected, abs=tolerance * min(error_size, 1) + 1e-7
    )


@pytest.mark.parametrize("degrees", [None, 4, 1000])
def test_likelihood_is_finite_and_monotonic_far_beyond_a_limit(degrees):
    _, _, block = simulate_data(degrees, (0.1, np.inf))
    error = ErrorCovariance(np.full((len(X), 1), NOISE), np.zeros(len(X)))
    likelihood = create_likelihood(build_source_problem(block)._inverse_problem, error, NOISE)
    sizes = np.array([10, 1e3, 1e6, 1e12])
    assert np.all(np.diff(likelihood({"s": sizes}, np.outer(sizes, SHAPE))) < 0)


@pytest.mark.parametrize(
    ("degrees", "limits", "method"),
    [(3, (-np.inf, np.inf), "auto"), (None, (0.22, np.inf), "auto"), (4, (0.1, 0.24), "importance")],
)
def test_posterior_matches_quadrature(degrees, limits, method):
    values, censoring, block = simulate_data(degrees, limits)
    result = probpde.infer(build_source_problem(block, sampler={"method": method, "draws": 1000}))
    grid = np.linspace(1.6, 2.4, 801)
    log_density = compute_log_likelihood(values, censoring, degrees, np.outer(grid, SHAPE)) + stats.norm.logpdf(
        grid, 0, 3
    )
    assert_moments_match(result.draws["s"], *compute_moments(grid, log_density))
    assert not get_warning_codes(result)
    assert result.log_evidence == pytest.approx(special.logsumexp(log_density) + np.log(0.001), abs=0.2)


def test_noise_is_estimated_beside_censored_rows_and_stored(tmp_path):
    values, censoring, block = simulate_data(None, (0.2, np.inf))
    result = probpde.infer(build_source_problem(block | {"noise": None}))
    sources = np.linspace(1.5, 2.4, 120)
    noises = np.geomspace(0.005, 0.08, 80)
    log_density = compute_log_likelihood(values, censoring, None, np.outer(sources, SHAPE), noises[:, None, None])
    log_density += stats.norm.logpdf(sources, 0, 3)
    assert_moments_match(result.draws["s"], *compute_moments(sources, special.logsumexp(log_density, axis=0)))
    assert_moments_match(result.draws["noise"], *compute_moments(noises, special.logsumexp(log_density, axis=1)))
    result.save(tmp_path)
    saved = probpde.load_result(tmp_path)
    assert saved.contents["data"][0]["censored"] == np.count_nonzero(censoring)
    assert saved.to_arviz()["constant_data"]["censored"].values.tolist() == censoring.tolist()


@pytest.mark.filterwarnings("ignore:correlated-noise")
def test_rows_far_inside_their_limit_are_no_evidence_against_sensor_offsets():
    generator = np.random.default_rng(0)
    x = np.repeat([0.02, 0.05, 0.08, 0.3, 0.4, 0.5, 0.6], 12)
    measurements = generator.normal(x * (1 - x) + np.repeat(generator.normal(0, 0.008, 7), 12), 0.002)
    is_exact = measurements > 0.15
    sds = []
    for rows in (is_exact, slice(None)):
        cells = np.where(is_exact, measurements.astype(str), "<0.15")
        problem = build_source_problem({"file": {"x": x[rows], "u": cells[rows]}, "noise": 0.002})
        sds.append(probpde.infer(problem).draws["s"].std())
    assert sds[1] == pytest.approx(sds[0], rel=0.15)


def test_unknown_function_ignores_a_spike_under_student_t_noise():
    values, _, block = simulate_data(4, (-np.inf, np.inf))
    values[20] += 5
    block["file"]["u"] = ["<0.1" if value < 0.1 else value for value in values]
    parameters = {"s": "GaussianField(x, mean=1.5, sd=0.5, length=1)"}
    predict = {"centre": {"observe": "u", "at": {"x": 0.5}}}
    result = probpde.infer(build_source_problem(block, parameters=parameters, predict=predict, sampler={"draws": 500}))
    assert result.verified
    assert abs(result.draws["centre"].mean() - 0.25) < 3 * result.draws["centre"].std() < 0.025


def test_synthetic_measurements_are_censored_at_the_limits_of_their_block():
    problem = build_source_problem({"file": {"x": X[:4], "u": ["<1", "<2", 3, ">8"]}, "noise": 1})
    block = problem._inverse_problem.data_blocks[0].with_measurements(np.array([9, 1.5, 0.5, 1.5]))
    assert block.values.tolist() == [8, 2, 1, 1.5]
    assert block.censoring.tolist() == [1, -1, -1, 0]


@pytest.mark.parametrize("degrees", [None, 4])
@pytest.mark.parametrize("limit", [-np.inf, -1, 0.5, 3])
def test_information_of_a_planned_measurement_matches_quadrature(degrees, limit):
    distribution = get_distribution(degrees)

    def compute_integrand(x):
        return ((distribution.logpdf(x + 1e-4) - distribution.logpdf(x - 1e-4)) / 2e-4) ** 2 * distribution.pdf(x)

    start = max(limit, -30)
    expected = integrate.quad(compute_integrand, start, 30)[0] + distribution.pdf(start) ** 2 / distribution.cdf(start)
    information = compute_relative_information(np.array([limit]), np.array([np.inf]), degrees or np.inf)
    assert information[0] == pytest.approx(expected, abs=2e-3)
