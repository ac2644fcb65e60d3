"""`device = "gpu"` matches the CPU: always on a mock of CuPy, and also on a real GPU if one is present."""

import pickle
import sys

import mock_cupy
import numpy as np
import pytest
from helpers import SQUARE, build_problem, draw_random_points

import probpde
from probpde.gp.conditioning import Conditioner
from probpde.gp.devices import Gpu, TileSize, get_device
from probpde.gp.gram import build_gram_matrix, evaluate_derivatives
from probpde.gp.kernels import Matern, Polyharmonic, SquaredExponential
from probpde.inference.density.likelihood import GaussianLikelihood
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.numerics.functionals import Functionals, Term

TERMS = tuple(Term(field, orders) for field in (0, 1) for orders in [(0, 0), (0, 1), (1, 1), (2, 0)])


@pytest.fixture(params=["mock", "real"])
def gpu(request, monkeypatch):
    """A GPU device that accepts computations of any size, and splits them into several tiles and panels."""
    if request.param == "mock":
        for name, module in mock_cupy.create_modules().items():
            monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(Gpu, "min_entry_count", 0)
    monkeypatch.setattr(Gpu, "panel_size", 50)
    monkeypatch.setattr(Gpu, "tile", TileSize(entry_count=20_000, column_count=90))
    get_device.cache_clear()
    mock_cupy.launches.clear()
    try:
        device = get_device("gpu")
    except probpde.InputError:
        pytest.skip("there is no GPU")
    yield device
    get_device.cache_clear()
    assert request.param == "real" or mock_cupy.launches


def test_gpu_without_cupy_raises_input_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(probpde.InputError, match=r"solver.device: .*CuPy.*remove the key"):
        build_problem("u_xx = 1", solver={"device": "gpu"})


@pytest.mark.parametrize("kernel", [SquaredExponential(), Matern(2), Matern(6), Polyharmonic(5)], ids=str)
def test_fused_gram_matrices_match_cpu(gpu, kernel):
    generator = np.random.default_rng(0)
    rows = Functionals(3 * generator.random((250, 2)), TERMS, generator.standard_normal((250, len(TERMS))))
    batch = Functionals(rows.points.reshape(10, 25, 2), TERMS, rows.weights.reshape(10, 25, -1))
    other_field = Functionals.from_points(rows.points[:7], 2)
    for left, right in [
        (rows, rows),
        (batch, batch),
        (Functionals.from_points(rows.points), rows),
        (other_field, rows),
    ]:
        gpu_matrix = gpu.to_host(build_gram_matrix(kernel, left, right, gpu))
        np.testing.assert_allclose(gpu_matrix, build_gram_matrix(kernel, left, right), atol=1e-9)
    arguments = kernel, rows.points[:100], TERMS, rows, generator.standard_normal(250)
    np.testing.assert_allclose(evaluate_derivatives(*arguments, gpu), evaluate_derivatives(*arguments), atol=1e-8)


def test_panel_cholesky_matches_lapack_and_detects_indefinite_matrix(gpu):
    factor = np.random.default_rng(0).standard_normal((170, 200))
    matrix = factor @ factor.T
    upper = gpu.to_host(gpu.try_cholesky(gpu.to_device(np.tril(matrix))))
    np.testing.assert_allclose(np.triu(upper), np.linalg.cholesky(matrix).T, atol=1e-11)
    indefinite_matrix = np.diag(np.r_[np.ones(160), -1])
    assert gpu.try_cholesky(gpu.to_device(indefinite_matrix)) is None
    assert pickle.loads(pickle.dumps(gpu)) is gpu


@pytest.mark.parametrize("routine", ["zeros", "linalg.cholesky"])
def test_failed_allocation_raises_solve_error(gpu, monkeypatch, routine):
    def fail_allocation(*_):
        raise MemoryError("Out of memory allocating 512 bytes.")

    rows = Functionals.from_points(gpu.to_host(gpu.allocate_zeros((1, 2))))
    monkeypatch.setattr(f"cupy.{routine}", fail_allocation)
    with pytest.raises(probpde.SolveError, match=r"GPU has too little memory .*512 bytes\)$"):
        Conditioner(Matern(2), rows, 1, gpu)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": "matern72", "length": 0.4},
        {"kernel": "matern72", "length": 0.4, "functionals": "weak"},
        {"engine": "local"},
    ],
    ids=["global", "weak", "local"],
)
def test_gpu_solution_matches_cpu(gpu, settings):
    equation = "-div(exp(x*y)*grad(u)) = 5*sin(pi*x)*sin(2*pi*y)"
    points = draw_random_points(SQUARE, 40)
    cpu_solution, gpu_solution = (
        probpde.solve(build_problem(equation, domain=SQUARE, solver={"points": 100, "device": device, **settings}))
        for device in ("cpu", "gpu")
    )
    np.testing.assert_allclose(gpu_solution.mean(points), cpu_solution.mean(points), atol=1e-9)
    np.testing.assert_allclose(
        gpu_solution.cov(points), cpu_solution.cov(points), atol=1e-4 * cpu_solution.sd(points).max() ** 2
    )


@pytest.mark.parametrize("rank", [0, 5])
@pytest.mark.parametrize("noise", [{}, {"correlation": {"along": "x"}}, {"covariance": 0.01 * (np.eye(30) + 0.3)}])
def test_gpu_likelihood_batch_matches_cpu(gpu, noise, rank):
    generator = np.random.default_rng(0)
    x = np.linspace(0.1, 0.9, 30)
    data = [{"file": {"x": x, "u": x * (1 - x)}, **noise}]
    error = ErrorCovariance(0.1 * generator.standard_normal((30, rank)), np.full(30, 1e-4))
    outputs = x * (1 - x) + 0.1 * generator.standard_normal((50, 30))
    log_likelihoods = []
    for device in ("cpu", "gpu"):
        model = build_problem(
            "-k*u_xx = 2", parameters={"k": "LogNormal(0, 1)"}, data=data, solver={"device": device}
        )._inverse_problem
        values = dict.fromkeys(model.priors, np.linspace(-0.01, 0.9, 50))
        log_likelihoods.append(GaussianLikelihood(model, error)(values, outputs))
    np.testing.assert_allclose(*log_likelihoods, rtol=1e-11)
    assert np.isfinite(log_likelihoods[0][1:]).all()
