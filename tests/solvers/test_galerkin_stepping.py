"""Time stepping on the Galerkin engine, against closed forms."""

import pickle

import numpy as np
import pytest
from helpers import assert_error_within_sd, build_problem, draw_random_points
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy import cos, exp, pi, sin, sqrt
from scipy.integrate import solve_ivp
from scipy.special import erfc

import probpde
from probpde import InputError, UnresolvedError
from probpde.model.pde.time_dependence import STEADY_STATE_INDICATOR
from probpde.numerics.functionals import Functionals
from probpde.solvers.galerkin.solver import GalerkinSolver
from probpde.solvers.galerkin.stepping import SteppingScheme

ROD = {"x": [0, 1], "t": [0, 1]}
PLATE = {"x": [0, 1], "y": [0, 1], "t": [0, 1]}
SINE_CONDITIONS = {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"}
TOLERANCE = 0.005


def build_galerkin_problem(equation, conditions, domain=ROD, tolerance=TOLERANCE, **options):
    return build_problem(equation, conditions, domain, solver={"engine": "galerkin", "tolerance": tolerance}, **options)


def create_solver(equation, conditions, domain, values, **options):
    priors = dict.fromkeys(values, "LogNormal(0, 1)")
    problem = build_galerkin_problem(equation, conditions, domain, parameters=priors, **options)
    pde_system = problem._inverse_problem.systems[0].spatial_system
    return GalerkinSolver.create_initial_solver(pde_system, values, for_inference=True)


def compute_contact_solution(x, t):
    """Two bodies with effusivities 3 and 1 touch at x = 0.4."""
    profile = erfc(np.abs(x - 0.4) / sqrt(0.012 * t**2))
    return np.where(x < 0.4, 1 - profile / 4, 3 * profile / 4)


CLOSED_FORMS = {
    "nonlinear diffusion": (
        "u_t = div(u*grad(u))",
        {"t = 0": "u = 2 - (x^2 + y^2)/8", "boundary": "u = 2/sqrt(1 + t) - (x^2 + y^2)/(8*(1 + t))"},
        PLATE,
        lambda x, y, t: 2 / sqrt(1 + t) - (x**2 + y**2) / (8 * (1 + t)),
        {},
    ),
    "radiation and a gradient at the lower end": (
        "u_t = 0.5*u_xx",
        {"t = 0": "u = x + x^2", "x = 0": "u_x = 1", "x = 1": "dn(u) + 0.1*u^4 = 3 + 0.1*(2 + t)^4"},
        ROD,
        lambda x, t: x + x**2 + t,
        {},
    ),
    "travelling source": (
        "u_t = 0.1*u_xx + 0.9*sin(3*x - 3*t) - 3*cos(3*x - 3*t)",
        {"t = 0": "u = sin(3*x)", "boundary": "u = sin(3*x - 3*t)"},
        ROD,
        lambda x, t: sin(3 * x - 3 * t),
        {},
    ),
    "sine-Gordon kink": (
        "u_tt = u_xx - sin(u)",
        {
            "t = 0": ["u = 4*atan(exp(x/0.8))", "u_t = -1.5/cosh(x/0.8)"],
            "boundary": "u = 4*atan(exp((x - 0.6*t)/0.8))",
        },
        ROD,
        lambda x, t: 4 * np.arctan(exp((x - 0.6 * t) / 0.8)),
        {},
    ),
    "impulse after a steady start": (
        "u_t = 0.1*u_xx - t*(u - 2) + sin(pi*x)*delta(t - 0.3)",
        {"t = 0": "steady", "boundary": "u = 2"},
        ROD,
        lambda x, t: 2 + (t > 0.3) * sin(pi * x) * exp(-0.1 * pi**2 * (t - 0.3) - (t**2 - 0.09) / 2),
        {},
    ),
    "nonlinear scalar": (
        ["u_t = 0.1*u_xx - s*u", "s_t = -s^2"],
        {**SINE_CONDITIONS, "t = 0": ["u = sin(pi*x)", "s = 2"]},
        ROD,
        lambda x, t: sin(pi * x) * exp(-0.1 * pi**2 * t) / (1 + 2 * t),
        {"scalars": ["s"]},
    ),
    "flux of index 2": (
        ["u_t = (1 + t)*u_xx", "u(x=0) = t + t^2/2"],
        {"t = 0": "u = x^2/2 - x", "x = 0": "dn(u) = q", "x = 1": "u_x = 0"},
        ROD,
        lambda x, t: t + t**2 / 2 + x**2 / 2 - x,
        {"scalars": ["q"]},
    ),
    "time derivative on the boundary only": (
        "laplace(u) = 0",
        {"t = 0": "u = cos(pi*x)*cosh(pi*y)", "y = 1": "u_t + (1 + t)*dn(u) = 0", "boundary": "dn(u) = 0"},
        PLATE,
        lambda x, y, t: cos(pi * x) * np.cosh(pi * y) * exp(-pi * np.tanh(pi) * (t + t**2 / 2)),
        {},
    ),
    "discontinuous initial value": (
        "where(x < 0.4, 3, 1)*u_t = 0.006*t*diff(where(x < 0.4, 3, 1)*u_x, x)",
        {"t = 0": "u = where(x < 0.4, 1, 0)", "boundary": "u_x = 0"},
        ROD,
        compute_contact_solution,
        {},
    ),
    "regrowth from below the tolerance": (
        "u_t = 0.01*u_xx + where(t < 10, -1.4, 2)*u*(1 - u)",
        {"t = 0": "u = 0.5", "boundary": "u_x = 0"},
        {"x": [0, 1], "t": [0, 22]},
        lambda x, t: 1 / (1 + exp(np.where(t < 10, 1.4 * t, 34 - 2 * t))),
        {},
    ),
    "extinction with an infinite derivative": (
        "u_t = 0.1*u_xx - 6*max(u, 0)^(2/3)",
        {"t = 0": "u = 1", "boundary": "u_x = 0"},
        ROD,
        lambda x, t: np.maximum(1 - 2 * t, 0) ** 3,
        {},
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_stepped_solution_matches_closed_form(name):
    equation, conditions, domain, exact, options = CLOSED_FORMS[name]
    solution = probpde.solve(build_galerkin_problem(equation, conditions, domain, **options))
    points = draw_random_points(domain)
    assert_error_within_sd(solution, points, exact(*points.T), TOLERANCE, field="u", reference_error=1e-5)


@settings(max_examples=4, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    length=st.integers(-6, 4), duration=st.integers(-6, 7), size=st.integers(-8, 8), offset=st.sampled_from([0, 1e5])
)
def test_stepped_solution_is_invariant_to_units_and_offsets(length, duration, size, offset):
    define = {"L": 10.0**length, "T": 10.0**duration, "A": 10.0**size, "w": f"u/A - {offset}"}
    profile = f"u = A*({offset} + 2/(1 + t/T)^(1/3) - (x/L)^2/(6*(1 + t/T)))"
    domain = {"x": [0, define["L"]], "t": [0, define["T"]]}
    conditions = {"t = 0": profile, "boundary": profile}
    solution = probpde.solve(build_galerkin_problem("T*u_t = L^2*diff(w*u_x, x)", conditions, domain, define=define))
    x, t = draw_random_points(ROD).T
    exact = define["A"] * (offset + 2 / (1 + t) ** (1 / 3) - x**2 / (6 * (1 + t)))
    assert_error_within_sd(solution, np.column_stack([define["L"] * x, define["T"] * t]), exact, TOLERANCE)


def test_finer_solve_has_tighter_time_steps_than_a_verified_level():
    solver = create_solver("u_t = 0.2*t*u_xx", SINE_CONDITIONS, ROD, {})
    solver.create_coarser_solver().run_finer_solve({})
    field = solver.solve({})
    assert field.finer_mean.trajectory.tolerance < field.mean.trajectory.tolerance / 2


def test_split_residual_and_jacobians_equal_those_of_the_whole_weak_form():
    equation = "(2 + sin(u))*u_t = div((k + u^2)*grad(u)) - k*(u/3 - x*t)/2 + where(y > 0.5, u_x, t*u)"
    conditions = {"t = 0": "u = 3 + x", "x = 0": "u = 3 + t*y", "boundary": "dn(u) = k*(t - u)"}
    scheme = create_solver(equation, conditions, PLATE, {"k": 0.7}).scheme
    discretisation = scheme.discretisation
    start_state, state, rate = np.random.default_rng(0).uniform(0, 1, (3, discretisation.size))
    dae = scheme._create_dae(discretisation, {"k": 0.7}, start_state)
    inputs = {**discretisation.pde_system.time.build_steady_inputs({"k": 0.7}, 0.4), STEADY_STATE_INDICATOR: 0.0}
    arguments = inputs, state + dae.offset_state, rate
    np.testing.assert_allclose(
        dae.compute_residual(0.4, state, rate), discretisation.compute_residual(*arguments), atol=1e-10
    )
    all_entries = dae.compute_jacobian_entries(0.4, state, rate)
    for entries, expected in zip(all_entries, discretisation.assemble_jacobians(*arguments), strict=True):
        assert abs(dae.to_sparse_matrix(entries) - expected).max() < 1e-11 * abs(expected).max()


def test_stepped_solve_does_not_depend_on_history_or_pickling():
    conditions = {"t = 0": "u = sin(pi*x)*y", "boundary": "dn(u) = 0"}
    solver = create_solver("u_t = div(0.1*k*(1 + u)*grad(u))", conditions, PLATE, {"k": 1.0})
    assert isinstance(solver.scheme, SteppingScheme)
    functionals = Functionals.from_points(draw_random_points(PLATE, 5))
    solver.solve({"k": 2.0})
    expected = solver.solve({"k": 0.5}).evaluate_mean(functionals)
    restored = pickle.loads(pickle.dumps(solver))
    np.testing.assert_array_equal(restored.solve({"k": 0.5}).evaluate_mean(functionals), expected)


def test_latent_heat_is_not_stepped_over_on_galerkin_engine():
    equation = "(1 + where(u > 0.3 and u < 0.301, 200, 0))*u_t = 0.1*u_xx + 1"
    solver = create_solver(equation, {"t = 0": "u = 0", "boundary": "u_x = 0"}, ROD, {})
    final_value = solver.solve({}).evaluate_mean(Functionals.from_points(np.array([[0.5, 0.9]])))
    assert final_value == pytest.approx(0.7, abs=0.01)


def test_pieces_of_a_coefficient_that_switch_together_are_not_a_skipped_feature():
    equation = "u_t = diff((1 + min(max(5*u, 0), 1) - min(max(5*u - 1, 0), 1)/2)*u_x, x)"
    (features,) = create_solver(equation, SINE_CONDITIONS, ROD, {}).pde_system.nonlinear_features
    pairs = {"u": (np.array([0.19, 0.21, 0.19]), np.array([0.21, 0.19, 0.41]))}
    assert features.detect_skipped_features({}, pairs, 3).tolist() == [False, False, True]


def test_blow_up_of_an_unresolved_front_is_retried_on_a_finer_mesh():
    conditions = {"t = 0": "u = exp(-x^2)", "boundary": "u_x = 0"}
    solver = create_solver("u_t = u_xx + k*u*(1 - u)", conditions, {"x": [0, 100], "t": [0, 30]}, {"k": 2.0})
    field = solver.solve({"k": 1.0})
    assert len(field.mean.discretisation.mesh) > len(solver.mesh)

    def compute_rates(time, u):
        return np.diff(np.pad(u, 1, mode="edge"), 2) / 0.25**2 + u * (1 - u)

    x = np.arange(0.125, 100, 0.25)
    expected = solve_ivp(compute_rates, [0, 10], exp(-(x**2)), rtol=1e-6, atol=1e-12).y[:, -1]
    values = field.evaluate_mean(Functionals.from_points(np.column_stack([x, np.full(len(x), 10.0)])))
    assert values.sum() == pytest.approx(expected.sum(), rel=0.05)


@pytest.mark.parametrize(
    ("equation", "conditions", "error_type", "message"),
    [
        (
            "u_t = 0.1*u_xx + u^2",
            {"t = 0": "u = 2", "boundary": "u_x = 0"},
            UnresolvedError,
            r"blows up at t = 0\.(49|50)",
        ),
        ("u_t + u*u_x = 0", {"t = 0": "u = 2 - x^3", "x = 0": "u = 2"}, InputError, "not have a second derivative"),
        ("u_t = u_xx + sqrt(u - x)", {"t = 0": "u = 0.5", "boundary": "u_x = 0"}, InputError, "no finite value near"),
    ],
    ids=["blow-up", "shock", "undefined"],
)
def test_problem_without_a_solution_is_refused(equation, conditions, error_type, message):
    with pytest.raises(error_type, match=message):
        probpde.solve(build_galerkin_problem(equation, conditions))


def test_front_that_enters_a_dry_medium_has_its_exact_speed():
    conditions = {"t = 0": "u = 0", "x = 0": "u = t/2", "x = 1": "u = 0"}
    problem = build_galerkin_problem("u_t = diff(u*u_x, x)", conditions, tolerance=1e-2)
    points = draw_random_points(ROD)
    x, t = points.T
    expected = np.maximum(t / 2 - x / np.sqrt(2), 0)
    assert_error_within_sd(probpde.solve(problem), points, expected, 1e-2, reference_error=1e-4)


def test_negative_diffusivity_is_not_verified():
    conditions = {"t = 0": "u = x", "boundary": "u_x = 0"}
    problem = build_galerkin_problem("u_t = diff((u - 0.3)*u_x, x)/20", conditions, tolerance=1e-2)
    with pytest.raises(UnresolvedError, match="a diffusion coefficient is negative"):
        probpde.solve(problem)


def test_diffusivity_is_not_reflected_if_the_capacity_undershoots_with_it():
    """u + 2u² obeys the linear heat equation."""
    conditions = {"t = 0": "u = 1", "x = 0": "u = 0", "x = 1": "u_x = 0"}
    problem = build_galerkin_problem("(1 + 4*u)*u_t = diff((1 + 4*u)*u_x, x)/100", conditions, tolerance=1e-2)
    solution = probpde.solve(problem)
    points = draw_random_points({"x": [0, 1], "t": [0.05, 1]})
    potential = 3 - 3 * erfc(5 * points[:, 0] / sqrt(points[:, 1]))
    assert not solution._branch_solution.solver.problem.weak_form.equations.reflected_diffusivities
    assert solution.mean(points) == pytest.approx((sqrt(1 + 8 * potential) - 1) / 4, abs=1e-2)
