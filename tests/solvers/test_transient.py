"""Transient problems, against closed forms."""

import pickle

import numpy as np
import pytest
from helpers import assert_error_within_sd, build_problem, compute_rms, draw_random_points
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy import cos, exp, pi, sin, sqrt
from scipy.special import erf, erfc

import probpde
from probpde import InputError, UnresolvedError
from probpde.io.inputs import examples
from probpde.numerics.functionals import Functionals
from probpde.report.solution_plots import plot_solution
from probpde.solvers.selection import EngineSelector
from probpde.solvers.transient import krylov_reduction
from probpde.solvers.transient import solver as transient_solver
from probpde.solvers.transient.exponential_integrator import ExponentialTrajectory
from probpde.solvers.transient.trajectory import SteppedTrajectory

ROD = {"x": [0, 1], "t": [0, 1]}
PLATE = {"x": [0, 1], "y": [0, 1], "t": [0, 1]}
HEAT = "u_t = 0.1*u_xx"
SINE_CONDITIONS = {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"}
INSULATED = {"t = 0": "u = 0", "boundary": "u_x = 0"}
IMAGES = 2 * np.arange(-5, 6)[:, None]


def solve_transient(equation, conditions, domain=ROD, **options):
    return probpde.solve(build_problem(equation, conditions, domain, **options))


def assert_matches_exact(solution, exact, domain=ROD, **options):
    points = draw_random_points(domain)
    assert_error_within_sd(solution, points, exact(*points.T), **options)


def get_trajectory(solution):
    return solution._branch_solution.field.raw.trajectory


@pytest.fixture(params=[ExponentialTrajectory, SteppedTrajectory], ids=["exact", "integrator"])
def trajectory_type(request, monkeypatch):
    if request.param is SteppedTrajectory:
        monkeypatch.setattr(transient_solver, "integrate_linear", lambda *_: None)
    return request.param


def compute_sine_decay(x, t):
    return sin(pi * x) * exp(-0.1 * pi**2 * t)


def compute_diffusion_front(x, t, diffusivity=0.01):
    return (t > 0) * erfc(x / sqrt(4 * diffusivity * np.maximum(t, 1e-30)))


def compute_point_release(x, t, location):
    """The Green's function of an insulated rod, by the method of images."""
    squared_width = 0.4 * np.maximum(t, 1e-30)
    return (
        (t > 0)
        * sum(exp(-((x - image + IMAGES) ** 2) / squared_width).sum(axis=0) for image in (location, -location))
        / sqrt(pi * squared_width)
    )


CLOSED_FORMS = {
    "first order": (HEAT, SINE_CONDITIONS, compute_sine_decay),
    "second order": (
        "u_tt = 4*u_xx",
        {"t = 0": ["u = sin(pi*x)", "u_t = sin(2*pi*x)"], "boundary": "u = 0"},
        lambda x, t: sin(pi * x) * cos(2 * pi * t) + sin(2 * pi * x) * sin(4 * pi * t) / (4 * pi),
    ),
    "time-dependent coefficient": (
        "u_t = 0.1*(1 + t)*u_xx",
        SINE_CONDITIONS,
        lambda x, t: compute_sine_decay(x, t + t**2 / 2),
    ),
    "discontinuous coefficient": (
        "u_t = where(t < 0.4, 0.1, 0.3)*u_xx",
        SINE_CONDITIONS,
        lambda x, t: compute_sine_decay(x, t + 2 * np.maximum(t - 0.4, 0)),
    ),
    "Burgers": (
        "u_t + u*u_x = 0.02*u_xx",
        dict.fromkeys(["t = 0", "boundary"], "u = 0.5 - 0.5*tanh((x - 0.2 - 0.5*t)/0.08)"),
        lambda x, t: 0.5 - 0.5 * np.tanh((x - 0.2 - 0.5 * t) / 0.08),
    ),
    "dynamic boundary condition": (
        HEAT,
        {"t = 0": "u = cos(2*x)", "x = 0": "u_x = 0", "x = 1": "-tan(2)/2*u_t + 0.1*u_x = 0"},
        lambda x, t: cos(2 * x) * exp(-0.4 * t),
    ),
    "absorbing ends": (
        "u_tt = u_xx",
        {"t = 0": ["u = exp(-((x - 0.5)/0.1)^2)", "u_t = 0"], "boundary": "u_t + dn(u) = 0"},
        lambda x, t: sum(exp(-(((x - 0.5 + direction * t) / 0.1) ** 2)) for direction in (-1, 1)) / 2,
    ),
    "steady initial condition": (
        "u_t = 0.01*u_xx + 0.02",
        {"t = 0": "steady", "x = 0": "u = step(t)", "x = 1": "u = 0"},
        lambda x, t: x * (1 - x) + compute_diffusion_front(x, t),
    ),
    "nonlinear steady initial condition": (
        "u_t = diff(u*u_x, x)",
        {"t = 0": "steady", "x = 0": "u = 2", "x = 1": "u = 1"},
        lambda x, t: sqrt(4 - 3 * x),
    ),
    "incompatible initial condition": (
        "u_t = 0.01*u_xx",
        {"t = 0": "u = 0", "x = 0": "u = 1", "x = 1": "u = 0"},
        compute_diffusion_front,
    ),
    "discontinuous initial condition": (
        "u_t = 0.004*u_xx",
        {"t = 0": "u = step(x - 0.47)", "boundary": "u_x = 0"},
        lambda x, t: (1 + erf((x - 0.47) / sqrt(0.016 * t))) / 2,
    ),
    "a square wave": (
        "u_t = 0.01*u_xx",
        {"t = 0": "u = 0", "x = 0": "u = step(sin(20*t))", "x = 1": "u = 0"},
        lambda x, t: sum((-1) ** k * compute_diffusion_front(x, t - k * pi / 20) for k in range(7)),
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_transient_solve_matches_closed_form(name):
    equation, conditions, exact = CLOSED_FORMS[name]
    assert_matches_exact(solve_transient(equation, conditions), exact)


def test_transient_solve_handles_field_without_spatial_derivatives():
    solution = solve_transient(
        ["u_t = 0.1*u_xx", "w_t = u - 2*w"], {**SINE_CONDITIONS, "t = 0": ["u = sin(pi*x)", "w = 0"]}, fields=["u", "w"]
    )
    assert_matches_exact(
        solution, lambda x, t: (compute_sine_decay(x, t) - sin(pi * x) * exp(-2 * t)) / (2 - 0.1 * pi**2), field="w"
    )


def test_algebraic_field_needs_no_initial_condition():
    solution = solve_transient(
        ["u_t = 0.1*u_xx + p", "-p_xx = u"], {**SINE_CONDITIONS, "boundary": ["u = 0", "p = 0"]}, fields=["u", "p"]
    )
    assert_matches_exact(solution, lambda x, t: compute_sine_decay(x, t) * exp(t / pi**2), field="u")
    assert_matches_exact(solution, lambda x, t: compute_sine_decay(x, t) * exp(t / pi**2) / pi**2, field="p")


def test_time_may_be_first_coordinate():
    domain = {"t": [0, 2], "x": [0, 1]}
    assert_matches_exact(
        solve_transient("u_t = div(0.1*grad(u))", SINE_CONDITIONS, domain),
        lambda t, x: compute_sine_decay(x, t),
        domain,
    )


def test_transient_solve_is_accurate_with_large_start_time(trajectory_type):
    domain = {"x": [0, 1], "t": [1e9, 1e9 + 1000]}
    conditions = {"t = 1e9": "u = 0", "x = 0": "u = step(t - 1e9 - 100)", "x = 1": "u = 0"}
    assert_matches_exact(
        solve_transient("u_t = 1e-5*u_xx", conditions, domain),
        lambda x, t: compute_diffusion_front(x, t - 1e9 - 100, 1e-5),
        domain,
    )


@pytest.mark.parametrize(
    ("source", "flux", "exact"),
    [
        (
            "sin(pi*x/2)^2*delta(2*t - 0.6)",
            "0",
            lambda x, t: (t > 0.3) * (1 - cos(pi * x) * exp(-0.1 * pi**2 * (t - 0.3))) / 4,
        ),
        ("0", "delta(t)", lambda x, t: compute_point_release(x, t, 0)),
        ("delta(x - 0.4)*delta(t)", "0", lambda x, t: compute_point_release(x, t, 0.4)),
    ],
    ids=["source", "flux", "release"],
)
def test_impulse_response_matches_closed_form(source, flux, exact, trajectory_type):
    conditions = {"t = 0": "u = 0", "x = 0": f"0.1*dn(u) = {flux}", "x = 1": "u_x = 0"}
    assert_matches_exact(solve_transient(f"{HEAT} + {source}", conditions), exact)


GAUSSIAN, TRIANGLE = "exp(-s^2)/sqrt(pi)/w", "max(0, 1 - abs(s))/w"


@pytest.mark.parametrize(
    ("pulse", "offset"),
    [(GAUSSIAN, 0), (TRIANGLE, 0), (GAUSSIAN, 0.5), ("where(abs(s) < 1, 0.5/w, 0)", 0.5)],
    ids=["Gaussian", "triangle", "Gaussian on an offset", "box on an offset"],
)
def test_narrow_pulse_is_not_stepped_over(pulse, offset, trajectory_type):
    conditions = {"t = 0": "u = 5*q*(1 - x)^2", "x = 0": f"0.1*dn(u) = q + {pulse}", "x = 1": "u_x = 0"}
    solution = solve_transient(HEAT, conditions, define={"w": 1e-7, "s": "(t - 0.3137)/w", "q": offset})
    assert isinstance(get_trajectory(solution), trajectory_type)
    assert_matches_exact(
        solution, lambda x, t: offset * (t + 5 * (1 - x) ** 2) + compute_point_release(x, t - 0.3137, 0)
    )


@pytest.mark.parametrize("width", [1e-3, 1e-5, 1e-7])
@pytest.mark.parametrize("pulse", [GAUSSIAN, TRIANGLE])
def test_integrator_captures_whole_pulse_after_long_stationary_period(pulse, width):
    solution = solve_transient(f"{HEAT} + {pulse} + 1e-12*u^2", INSULATED, define={"w": width, "s": "(t - 0.3137)/w"})
    assert solution.mean([[0.5, 0.9]]) == pytest.approx(1, abs=min(1e-3, 3 * solution.sd([[0.5, 0.9]])[0]))


def test_pulse_is_detected_in_exponent_that_contains_field():
    solution = solve_transient(f"{HEAT} + exp(-((t - 0.4)/1e-4)^2 - u)/1e-4/sqrt(pi)", INSULATED)
    assert_matches_exact(solution, lambda x, t: np.log(2) * (t > 0.4))


def test_forcing_is_accurate_if_it_overflows_before_its_start(trajectory_type):
    solution = solve_transient(f"{HEAT} + step(t - 0.4)*exp(-(t - 0.4)/1e-3)/1e-3", INSULATED)
    assert_matches_exact(solution, lambda x, t: 1 - exp(-np.maximum(t - 0.4, 0) / 1e-3), reference_error=1e-8)


def test_exponential_integrator_agrees_with_time_stepping(monkeypatch):
    conditions = {"t = 0": "u = x", "x = 0": "u = sin(9*t)", "x = 1": "u_x + u = step(t - 0.5)"}
    exact = solve_transient(f"{HEAT} - 0.3*u_x + x*t", conditions, solver={"points": 60})
    monkeypatch.setattr(transient_solver, "integrate_linear", lambda *_: None)
    stepped = solve_transient(f"{HEAT} - 0.3*u_x + x*t", conditions, solver={"points": 60})
    points = draw_random_points(ROD)
    assert (type(get_trajectory(exact)), type(get_trajectory(stepped))) == (ExponentialTrajectory, SteppedTrajectory)
    difference = exact.mean(points) - stepped.mean(points)
    assert compute_rms(difference) < 2e-4
    assert compute_rms(difference) < 2 * compute_rms(stepped.sd(points))


def test_two_dimensional_problem_is_integrated_in_krylov_space():
    conditions = {"t = 0": "u = sin(pi*x)*sin(pi*y) + sin(3*pi*x)*sin(2*pi*y)", "boundary": "u = 0"}
    solution = solve_transient(
        "u_t = 0.02*laplace(u)", conditions, PLATE, solver={"engine": "local", "tolerance": 3e-3}
    )

    def compute_exact(x, y, t):
        return sum(
            sin(m * pi * x) * sin(n * pi * y) * exp(-0.02 * pi**2 * (m**2 + n**2) * t) for m, n in [(1, 1), (3, 2)]
        )

    assert (
        len(get_trajectory(solution)._matrix)
        < krylov_reduction._MAX_DENSE_SIZE
        < solution._branch_solution.field.raw.discretisation.size
    )
    assert_matches_exact(solution, compute_exact, PLATE, tolerance=3e-3)


@pytest.mark.parametrize(
    ("equation", "conditions"),
    [
        ("u_t = u_xx + u^2", {"t = 0": "u = 2", "boundary": "u_x = 0"}),
        ("u_t = -0.1*u_xx", SINE_CONDITIONS),
        ("u_t + 0.3*u*u_x = 0", {"t = 0": "u = 1.5 - tanh(10*(x - 0.3))", "x = 0": "u = 1.5 + tanh(3)"}),
    ],
    ids=["blow-up", "backward heat", "shock"],
)
def test_problem_without_smooth_solution_is_not_verified(equation, conditions):
    with pytest.raises(UnresolvedError):
        solve_transient(equation, conditions, solver={"max_points": 150})


@pytest.mark.parametrize(("inlet", "outlet", "speed"), [(0, 1, 1), (1, 0, -1)])
def test_advection_stays_bounded_at_any_cell_peclet_number(inlet, outlet, speed):
    conditions = {"t = 0": "u = 0", f"x = {inlet}": "u = 1", f"x = {outlet}": "u_x = 0"}
    domain = {"x": [0, 1], "t": [0, 20]}
    column = build_problem(
        f"u_t + {speed}*u_x = D*u_xx",
        conditions,
        domain,
        parameters={"D": "LogUniform(1e-9, 1)"},
        solver={"points": 40},
    )
    points = np.vstack([draw_random_points(ROD), draw_random_points(domain)])
    solver = probpde.solve(column, {"D": 0.25})._branch_solution.solver
    for peclet in 10.0 ** np.arange(-1, 5):
        mean = solver.solve({"D": 1 / 40 / peclet}).evaluate_mean(Functionals.from_points(points, 0))
        assert np.abs(mean - 0.5).max() < 0.8, peclet
        assert mean[points[:, 1] > 10] == pytest.approx(1, abs=1e-3), peclet


powers = st.integers(-9, 9).map(lambda power: 10.0**power)
shifts = st.sampled_from([0, -3, 1e4])


@settings(max_examples=10)
@given(powers, powers, powers, shifts, shifts, shifts, st.booleans())
def test_transient_solve_is_invariant_to_units_and_offsets(length, duration, size, left, start, offset, is_nonlinear):
    x0 = left * length
    t0 = start * duration
    u0 = offset * size
    domain = {"x": [x0, x0 + length], "t": [t0, t0 + duration]}
    define = {"L": length, "P": duration, "U": size, "X": f"(x - {x0})/L", "s": f"(t - {t0})/P", "w": f"(u - {u0})/U"}
    define["e"] = "sin(pi*X)*exp(-0.1*pi^2*s)"
    equation = "P*u_t/U = 0.1*L^2*u_xx/U"
    if is_nonlinear:
        equation += " + e^2 - w^2"
    solution = solve_transient(equation, {f"t = {t0}": "w = e", "boundary": "w = 0"}, domain, define=define)
    assert_matches_exact(
        solution, lambda x, t: u0 + size * compute_sine_decay((x - x0) / length, (t - t0) / duration), domain
    )
    assert len(solution.points) < (70 if is_nonlinear else 60)


def test_covariance_and_samples_agree_with_sd():
    solution = solve_transient(HEAT, {**SINE_CONDITIONS, "t = 0": "u = 1"})
    points = draw_random_points(ROD, 12)
    covariance = solution.cov(points)
    sd = solution.sd(points)
    samples = solution.sample(points, 4000)
    np.testing.assert_allclose(np.diag(covariance), sd**2, rtol=1e-8)
    assert np.linalg.eigvalsh(covariance).min() > -1e-12 * covariance.max()
    assert (np.abs(samples.mean(axis=0) - solution.mean(points)) < 0.1 * sd).all()
    np.testing.assert_allclose(np.corrcoef(samples.T), covariance / np.outer(sd, sd), atol=0.08)


def test_initial_condition_is_reproduced_exactly():
    solution = solve_transient(HEAT, {**SINE_CONDITIONS, "t = 0": "u = 1 + x"})
    points = [[0.01, 0], [0.5, 0]]
    assert solution.mean(points) == pytest.approx([1.01, 1.5], abs=1e-14)
    assert solution.sd(points).max() < 1e-9


def test_space_time_plot_has_readable_log_axis_labels():
    domain = {"x": {"range": [0.01, 100], "scale": "log"}, "t": [0, 1]}
    solution = solve_transient("u_t = x^2*u_xx", {"t = 0": "u = 1 + x", "boundary": "u = 1 + x"}, domain)
    branch = solution._branch_solution
    axes, _ = plot_solution(lambda *size: Figure(size), solution._inverse_problem, branch.field, branch.solver, {})
    assert {"0.1", "1", "10"} <= {label.get_text() for label in axes[0, 0].get_xticklabels()}


WAVE = "u_tt = u_xx"
INVALID_INPUTS = [
    (HEAT, {"boundary": "u = 0"}, {}, 'the start is missing; add "t = 0"'),
    (HEAT, {"t = 1": "u = 0", "boundary": "u = 0"}, {}, "only at its start, t = 0"),
    (HEAT, {"t = 0": "u = 0"}, {}, "no condition"),
    (WAVE, SINE_CONDITIONS, {}, "initial condition is needed for u_t"),
    (HEAT, {**SINE_CONDITIONS, "t = 0": ["u = 0", "u_t = 0"]}, {}, "must give one of u, once"),
    (HEAT, {**SINE_CONDITIONS, "t = 0": "u^2 = 1"}, {}, "must give one of u, once"),
    (HEAT, {**SINE_CONDITIONS, "t = 0": "u = delta(x - 0.5)"}, {}, "goes in the equation"),
    (HEAT, {**SINE_CONDITIONS, "t = 0": ["steady", "u = 0"]}, {}, "must stand alone"),
    (HEAT, {**INSULATED, "t = 0": "steady"}, {}, "start is not unique"),
    (HEAT, {**SINE_CONDITIONS, "boundary": "steady"}, {}, "only the start of time"),
    (HEAT, {**SINE_CONDITIONS, "x = 0 and t < 0.5": "u = 1"}, {}, "use where()"),
    (HEAT, {**SINE_CONDITIONS, "x = t": "u = 1"}, {}, "use where()"),
    (f"{HEAT} + delta(x - t)", SINE_CONDITIONS, {}, "moving point"),
    (f"{HEAT} + u*delta(t - 0.5)", SINE_CONDITIONS, {}, "use a short pulse"),
    ("u_t = diff(where(x < t, 1, 2)*u_x, x)", SINE_CONDITIONS, {}, "interface that moves"),
    ("diff(step(t - 0.5)*u + u, t) = u_xx", SINE_CONDITIONS, {}, "an expression that jumps"),
    ("u_t^2 = u_xx", SINE_CONDITIONS, {}, "nonlinear in a time derivative"),
    ("u_xx = t", SINE_CONDITIONS, {}, "need a time derivative"),
    ("u_ttt = u_xx", SINE_CONDITIONS, {}, "first or second order"),
    (HEAT, SINE_CONDITIONS, {"solver": {"engine": "global"}}, "solver.engine"),
    (HEAT, SINE_CONDITIONS, {"sampler": {"method": "pseudo-marginal"}}, "for steady problems"),
    (HEAT, SINE_CONDITIONS, {"domain": {"x": [0, 1], "t": {"range": [0, 1], "periodic": True}}}, "periodic"),
    ("u_t = -u", {"t = 0": "u = 1"}, {"domain": {"t": [0, 1]}}, "at least one spatial coordinate"),
    (HEAT, SINE_CONDITIONS, {"data": {"file": {"x": [0.5], "t": [2], "u": [0]}, "noise": 1}}, "outside"),
    (HEAT, SINE_CONDITIONS, {"data": {"file": {"x": [0.5], "u": [0]}, "noise": 1}}, "no column 't'"),
]


@pytest.mark.parametrize(
    ("equation", "conditions", "options", "message"), INVALID_INPUTS, ids=[case[-1] for case in INVALID_INPUTS]
)
def test_invalid_transient_input_is_rejected_with_message(equation, conditions, options, message):
    with pytest.raises(InputError) as caught:
        build_problem(equation, conditions, **{"domain": ROD, **options})
    assert message in str(caught.value)


LATENT_HEATS = {
    "where(abs(u - 0.3) < 0.01, 10, 0)": 0.2,
    "where(u > 0.3 and u < 0.301, 200, 0)": 0.2,
    "0.2*exp(-((u - 0.3)/0.002)^2)/0.002/sqrt(pi)": 0.2,
}


@pytest.mark.parametrize(("capacity", "heat"), LATENT_HEATS.items())
def test_latent_heat_is_not_stepped_over(capacity, heat):
    solution = solve_transient(f"(1 + {capacity})*u_t = 0.1*u_xx + 1", INSULATED, solver={"tolerance": 0.02})
    assert solution.mean([[0.5, 0.9]]) == pytest.approx(0.9 - heat, abs=0.01)


def test_refinement_reaches_tolerance_despite_boundary_flux_jump(tmp_path):
    pde_system = probpde.load(examples.copy_example("pumping", tmp_path))._inverse_problem.systems[0]
    verified_level = EngineSelector(pde_system, {"T": 63.0, "S": 2.9e-5}, str, for_inference=True).refine_to_tolerance(
        1e-6
    )
    assert verified_level.meets_tolerance(1e-6)


def test_transient_field_has_the_same_variance_after_pickling():
    content = build_problem("u_t + u_x = 0", {"t = 0": "u = sin(3*x)", "x = 0": "u = -sin(3*t)"}, ROD)
    field = EngineSelector(content._inverse_problem.systems[0], {}, str).create_initial_solver().solve({})
    copied = pickle.loads(pickle.dumps(field))
    functionals = Functionals.from_points(draw_random_points(ROD, 5))
    np.testing.assert_allclose(copied.evaluate_variance(functionals), field.evaluate_variance(functionals), rtol=1e-9)


def test_speed_that_a_scalar_throttles_is_not_overdamped():
    """At the initial state the speed would reach 100. The scalar keeps it near 1, and its integral is known."""
    domain = {"x": [0, 2], "t": [0, 1]}
    conditions = {"t = 0": ["u = exp(-((x - 0.4)/0.08)^2)", "s = 0"], "x = 0": "u = 0"}
    equations = ["u_t + 100*(t - s)*u_x = 0", "s_t = 100*(t - s)"]
    solution = probpde.solve(build_problem(equations, conditions, domain, scalars=["s"], solver={"max_points": 400}))
    points = draw_random_points(domain)
    x, t = points.T
    expected = np.exp(-(((x - 0.4 - t + (1 - np.exp(-100 * t)) / 100) / 0.08) ** 2))
    assert solution.mean(points, "u") == pytest.approx(expected, abs=2e-3)
