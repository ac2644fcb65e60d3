"""The finite-volume engine, against closed forms and exact balances."""

import pickle

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import erf, erfc

import probpde
from probpde.errors import InputError
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.finite_volume.applicability import get_discrete_form
from probpde.solvers.finite_volume.solver import FiniteVolumeSolver


def solve_problem(equations, conditions, domain, **arguments):
    equations = [equations] if isinstance(equations, str) else equations
    arguments = {"fields": ["u"], **arguments}
    solution = probpde.solve(probpde.Problem(equations=equations, conditions=conditions, domain=domain, **arguments))
    assert solution.engine == "finite-volume"
    return solution


def draw_points(domain, count=300):
    lower, upper = np.transpose(list(domain.values()))
    return np.random.default_rng(0).uniform(lower + np.array([0, 0.02]) * (upper - lower), upper, (count, 2))


def assert_calibrated(solution, points, expected, field=None, tolerance=1e-3, reference_error=1e-6):
    errors = solution.mean(points, field) - expected
    sds = solution.sd(points, field)
    assert np.sqrt(np.mean(errors**2)) < 2 * tolerance * expected.std()
    assert np.mean(np.abs(errors) < 3 * sds + reference_error * expected.std()) > 0.95
    assert np.sqrt(np.mean(sds**2)) < 10 * np.sqrt(np.mean(errors**2))


def test_porous_medium_matches_barenblatt_solution_and_stays_non_negative():
    domain = {"x": [-6, 6], "t": [1, 4]}
    conditions = {"t = 1": "u = max(1 - x^2/12, 0)", "boundary": "u_x = 0"}
    solution = solve_problem("u_t = diff(u^2, x, x)", conditions, domain)
    points = draw_points(domain)
    x, t = points.T
    assert_calibrated(solution, points, np.maximum(1 - x**2 / (12 * t ** (2 / 3)), 0) / t ** (1 / 3))
    assert solution.mean(points).min() > -1e-4


def test_latent_heat_in_a_narrow_range_matches_neumann_solution():
    domain = {"x": [0, 6], "t": [0, 1]}
    equation = "(1 + where(u > -1e-4 and u < 1e-4, 2/2e-4, 0))*u_t = u_xx"
    conditions = {"t = 0": "u = -0.5", "x = 0": "u = 1", "x = 6": "u = -0.5"}
    solution = solve_problem(equation, conditions, domain, solver={"tolerance": 5e-3})
    root = brentq(lambda s: np.exp(-(s**2)) * (1 / erf(s) - 0.5 / erfc(s)) - 2 * s * np.sqrt(np.pi), 0.01, 2)
    points = draw_points(domain)
    similarity = points[:, 0] / (2 * np.sqrt(points[:, 1]))
    expected = np.where(similarity < root, 1 - erf(similarity) / erf(root), 0.5 * (erfc(similarity) / erfc(root) - 1))
    assert_calibrated(solution, points, expected, tolerance=5e-3, reference_error=2e-4)


def test_fisher_wave_travels_at_its_exact_speed():
    domain = {"x": [-30, 70], "t": [0, 15]}
    conditions = {"t = 0": "u = 1/(1 + exp(x/sqrt(6)))^2", "boundary": "u_x = 0"}
    solution = solve_problem("u_t = u_xx + u*(1 - u)", conditions, domain)
    points = draw_points(domain)
    x, t = points.T
    assert_calibrated(solution, points, 1 / (1 + np.exp(x / np.sqrt(6) - 5 * t / 6)) ** 2)


@pytest.mark.parametrize(
    ("storage", "flux"), [("u + 2*u/(1 + 3*u)", "0.02*u_x - u"), ("u + 2*u^0.6", "(0.01 + u)*u_x - u^2")]
)
def test_stored_mass_balances_the_boundary_fluxes_to_rounding(storage, flux):
    solution = solve_problem(
        ["diff(S, t) = diff(F, x)", "mass = integral(S, over=domain)"],
        {"t = 0": "u = 0", "x = 0": "-F = 0.5", "x = 1": "F = 0"},
        {"x": [0, 1], "t": [0, 0.5]},
        scalars=["mass"],
        define={"S": storage, "F": flux},
        solver={"tolerance": 0.02},
    )
    assert solution.mean([[0.5, 0.2], [0.5, 0.5]], "mass") == pytest.approx([0.1, 0.25], abs=1e-12)


def test_condition_switches_from_a_flux_to_a_value():
    """Evaporation has its potential rate until the surface is dry, at t = π/16."""
    domain = {"x": [0, 4], "t": [0, 0.4]}
    conditions = {"t = 0": "u = 1", "x = 0": "min(u, 2 - u_x) = 0", "x = 4": "u_x = 0"}
    solution = solve_problem("u_t = u_xx", conditions, domain)
    times = np.array([0.05, 0.1, 0.18, 0.21, 0.3, 0.4])
    surface = np.column_stack([0 * times, times])
    expected = np.maximum(1 - 4 * np.sqrt(times / np.pi), 0)
    assert solution.mean(surface) == pytest.approx(expected, abs=1e-3)


def test_equation_that_is_nonlinear_in_the_rate_is_solved():
    domain = {"x": [0, 1], "t": [0, 1]}
    equation = "u_t + u_t^3 = u_xx + (pi^2 - 1)*exact - exact^3"
    conditions = {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"}
    solution = solve_problem(equation, conditions, domain, define={"exact": "exp(-t)*sin(pi*x)"})
    points = draw_points(domain)
    assert_calibrated(solution, points, np.exp(-points[:, 1]) * np.sin(np.pi * points[:, 0]))


def test_solution_survives_pickling():
    conditions = {"t = 0": "u = x", "boundary": "u_x = 0"}
    solution = solve_problem("u_t = diff((1 + u)*u_x, x)", conditions, {"x": [0, 1], "t": [0, 0.1]})
    solver = solution._branch_solution.solver
    points = [[0.3, 0.05], [1.0, 0.1]]
    functionals = solution._build_functionals(points, None)
    copy = pickle.loads(pickle.dumps(solver))
    assert np.array_equal(copy.solve({}).evaluate_mean(functionals), solution.mean(points))


@pytest.mark.parametrize(
    ("equation", "domain", "engine", "message"),
    [
        ("u_t = u_xx + u_yy - u^2", {"x": [0, 1], "y": [0, 1], "t": [0, 1]}, "finite-volume", "not one interval"),
        ("u_t + u_t^3 = u_xx", {"x": [0, 1], "t": [0, 1]}, "local", "needs the finite-volume engine"),
        ("u_t^2 = u_xx", {"x": [0, 1], "t": [0, 1]}, "auto", "not monotone"),
    ],
)
def test_unsupported_problem_is_rejected(equation, domain, engine, message):
    with pytest.raises(InputError, match=message):
        solve_problem(equation, {"t = 0": "u = x", "boundary": "u = x"}, domain, solver={"engine": engine})


def test_diffusivity_that_vanishes_at_both_ends_of_its_range_spreads_a_jump():
    """For u_t = (u·(1 − u)·u_x)_x, a jump from 1 to 0 becomes the ramp u = 1/2 − x/(2√t)."""
    domain = {"x": [-2, 2], "t": [0, 1]}
    conditions = {"t = 0": "u = step(-x)", "boundary": "u_x = 0"}
    solution = solve_problem("u_t = diff(u*(1 - u)*u_x, x)", conditions, domain, solver={"tolerance": 5e-3})
    points = draw_points(domain)
    expected = np.clip(0.5 - points[:, 0] / (2 * np.sqrt(points[:, 1])), 0, 1)
    assert_calibrated(solution, points, expected, tolerance=5e-3, reference_error=1e-4)


def test_uptake_of_order_zero_leaves_a_dead_core():
    conditions = {"t = 0": "u = 0", "x = 0": "u = 1", "x = 1": "u_x = 0"}
    solution = solve_problem("u_t = u_xx - where(u > 0, 8, 0)", conditions, {"x": [0, 1], "t": [0, 2]})
    x = np.linspace(0, 1, 21)
    expected = np.maximum(1 - 2 * x, 0) ** 2
    assert solution.mean(np.column_stack([x, 0 * x + 2])) == pytest.approx(expected, abs=1e-3)


def test_negative_argument_of_a_root_is_reported():
    conditions = {"t = 0": "u = 1", "x = 0": "u = 1 - 2*t", "x = 1": "u_x = 0"}
    with pytest.raises(InputError, match="no finite value near x = "):
        solve_problem(
            "u_t = u_xx - sqrt(u)", conditions, {"x": [0, 1], "t": [0, 1]}, solver={"engine": "finite-volume"}
        )


@pytest.fixture(scope="module")
def sphere_solver():
    """Two materials with an unknown interface, a bath, and a storage that is not linear."""
    problem = probpde.Problem(
        fields=["u"],
        scalars=["bath", "total"],
        equations=[
            "diff(u + b*u^2, t) = diff(where(r < a, 1, 0.2)*r^2*u_r, r)/r^2",
            "bath_t = -0.2*u_r(r=1)",
            "total = bath + integral(r^2*(u + b*u^2), over=domain)",
        ],
        domain={"r": [0, 1], "t": [0, 1]},
        parameters={"a": "Uniform(0.3, 0.7)", "b": "Uniform(0, 2)"},
        conditions={"t = 0": ["u = 0", "bath = 1"], "r = 0": "u_r = 0", "r = 1": "0.2*u_r = 5*(bath - u)"},
    )
    form = get_discrete_form(problem._inverse_problem.systems[0])
    return FiniteVolumeSolver.create_initial_solver(form, {"a": 0.5, "b": 1.0}, for_inference=False, is_near_mode=False)


def evaluate_variable(field, index, points):
    return field.evaluate_mean(Functionals.from_points(np.array(points), index))


def test_batch_agrees_with_separate_solves_and_conserves_mass(sphere_solver):
    members = [{"a": a, "b": b} for a, b in np.random.default_rng(0).uniform([0.3, 0], [0.7, 2], (4, 2))]
    points = [[0.1, 0.3], [0.6, 0.3], [1.0, 1.0]]
    for values, field in zip(members, sphere_solver.solve_batch(members), strict=True):
        expected = evaluate_variable(sphere_solver.solve(values), 0, points)
        assert evaluate_variable(field, 0, points) == pytest.approx(expected, abs=1e-3)
        assert evaluate_variable(field, 2, points) == pytest.approx(1, abs=1e-3)


def test_outputs_are_smooth_in_the_parameters(sphere_solver):
    """Adaptive steps would add jitter of about the tolerance, 2e-4."""
    fields = [sphere_solver.solve({"a": 0.5, "b": b}) for b in np.linspace(0.97, 1.03, 7)]
    outputs = [evaluate_variable(field, 0, [[0.6, 0.3]])[0] for field in fields]
    assert np.ptp(outputs) > 1e-3
    assert np.abs(np.diff(outputs, 4)).max() < 1e-8


def test_moving_mesh_follows_a_thin_viscous_shock_and_conserves_its_mass():
    domain = {"x": [0, 1], "t": [0, 1]}
    conditions = {"t = 0": "u = (1 - tanh((x - 0.2)/0.004))/2", "x = 0": "F = 0.5", "x = 1": "F = 0"}
    solution = solve_problem(
        ["u_t + diff(F, x) = 0", "mass = integral(u, over=domain)"],
        conditions,
        domain,
        scalars=["mass"],
        define={"F": "u^2/2 - 0.001*u_x"},
        solver={"tolerance": 5e-3},
    )
    field = solution._branch_solution.field
    assert field.raw.mean.layout.form.is_moving
    assert np.diff(solution.mean([[0.5, 0.25], [0.5, 1.0]], "mass")) == pytest.approx(0.375, abs=1e-10)
    points = draw_points(domain, 1000)
    expected = (1 - np.tanh((points[:, 0] - 0.2 - points[:, 1] / 2) / 0.004)) / 2
    assert_calibrated(solution, points, expected, "u", tolerance=5e-3, reference_error=1e-5)
    assert np.abs(solution.mean(points, "u") - 0.5).max() < 0.501
    x = np.array([0.44, 0.447, 0.45, 0.455])
    rates = field.evaluate_mean(Functionals.from_term(Term(0, (0, 1)), np.column_stack([x, 0 * x + 0.5])))
    assert rates == pytest.approx(62.5 / np.cosh((x - 0.45) / 0.004) ** 2, abs=3)


def test_boundary_derivative_is_that_of_the_conserved_flux():
    conditions = {"t = 0": "u = 0", "x = 0": "-(0.1 + u^2)*u_x = 1 + t", "x = 1": "u = 0"}
    solution = solve_problem("u_t = diff((0.1 + u^2)*u_x, x)", conditions, {"x": [0, 1], "t": [0, 1]})
    points = np.array([[0, 0.01], [0, 0.4], [0, 1.0]])
    slopes = solution._branch_solution.field.evaluate_mean(Functionals.from_term(Term(0, (1, 0)), points))
    assert -(0.1 + solution.mean(points) ** 2) * slopes == pytest.approx(1 + points[:, 1], rel=1e-9)


def test_periodic_interval_with_a_steady_start_matches_the_galerkin_engine():
    arguments = {
        "fields": ["u"],
        "equations": ["u_t = 0.1*u_xx - u^3 - u + 2 + step(t - 0.1)*sin(2*pi*x) + delta(x - 0.3)"],
        "domain": {"x": {"range": [0, 1], "periodic": True}, "t": [0, 0.3]},
        "conditions": {"t = 0": "steady"},
    }
    points = draw_points({"x": [0, 1], "t": [0, 0.3]})
    reference = probpde.solve(probpde.Problem(**arguments, solver={"engine": "galerkin", "tolerance": 1e-4}))
    solution = probpde.solve(probpde.Problem(**arguments))
    assert solution.engine == "finite-volume"
    assert_calibrated(solution, points, reference.mean(points), reference_error=1e-4)
