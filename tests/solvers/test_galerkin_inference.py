"""Reduced bases, the fallback to time stepping, and fits on the Galerkin engine."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from helpers import (
    FIN_X,
    SQUARE,
    assert_error_within_sd,
    assert_moments_match,
    build_fin_problem,
    build_problem,
    compute_fin_solution,
    compute_moments,
    compute_rms,
    draw_random_points,
)
from numpy import cos, exp, pi, sin

import probpde
from probpde.inference.forward.forward_model import ForwardModel, SolveStatistics
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.refinement import error_budget
from probpde.numerics.functionals import Functionals
from probpde.solvers.galerkin.solver import GalerkinSolver
from probpde.solvers.transient.exponential_integrator import ExponentialTrajectory

CUBE = {**SQUARE, "z": [0, 1]}
PLATE = {**SQUARE, "t": [0, 1]}
GALERKIN = {"engine": "galerkin"}
REFERENCE_VALUES = {"k": 1.0, "h": 1.0}
CONDUCTION = "div(where(x < 0.4, k, 2)*grad(u))"
COOLING = {"x = 0": "k*dn(u) = y", "x = 1": "2*dn(u) = h*(300 - u)", "boundary": "dn(u) = 0"}
PROBLEMS = {
    "steady": (f"{CONDUCTION} = 0", COOLING, SQUARE),
    "transient": (f"u_t = {CONDUCTION}", {"t = 0": "u = 300", **COOLING}, PLATE),
}


def create_solver(name):
    """Return the first level of an inference, and the functionals of its sensors."""
    equation, conditions, domain = PROBLEMS[name]
    points = draw_random_points(domain, 30)
    data = {"file": {**dict(zip(domain, points.T, strict=True)), "u": np.full(len(points), 300)}, "noise": 0.01}
    priors = dict.fromkeys(REFERENCE_VALUES, "LogNormal(0, 1)")
    problem = build_problem(equation, conditions, domain, parameters=priors, data=data, solver=GALERKIN)
    pde_system = problem._inverse_problem.systems[0]
    solver = GalerkinSolver.create_initial_solver(
        pde_system.spatial_system or pde_system, REFERENCE_VALUES, for_inference=True
    )
    return solver, Functionals.from_points(points)


def draw_values(log_sd, count, seed):
    draws = np.random.default_rng(seed).lognormal(0, log_sd, (count, len(REFERENCE_VALUES)))
    return [dict(zip(REFERENCE_VALUES, row, strict=True)) for row in draws.tolist()]


@pytest.mark.parametrize("name", PROBLEMS)
def test_reduced_solve_matches_fresh_solve_near_and_far_from_the_reference(name):
    solver, sensors = create_solver(name)
    for log_sd in (0.01, 0.2, 1, 4):
        for values in draw_values(log_sd, 2, seed=0):
            expected = solver.scheme.solve_afresh(values)(sensors)
            error = solver.solve(values).evaluate_mean(sensors) - expected
            assert compute_rms(error) <= 4 * solver.relative_noise * compute_rms(expected - 300)


@pytest.mark.parametrize("name", PROBLEMS)
def test_frozen_basis_is_small_smooth_and_accurate_outside_its_training_values(name):
    solver, sensors = create_solver(name)
    reduced = solver.create_reduced_solver(draw_values(0.1, 8, seed=0))
    assert 0 < int(reduced.description["reduced_basis"]) < int(reduced.description["unknowns"]) / 2
    for values in [*draw_values(0.1, 3, seed=1), {"k": 0.02, "h": 40.0}]:
        expected = solver.scheme.solve_afresh(values)(sensors)
        error = reduced.solve(values).evaluate_mean(sensors) - expected
        assert compute_rms(error) <= 4 * solver.relative_noise * compute_rms(expected - 300)
    outputs = [reduced.solve({"k": k, "h": 1.0}).evaluate_mean(sensors) for k in np.linspace(0.95, 1.05, 11).tolist()]
    assert np.abs(np.diff(outputs, 4, axis=0)).max() < 1e-4 * np.abs(np.diff(outputs, axis=0)).max()


@pytest.mark.parametrize("name", PROBLEMS)
def test_reduced_solve_does_not_depend_on_history_or_pickling(name):
    solver, sensors = create_solver(name)
    all_values = [*draw_values(1, 2, seed=0), *draw_values(0.1, 2, seed=0)]
    expected = [solver.solve(values).evaluate_mean(sensors) for values in all_values]
    restored = pickle.loads(pickle.dumps(solver))
    outputs = [restored.solve(values).evaluate_mean(sensors) for values in reversed(all_values)]
    np.testing.assert_array_equal(outputs[::-1], expected)


def test_fit_of_a_cooling_cube_matches_quadrature():
    def compute_temperatures(diffusivity):
        return 300 + 20 * cos(pi * x / 2) * cos(pi * y / 2) * cos(pi * z / 2) * exp(-0.75 * pi**2 * diffusivity * t)

    domain = {**CUBE, "t": [0, 1]}
    x, y, z, t = draw_random_points(domain, 20).T
    measurements = compute_temperatures(0.2) + np.random.default_rng(1).normal(0, 0.1, len(t))
    conditions = {
        "t = 0": "u = 300 + 20*cos(pi*x/2)*cos(pi*y/2)*cos(pi*z/2)",
        "x = 1 or y = 1 or z = 1": "u = 300",
        "boundary": "dn(u) = 0",
    }
    data = {"file": {"x": x, "y": y, "z": z, "t": t, "u": measurements}, "noise": 0.1}
    posterior = probpde.infer(
        build_problem("u_t = a*laplace(u)", conditions, domain, parameters={"a": "LogNormal(-1, 1)"}, data=data)
    )
    grid = np.linspace(0.17, 0.23, 1001)
    log_prior = -np.log(grid) - (np.log(grid) + 1) ** 2 / 2
    log_density = log_prior - (((compute_temperatures(grid[:, None]) - measurements) / 0.1) ** 2).sum(axis=1) / 2
    assert posterior._summary["solver"]["engine"] == "galerkin"
    assert_moments_match(posterior.draws["a"], *compute_moments(grid, log_density))
    assert not posterior.warnings


@pytest.mark.parametrize(("term_count", "is_stepped"), [(3, False), (30, True)])
def test_source_with_many_functions_of_time_falls_back_to_time_stepping(term_count, is_stepped):
    frequencies = 4 * np.arange(1, term_count + 1)
    source = " + ".join(f"cos({frequency}*t)*cos(pi*x)" for frequency in frequencies)
    conditions = {"t = 0": "u = 0", "boundary": "dn(u) = 0"}
    solution = probpde.solve(build_problem(f"u_t = laplace(u)/pi^2 + {source}", conditions, PLATE, solver=GALERKIN))
    points = draw_random_points(PLATE)
    x, t = points[:, 0], points[:, 2:]
    responses = (cos(frequencies * t) + frequencies * sin(frequencies * t) - exp(-t)) / (1 + frequencies**2)
    assert_error_within_sd(solution, points, cos(pi * x) * responses.sum(axis=1))
    trajectory = solution._branch_solution.solver.solve({}).mean.trajectory
    assert isinstance(trajectory, ExponentialTrajectory) != is_stepped


@pytest.mark.parametrize(("misfit", "is_within_budget"), [(2, True), (20, False)])
def test_solver_error_that_moves_the_mode_exceeds_the_budget(misfit, is_within_budget):
    """Σ adds 0.5% to the variance. It also moves the mode by 0.05 posterior sd for each noise sd of `misfit`."""
    noise = 0.02
    sensitivities = compute_fin_solution(FIN_X, 6.0, 1.0)
    along, across = np.linalg.qr(np.column_stack([sensitivities, np.ones(len(FIN_X))])).Q.T
    block = {"file": {"x": FIN_X, "u": 2 * sensitivities + misfit * noise * across}, "noise": noise}
    problem = build_fin_problem(block, parameters={"base": "Normal(2, 5)"}, define={"rate": 6}, solver=GALERKIN)
    model = problem._inverse_problem
    solver = GalerkinSolver.create_initial_solver(model.systems[0], {"base": 2.0}, for_inference=True)
    forward = ForwardModel(model, [solver], SolveStatistics())
    state = np.zeros(1)
    error = ErrorCovariance(noise * (0.1 * along + across)[:, None], np.zeros(len(FIN_X)))
    check = replace(error_budget.check_solvers(forward, state, [solver.create_coarser_solver()]), error=error)
    target = error_budget.create_marginal_target(forward, [check], np.full(len(FIN_X), noise))
    linearisation = target.linearise(state, forward(state[None])[0])
    assert error_budget.compute_solver_fractions(target, linearisation)["base"] == pytest.approx(0.005, rel=0.05)
    assert (error_budget.compute_mode_budget_ratio(target, linearisation, check) <= 1) == is_within_budget
