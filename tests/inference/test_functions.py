"""Unknown functions, against Gaussian conditioning in closed form and against plain Monte Carlo."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import LINE, SQUARE, assert_moments_match, build_problem, get_warning_codes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import probpde
from probpde import InputError
from probpde.inference.forward.jacobians import Differentiator
from probpde.inference.forward.parameter_space import Truncation, get_state_size
from probpde.inference.refinement.coarse_solvers import create_coarse_forward
from probpde.model.priors.gaussian_fields import GaussianField

FINE_GRID = (np.arange(600) + 0.5) / 600
X = np.linspace(0.06, 0.94, 12)
RESISTANCE_CONDITIONS = {"x = 0": "u = 0", "x = 1": "exp(f)*u_x = 1"}
# The integral is evaluated once for each term, which is slow, so only the tests that need predictions ask for them.
SOURCE_PREDICTIONS = {"middle": {"observe": "f", "at": {"x": FINE_GRID[300]}}, "total": "integral(f, x, 0, 1)"}


def compute_matern_covariance(left, right, length, smoothness=2.5):
    offsets = (left[:, None] - right).reshape(len(left), len(right), -1)
    scaled = np.sqrt(2 * smoothness) * np.linalg.norm(offsets, axis=-1)
    scaled /= length
    return np.exp(-scaled) * {0.5: 1, 1.5: 1 + scaled, 2.5: 1 + scaled + scaled**2 / 3}[smoothness]


def condition_gaussian(forward_matrix, prior, measurements, noise_covariance):
    """Return the mean and sd on `FINE_GRID`, and the log evidence, for a linear model with a zero prior mean."""
    total = forward_matrix @ prior @ forward_matrix.T + noise_covariance
    gain = np.linalg.solve(total, forward_matrix @ prior).T
    sd = np.sqrt(np.diagonal(prior - gain @ forward_matrix @ prior))
    return gain @ measurements, sd, stats.multivariate_normal(cov=total, allow_singular=True).logpdf(measurements)


def assert_function_matches(posterior, name, mean, sd, shift=0.15, ratio=1.1):
    rows = slice(None, None, 20)
    actual_mean, actual_sd = posterior._inference.functions[name].compute_moments(FINE_GRID[rows, None])
    assert np.all(np.abs(actual_mean - mean[rows]) < shift * sd[rows])
    assert np.all(np.abs(np.log(actual_sd / sd[rows])) < np.log(ratio))


def add_noise(clean, sd):
    return clean + np.random.default_rng(2).normal(0, sd, len(clean))


def build_green_matrix(x):
    return np.minimum(x[:, None], FINE_GRID) * (1 - np.maximum(x[:, None], FINE_GRID)) / len(FINE_GRID)


def make_source_problem(measurements, x=X, smoothness=2.5, block=None, **options):
    return build_problem(
        "-u_xx = f",
        parameters={"f": f"GaussianField(x, sd=5, length=0.3, smoothness={smoothness})"},
        data=[{"file": {"x": x, "u": measurements}, **({"noise": 0.004} if block is None else block)}],
        **options,
    )


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from([1.5, 2.5]), st.floats(0.3, 2), st.integers(1, 2), st.integers(0, 99))
def test_karhunen_loeve_terms_sum_to_matern_covariance(smoothness, length, dimension, seed):
    length += 0.8 * (dimension - 1)
    prior = GaussianField(("x", "y")[:dimension], ((-1.0, 0.5),) * dimension, 0, 2, (length,) * dimension, smoothness)
    points = np.random.default_rng(seed).uniform(-1, 0.5, (30, dimension))
    terms = prior.build_evaluation_matrix(points, (0,) * dimension) @ prior.modes.T
    assert terms @ terms.T == pytest.approx(4 * compute_matern_covariance(points, points, length, smoothness), abs=2e-3)


def test_function_derivatives_match_finite_differences():
    prior = GaussianField(("x", "y"), ((0.0, 1.0), (0.0, 3.0)), 1, 1, (0.8, 2.0), 2.5)
    function = prior.build_realisation(np.random.default_rng(0).standard_normal(30))
    x, y = np.array([[0.1, 0.97], [2.5, 0.3]])
    derivative = (function([x, y + 1e-5], (1, 0)) - function([x, y - 1e-5], (1, 0))) / 2e-5
    assert function([x, y], (1, 1)) == pytest.approx(derivative, rel=1e-5)
    assert prior.build_evaluation_matrix(np.c_[x, y], (1, 1)) @ function.coefficients == pytest.approx(
        derivative, rel=1e-5
    )


@pytest.mark.parametrize(("smoothness", "method"), [(2.5, "auto"), (0.5, "auto"), (2.5, "mcmc")])
def test_source_posterior_matches_gaussian_conditioning(smoothness, method):
    measurements = add_noise(build_green_matrix(X) @ (5 * np.sin(7 * FINE_GRID) + 2), 0.004)
    prior = 25 * compute_matern_covariance(FINE_GRID, FINE_GRID, 0.3, smoothness)
    mean, sd, evidence = condition_gaussian(build_green_matrix(X), prior, measurements, 0.004**2 * np.eye(len(X)))
    posterior = probpde.infer(
        make_source_problem(measurements, smoothness=smoothness, predict=SOURCE_PREDICTIONS, sampler={"method": method})
    )
    assert posterior._inference.sampler["method"] == ("mcmc" if method == "mcmc" else "laplace")
    assert_function_matches(posterior, "f", mean, sd, shift=0.2 if method == "mcmc" else 0.1, ratio=1.15)
    assert_moments_match(posterior.draws["middle"], mean[300], sd[300])
    assert posterior.draws["total"].mean() == pytest.approx(mean.mean(), abs=0.15 * posterior.draws["total"].std())
    assert posterior._inference.log_evidence == pytest.approx(evidence, abs=0.15)
    assert not posterior.warnings


def test_unknown_noise_is_marginalised_with_function():
    x = np.linspace(0.03, 0.97, 30)
    measurements = add_noise(build_green_matrix(x) @ (5 * np.sin(7 * FINE_GRID) + 2), 0.004)
    prior = 25 * compute_matern_covariance(FINE_GRID, FINE_GRID, 0.3)
    noises = np.geomspace(0.001, 0.02, 60)
    conditionals = [
        condition_gaussian(build_green_matrix(x), prior, measurements, noise**2 * np.eye(30)) for noise in noises
    ]
    means, sds, log_evidences = map(np.array, zip(*conditionals, strict=True))
    weights = special.softmax(log_evidences)
    posterior = probpde.infer(make_source_problem(measurements, x, block={}))
    assert_moments_match(
        posterior.draws["noise"], weights @ noises, np.sqrt(weights @ (noises - weights @ noises) ** 2)
    )
    assert_function_matches(
        posterior, "f", weights @ means, np.sqrt(weights @ (sds**2 + (means - weights @ means) ** 2))
    )
    evidence = special.logsumexp(log_evidences) + np.log(np.log(noises[1] / noises[0]) / np.log(1e7))
    assert posterior._inference.log_evidence == pytest.approx(evidence, abs=0.2)


def test_correlated_noise_is_detected_with_function():
    x = np.linspace(0.01, 0.99, 150)
    generator = np.random.default_rng(0)
    noise = generator.multivariate_normal(0 * x, 0.004**2 * 0.7 ** np.abs(np.subtract.outer(*[np.arange(150)] * 2)))
    field_problem = make_source_problem(
        build_green_matrix(x) @ (5 * np.sin(7 * FINE_GRID)) + noise, x, block={}, sampler={"draws": 600}
    )
    posterior = probpde.infer(field_problem)
    assert "correlated-noise" in get_warning_codes(posterior)
    drift_sd = posterior.error_model[0]["components"]["drift"]["sd"]
    assert np.hypot(drift_sd, np.median(posterior.draws["noise"])) == pytest.approx(0.004, rel=0.3)


def compute_cosine_series(x, t):
    """Return the wavenumbers, decay factors and values of the cosine series under homogeneous Neumann conditions."""
    wavenumbers = np.pi * np.arange(300)
    return (
        wavenumbers,
        np.exp(-np.multiply.outer(t, wavenumbers**2)),
        np.cos(np.multiply.outer(x, wavenumbers)) * (2 - (wavenumbers == 0)),
    )


def test_flux_history_posterior_matches_duhamel_integral():
    t = np.linspace(0.025, 1, 40)
    lags = np.maximum(t[:, None] - np.linspace(0, 1, len(FINE_GRID) + 1), 0)
    wavenumbers, decays, shapes = compute_cosine_series(0.3, lags)
    forward_matrix = -np.diff(lags + (1 - decays[..., 1:]) @ (shapes[1:] / wavenumbers[1:] ** 2), axis=1)
    measurements = add_noise(forward_matrix @ np.exp(-20 * (FINE_GRID - 0.4) ** 2), 0.005)
    field_problem = build_problem(
        "u_t = u_xx",
        {"t = 0": "u = 0", "x = 0": "-u_x = q", "x = 1": "u_x = 0"},
        {**LINE, "t": [0, 1]},
        parameters={"q": "GaussianField(t, length=0.3)"},
        data=[{"file": {"t": t, "u": measurements}, "at": {"x": 0.3}, "noise": 0.005}],
    )
    mean, sd, _ = condition_gaussian(
        forward_matrix, compute_matern_covariance(FINE_GRID, FINE_GRID, 0.3), measurements, 0.005**2 * np.eye(40)
    )
    assert_function_matches(probpde.infer(field_problem), "q", mean, sd)


def test_initial_condition_posterior_matches_cosine_series():
    wavenumbers, decays, shapes = compute_cosine_series(X, 0.01)
    forward_matrix = (shapes * decays) @ np.cos(np.outer(wavenumbers, FINE_GRID)) / len(FINE_GRID)
    measurements = add_noise(forward_matrix @ np.sin(7 * FINE_GRID), 0.01)
    field_problem = build_problem(
        "u_t = u_xx",
        {"t = 0": "u = start", "boundary": "u_x = 0"},
        {**LINE, "t": [0, 0.01]},
        parameters={"start": "GaussianField(x, length=0.3)"},
        data=[{"file": {"x": X, "u": measurements}, "at": {"t": 0.01}, "noise": 0.01}],
    )
    mean, sd, _ = condition_gaussian(
        forward_matrix, compute_matern_covariance(FINE_GRID, FINE_GRID, 0.3), measurements, 0.01**2 * np.eye(len(X))
    )
    assert_function_matches(probpde.infer(field_problem), "start", mean, sd)


@pytest.fixture(scope="module")
def resistance_reference():
    """The mean and sd of f(0.5), and the log evidence, from weighted draws of the prior.

    One precise measurement of ∫exp(−f) confines f to a curved manifold.
    """
    grid = (np.arange(41) + 0.5) / 41
    draws = np.random.default_rng(0).multivariate_normal(
        0 * grid, 1.5**2 * compute_matern_covariance(grid, grid, 0.4), 600_000, method="eigh"
    )
    weights = stats.norm(2, 0.02).pdf(np.exp(-draws).mean(axis=1))
    mean = np.average(draws[:, 20], weights=weights)
    return mean, np.sqrt(np.average((draws[:, 20] - mean) ** 2, weights=weights)), np.log(weights.mean())


@pytest.mark.parametrize("method", ["auto", "mcmc"])
def test_rto_draws_match_posterior_on_curved_manifold(resistance_reference, method):
    field_problem = build_problem(
        "diff(exp(f)*u_x, x) = 0",
        RESISTANCE_CONDITIONS,
        parameters={"f": "GaussianField(x, sd=1.5, length=0.4)"},
        data=[{"file": {"x": [1.0], "u": [2.0]}, "noise": 0.02}],
        predict={"middle": {"observe": "f", "at": {"x": 0.5}}},
        sampler={"method": method, "draws": 1000},
    )
    posterior = probpde.infer(field_problem)
    assert posterior._inference.sampler["bent"] == 1
    assert_moments_match(posterior.draws["middle"], *resistance_reference[:2], shift=0.2, ratio=1.15)
    assert posterior._inference.log_evidence == pytest.approx(resistance_reference[2], abs=0.12)


def test_pcn_efficiency_is_kept_with_ten_times_the_terms(monkeypatch):
    field_problem = build_problem(
        "-u_xx = exp(f)",
        parameters={"f": "GaussianField(x, sd=0.5, length=0.3)"},
        data=[
            {
                "file": {"x": X[::3], "u": add_noise(build_green_matrix(X[::3]) @ np.exp(np.sin(5 * FINE_GRID)), 0.01)},
                "noise": 0.01,
            }
        ],
        sampler={"method": "mcmc", "draws": 800},
    )
    costs = []
    for term_count in (10, 100):
        used = {"f": term_count}
        monkeypatch.setattr(
            Truncation, "create_initial", lambda inverse_problem, used=used: Truncation(inverse_problem, used)
        )
        inferred = probpde.infer(field_problem)._inference
        assert inferred.functions["f"].term_count == term_count
        costs.append(inferred.solve_count / inferred.effective_sample_sizes["f"])
    assert costs[1] < 1.6 * costs[0] < 10


ADJOINT_CASES = {
    "coefficient": ("-div(exp(f)*grad(u)) = 1", {"x = 0": "u = y", "boundary": "exp(f)*dn(u) = -u"}, {}),
    "well": ("-div(exp(f)*grad(u)) = delta(x - 0.3, y - 0.6)", "u = 0", {}),
    "layers": ("-div(exp(f)*where(x < 0.45, 1, 8)*grad(u)) = 1", "u = f", {}),
    "nonlinear": ("-laplace(u) + exp(f)*u^3 = 20*(1 + f)", "u = 0", {"solver": {"branches": "first"}}),
    "scalar": (
        ["div(exp(f)*grad(u)) = 0", "integral(exp(f)*dn(u), over=right) = 1"],
        {"x = 0": "u = 0", "x = 1": "u = V", "boundary": "dn(u) = 0"},
        {"scalars": ["V"], "define": {"right": "x = 1"}},
    ),
}


@pytest.mark.parametrize("name", ADJOINT_CASES)
def test_adjoint_jacobian_matches_finite_differences(name):
    equations, conditions, options = ADJOINT_CASES[name]
    table = {"x": [0.2, 0.6, 0.8], "y": [0.3, 0.5, 0.8], "u": [1, 2, 3]}
    blocks = [{"file": table, "noise": 1, "observe": text, "value": "u"} for text in ("u", "exp(f)*u_x + diff(f, y)")]
    parameters = {"f": "GaussianField(x, y, sd=0.5, length=0.8)"}
    options = options | {"solver": options.get("solver", {}) | {"engine": "local"}}
    inverse_problem = build_problem(
        equations, conditions, SQUARE, parameters=parameters, data=blocks, **options
    )._inverse_problem
    state = np.pad(np.random.default_rng(0).standard_normal(6), (0, get_state_size(inverse_problem) - 6))
    forward = create_coarse_forward(inverse_problem, str, state=state)[0]
    differentiator = Differentiator(forward)
    jacobian = differentiator.linearise(forward.evaluate_state(state), Truncation(inverse_problem, {"f": 6})).jacobian[
        :6
    ]
    assert differentiator.has_adjoints
    steps = 1e-3 * np.eye(6, len(state))
    differences = (forward(state + steps) - forward(state - steps)) / 2e-3
    assert np.all(np.abs(jacobian - differences) < 1e-3 * np.abs(jacobian).max(axis=0))


def test_function_with_sign_symmetry_is_unverified():
    field_problem = build_problem(
        "-u_xx = f^2",
        parameters={"f": "GaussianField(x, sd=2, length=1)"},
        data=[{"file": {"x": X, "u": add_noise(build_green_matrix(X) @ (2 + FINE_GRID) ** 2, 0.005)}, "noise": 0.005}],
        sampler={"draws": 200},
    )
    assert get_warning_codes(probpde.infer(field_problem, strict=False)) == {"multimodal", "unresolved"}


def test_detail_finer_than_function_grid_is_unverified():
    x = 0.5 + np.linspace(-1, 1, 9) * 5e-4
    field_problem = build_problem(
        "u_xx = f",
        parameters={"f": "GaussianField(x, length=0.3, smoothness=0.5)"},
        data=[{"file": {"x": x, "f": 0 * x}, "observe": "f", "noise": 1e-3}],
        predict={"between": {"observe": "f", "at": {"x": 0.50005}}},
    )
    with pytest.raises(probpde.UnresolvedError, match="finer than the unknown function's grid matters to between"):
        probpde.infer(field_problem)


def test_coarse_solver_widens_credible_band_and_warns():
    truth = 5 * np.sin(7 * FINE_GRID) + 2
    posterior = probpde.infer(
        make_source_problem(add_noise(build_green_matrix(X) @ truth, 1e-4), block={"noise": 1e-4}, solver={"points": 8})
    )
    function = posterior.functions["f"]
    assert get_warning_codes(posterior) == {"coarse-solver"}
    assert np.all(np.abs(function.mean(FINE_GRID[::20]) - truth[::20]) < 3 * function.sd(FINE_GRID[::20]))


def test_noise_confounded_with_function_is_unidentifiable():
    measurements = add_noise(build_green_matrix(X[::3]) @ (5 * np.sin(7 * FINE_GRID)), 0.004)
    assert get_warning_codes(
        probpde.infer(make_source_problem(measurements, X[::3], block={}, sampler={"draws": 600}))
    ) == {"unidentifiable"}


def test_function_is_saved_and_plotted(tmp_path):
    measurements = add_noise(build_green_matrix(X) @ (5 * np.sin(7 * FINE_GRID)), 0.004)
    posterior = probpde.infer(
        pickle.loads(
            pickle.dumps(make_source_problem(measurements, predict=SOURCE_PREDICTIONS, sampler={"draws": 1000}))
        )
    )
    posterior.save(tmp_path)
    function = posterior.functions["f"]
    table = pd.read_csv(tmp_path / "functions.csv")
    assert table["mean"].to_numpy() == pytest.approx(function.mean(table[["x"]]))
    assert table["sd"].to_numpy() == pytest.approx(function.draws(table["x"].to_numpy()).std(axis=0), rel=0.05)
    with xr.open_datatree(tmp_path / "posterior.nc") as tree:
        assert np.corrcoef(tree["posterior"]["f"].sel(f_x=0.5)[0], tree["posterior"]["middle"][0])[0, 1] > 0.9
    assert 4 < json.loads((tmp_path / "summary.json").read_text())["functions"]["f"]["directions"] < len(X)
    assert "Unknown functions" in (tmp_path / "report.html").read_text()


def test_solve_accepts_constant_for_function():
    field_problem = build_problem(
        "diff(exp(f)*u_x, x) = 0", RESISTANCE_CONDITIONS, parameters={"f": "GaussianField(x, length=0.4)"}
    )
    assert probpde.solve(field_problem, {"f": np.log(4)}).mean([1.0]) == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("prior", "equation", "message"),
    [
        ("GaussianField(x)", "u_xx = f", "over what distance"),
        ("GaussianField(length=1)", "u_xx = f", "one to three coordinates"),
        ("GaussianField(z, length=1)", "u_xx = f", "a coordinate is needed"),
        ("GaussianField(x, lenght=1)", "u_xx = f", "did you mean 'length'"),
        ("GaussianField(x, length=1, length=2)", "u_xx = f", "each setting once"),
        ("GaussianField(x, length=[1, 2])", "u_xx = f", "one for each coordinate"),
        ("GaussianField(x, length=1, sd=0)", "u_xx = f", "sd must be above zero"),
        ("GaussianField(x, length=1e-4)", "u_xx = f", "too short for the range of x"),
        ("GaussianField(x, length=1)", "diff(where(f > 0, 1, 2)*u_x, x) = 1", "smooth the jump"),
        ("GaussianField(x, length=1, smoothness=0.5)", "u_xx = diff(f, x, x)", "too rough"),
    ],
)
def test_invalid_gaussian_field_is_rejected_with_message(prior, equation, message):
    with pytest.raises(InputError, match=message):
        build_problem(equation, parameters={"f": prior})
