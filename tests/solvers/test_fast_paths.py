"""Each fast path gives the result of the direct computation, or a closed form."""

import growth
import numpy as np
import pytest
import scipy.linalg
import xarray as xr
from helpers import SQUARE, build_problem, draw_random_points
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import probpde
from probpde.gp import gram
from probpde.gp.conditioning import Conditioner
from probpde.gp.kernels import Matern
from probpde.inference.density.posterior_density import Linearisation
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.optimisation.parameter_modes import ParameterMode
from probpde.inference.sampling import selection as sampling
from probpde.inference.sampling.density_surrogate import fit_density_surrogate
from probpde.io.outputs import netcdf
from probpde.numerics.arrays import compute_rms
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.transient.exponential_integrator import _advance_equal_intervals
from probpde.solvers.transient.solver import TransientSolver

quick_settings = settings(max_examples=40, deadline=None, derandomize=True)


@quick_settings
@given(st.integers(0, 1000), st.integers(1, 30), st.sampled_from([1.0, 1e-20]))
def test_distinct_functionals_reconstruct_all_rows(seed, row_count, scale):
    generator = np.random.default_rng(seed)
    rows = generator.integers(3, size=(row_count, 3))[generator.integers(row_count, size=50)] * [1, scale, 1]
    distinct, inverse = Functionals(rows[:, :2], (Term(0, (0, 0)),), rows[:, 2:]).find_unique_rows()
    np.testing.assert_array_equal(np.hstack([distinct.points, distinct.weights])[inverse], rows)
    assert scale < 1 or len(distinct) == len(np.unique(rows, axis=0))


@quick_settings
@given(st.integers(1, 400), st.integers(1, 8))
def test_segmented_propagation_matches_sequential_steps(count, size):
    generator = np.random.default_rng(count)
    propagator = generator.standard_normal((size, size + 2)) / (size + 2)
    state = generator.standard_normal(size)
    augmented_states = generator.standard_normal((count, size + 2))
    final_state = _advance_equal_intervals(propagator, state, augmented_states)
    expected = np.vstack([state, augmented_states @ propagator.T])
    np.testing.assert_allclose(np.vstack([augmented_states[:, :size], final_state]), expected, atol=1e-12)


def test_cached_mean_is_bit_identical_in_any_order():
    points = draw_random_points(SQUARE, 40)
    conditioner = Conditioner(Matern(4), Functionals.from_points(3 * points), 1)
    terms = (Term(0, (0, 0)), Term(0, (1, 0)), Term(0, (0, 2)))
    queries = [Functionals(points, terms, np.ones((40, 3))), *(Functionals.from_term(term, points) for term in terms)]
    queries += [Functionals.from_points(points + shift) for shift in (0.1, 0.2, 0.3, 0.4)]
    mean = conditioner.compute_mean(np.sin(points[:, 0]))
    for functionals in [*queries, *queries[::-1]]:
        np.testing.assert_array_equal(mean(functionals), conditioner.compute_mean(np.sin(points[:, 0]))(functionals))


def test_forcing_is_refitted_when_its_parameters_change():
    conditions = {"t = 0": "u = 0", "x = 0": "u = sin(w*t)", "x = 1": "u = b"}
    priors = dict.fromkeys("wbD", "LogNormal(0, 1)")
    pde_system = (
        build_problem("u_t = D*u_xx", conditions, {"x": [0, 1], "t": [0, 2]}, parameters=priors)
        ._inverse_problem.systems[0]
        .spatial_system
    )
    initial = {"w": 3.0, "b": 1.0, "D": 0.5}
    functionals = Functionals.from_points(np.array([[0.3, 1.0], [0.8, 2.0]]))
    reused = TransientSolver.create_initial_solver(pde_system, initial, for_inference=False)
    for values in (initial, initial | {"D": 2.0}, initial | {"b": -1.0}, initial | {"w": 5.0}):
        fresh = TransientSolver.create_initial_solver(pde_system, initial, for_inference=False)
        np.testing.assert_array_equal(
            reused.solve(values).evaluate_mean(functionals), fresh.solve(values).evaluate_mean(functionals)
        )


def _create_mode(dimension):
    zero = np.zeros(dimension)
    return ParameterMode(Linearisation(zero, zero, zero, zero), 0.0, np.eye(dimension))


def test_density_surrogate_replaces_only_smooth_densities():
    calls = []

    def compute_skewed_density(z):
        calls.append(len(z))
        return stats.loggamma.logpdf(z / 10 + np.log(100), 100).sum(axis=1)

    z = np.random.default_rng(1).standard_t(7, (10_000, 3))
    surrogate = fit_density_surrogate(compute_skewed_density, _create_mode(3))
    log_densities = surrogate(z)
    evaluation_count = sum(calls)
    np.testing.assert_allclose(log_densities, compute_skewed_density(z), atol=0.02)
    assert evaluation_count < 600
    for nonsmooth in (
        lambda z: -np.abs(z).sum(axis=1),
        lambda z: np.where(z[:, 0] > 2, -np.inf, -(z**2).sum(axis=1) / 2),
    ):
        assert fit_density_surrogate(nonsmooth, _create_mode(3)) is nonsmooth


def test_inference_with_many_measurements_matches_conjugate_posterior_and_evidence(monkeypatch):
    surrogates = []
    monkeypatch.setattr(
        sampling,
        "fit_density_surrogate",
        lambda *arguments: surrogates.append(fit_density_surrogate(*arguments)) or surrogates[-1],
    )
    generator = np.random.default_rng(0)
    x = generator.random(1500)
    design_matrix = np.column_stack([x * (1 - x) / 2, x])
    u = generator.normal(design_matrix @ [1.5, -0.4], 0.05)
    posterior = probpde.infer(
        build_problem(
            "-u_xx = q",
            {"x = 0": "u = 0", "x = 1": "u = b"},
            parameters=dict.fromkeys("qb", "Normal(0, 2)"),
            data=[{"file": {"x": x, "u": u}, "noise": 0.05}],
        )
    )
    precision = design_matrix.T @ design_matrix / 0.05**2 + np.eye(2) / 4
    mean = np.linalg.solve(precision, design_matrix.T @ u / 0.05**2)
    sd = np.sqrt(np.diag(np.linalg.inv(precision)))
    assert surrogates[-1].__name__ == "evaluate_surrogate"
    assert np.all(np.abs(posterior.summary()["mean"] - mean) < 0.1 * sd)
    np.testing.assert_allclose(posterior.summary()["sd"], sd, rtol=0.06)
    evidence = stats.norm.logpdf(u, design_matrix @ mean, 0.05).sum() + stats.norm.logpdf(mean, 0, 2).sum()
    assert posterior.log_evidence == pytest.approx(
        evidence - np.log(np.linalg.det(precision / (2 * np.pi))) / 2, abs=0.05
    )


@pytest.mark.parametrize("count", [12, 300])
def test_solver_error_compression_keeps_variances_and_significant_modes(count):
    generator = np.random.default_rng(0)
    factor = scipy.linalg.orth(generator.standard_normal((count, 8))) * 10.0 ** np.arange(3, -5, -1)
    error = ErrorCovariance(factor @ scipy.linalg.orth(generator.standard_normal((8, 8))), np.zeros(count))
    compressed = error.reduce_rank(np.ones(count))
    assert compressed.factor.shape[1] == 5
    np.testing.assert_allclose(compressed.variance, error.variance)
    np.testing.assert_allclose(compressed.factor @ compressed.factor.T, factor @ factor.T, atol=1e-4)


@pytest.mark.parametrize(("waves", "accuracy"), [(1, 1e-6), (9, 1e-2)])
def test_solve_with_many_fixed_points_is_accurate_for_any_wavenumber(waves, accuracy):
    exact = f"sin({waves}*pi*x)*sin({waves}*pi*y)"
    solution = probpde.solve(build_problem(f"laplace(u) = laplace({exact})", domain=SQUARE, solver={"points": 640}))
    points = draw_random_points(SQUARE)
    error = solution.mean(points) - np.sin(waves * np.pi * points).prod(axis=1)
    assert compute_rms(error) < accuracy
    assert compute_rms(error / solution.sd(points)) < 1.5


def test_tight_tolerance_on_analytic_solution_needs_few_points():
    exact = "sin(3*pi*x)*sin(2*pi*y)*exp(x)"
    solution = probpde.solve(build_problem(f"laplace(u) = laplace({exact})", domain=SQUARE, solver={"tolerance": 1e-6}))
    points = draw_random_points(SQUARE)
    error = solution.mean(points) - np.sin(np.pi * points * [3, 2]).prod(axis=1) * np.exp(points[:, 0])
    assert len(solution.points) < 400
    assert compute_rms(error) < 1e-6


def test_netcdf_writer_output_round_trips_through_xarray(tmp_path):
    axis = (("draw",), np.arange(3))
    values = (("draw", "κ"), np.ones((3, 2), dtype=np.float32))
    variables = {"draw": axis, "κ": (("κ",), np.array([0.5, 1.5])), "offset[A b]": values}
    groups = {"first": netcdf.Group(variables, {"text": "é", "number": 1.5}), "second": netcdf.Group({"draw": axis})}
    (tmp_path / "file.nc").write_bytes(netcdf.encode_netcdf(groups))
    with xr.open_datatree(tmp_path / "file.nc", engine="h5netcdf") as tree:
        xr.testing.assert_identical(tree, netcdf.to_data_tree(groups))


@pytest.mark.parametrize("cache_bytes", [0, 300_000, 10**8])
def test_gram_tile_cache_gives_bit_identical_matrix(cache_bytes, monkeypatch):
    monkeypatch.setattr(gram, "_MAX_CACHED_BYTES", cache_bytes)
    generator = np.random.default_rng(cache_bytes)
    terms = (Term(0, (0, 0)), Term(0, (1, 0)), Term(0, (0, 2)))
    points = generator.random((300, 2))
    row_sets = [Functionals(points, terms, generator.normal(size=(300, 3)) * [1, index != 2, 1]) for index in range(4)]
    repeated = [gram.build_lower_gram_matrix(Matern(4), rows) for rows in row_sets]
    for rows, cached in zip(row_sets, repeated, strict=True):
        gram._get_tile_cache.cache_clear()
        np.testing.assert_array_equal(cached, gram.build_lower_gram_matrix(Matern(4), rows))


def test_time_stepping_stays_smooth_enough_for_surrogate_with_many_measurements(tmp_path):
    growth.write_inputs(
        tmp_path, *growth.build_infer_job(growth.FISHER, growth.compute_fisher_front, 10_000, sensor_count=5)[:2]
    )
    stages = []
    summary = probpde.infer(probpde.load(tmp_path / "problem.toml"), progress=stages.append).summary()
    assert 1 <= sum(stage.startswith("Sampling, with a surrogate") for stage in stages) <= 2
    for name, truth in {"D": 6 / 400, "r": 6}.items():
        assert abs(summary["mean"][name] - truth) < 3 * summary["sd"][name]
