"""Radau steps for sharp fronts, fluxes and dispersive waves, and what a failed time integration reports."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from helpers import assert_error_within_sd, build_problem, draw_random_points
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import cos, exp, pi, sin, sqrt
from scipy import special

import probpde
from probpde.errors import SolveError
from probpde.linalg.orderings import find_band_ordering
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.galerkin.radau_scheme import RadauScheme
from probpde.solvers.selection import EngineSelector
from probpde.solvers.transient.failures import IntegrationError, Symptom, refine_until_integrable
from probpde.solvers.transient.radau_method import StageSystem, get_radau_method

ROD = {"x": [0, 1], "t": [0, 1]}


@settings(max_examples=15)
@given(st.integers(3, 9), st.integers(0, 1000))
def test_step_matches_the_matrix_exponential_to_its_order(stage_count, seed):
    generator = np.random.default_rng(seed)
    is_stored = np.abs(np.subtract.outer(*[generator.permutation(12)] * 2)) <= 2
    stiffness = generator.normal(size=is_stored.shape) * is_stored
    mass = np.diag(generator.uniform(1, 2, 12))
    start = generator.normal(size=12)
    pattern = scipy.sparse.csr_array(is_stored.astype(float))
    method = get_radau_method(stage_count)
    system = StageSystem(method, pattern, find_band_ordering(pattern))
    step_size = 0.5 / np.linalg.norm(stiffness, 2)
    rhs = np.outer(method.rate_matrix.sum(axis=1), mass @ start) / step_size
    stages = system.factorise_uniform(stiffness[is_stored], mass[is_stored], step_size)(rhs)
    stiffnesses = np.tile(stiffness[is_stored], (stage_count, 1))
    assert system.factorise_varying(stiffnesses, mass[is_stored], step_size)(rhs) == pytest.approx(stages, abs=1e-9)
    expected = scipy.linalg.expm(-step_size * np.linalg.solve(mass, stiffness)) @ start
    assert stages[-1] == pytest.approx(expected, abs=max(0.2 ** (2 * stage_count), 1e-9))


def test_front_at_a_peclet_number_of_5000_matches_closed_form():
    conditions = {"t = 0": "u = 0", "x = 0": "u = 1", "x = 1": "u_x = 0"}
    domain = {"x": [0, 1], "t": [0, 0.9]}
    # The points are all in the front, which is about a tenth of the domain that the tolerance averages over.
    solution = probpde.solve(build_problem("u_t + u_x = 2e-4*u_xx", conditions, domain, solver={"tolerance": 3e-4}))
    t, offsets = np.random.default_rng(0).uniform([0.1, -0.06], [0.9, 0.06], (200, 2)).T
    x = t + offsets
    width = sqrt(8e-4 * t)
    expected = (special.erfc(offsets / width) + exp(-((offsets / width) ** 2)) * special.erfcx((x + t) / width)) / 2
    assert solution.engine == "galerkin"
    assert_error_within_sd(solution, np.column_stack([x, t]), expected)


def test_flux_over_eight_decades_has_relative_accuracy_also_after_pickling():
    times = np.geomspace(1e-4, 1e4, 9)
    expected = 2 / sqrt(pi * 1e-9 * times)
    definition = build_problem(
        "u_t = 1e-9*u_xx",
        {"t = 0": "u = c", "x = 0": "u = 0", "x = 0.03": "u = c"},
        {"x": [0, 0.03], "t": [0, 1e4]},
        parameters={"c": "LogUniform(0.1, 10)"},
        data=[{"file": {"t": times, "q": expected}, "observe": "u_x", "value": "q", "at": {"x": 0}, "noise": 1}],
    )
    selector = EngineSelector(definition._inverse_problem.systems[0], {"c": 2.0}, print, for_inference=True)
    level = selector.refine_to_tolerance(1e-4)
    fluxes = Functionals.from_term(Term(0, (1, 0)), np.column_stack([0 * times, times]))
    computed = level.field.evaluate_mean(fluxes)
    assert computed == pytest.approx(expected, rel=1e-3)
    sds = sqrt(level.field.evaluate_variance(fluxes))
    assert np.all(np.abs(computed - expected) < 3 * sds)
    assert np.all(sds < 1e-2 * expected)
    copied_solver = pickle.loads(pickle.dumps(level.solver))
    assert np.array_equal(copied_solver.solve({"c": 2.0}).evaluate_mean(fluxes), computed)


def test_flux_under_an_oscillating_value_is_accurate_between_the_stages():
    conditions = {"t = 0": "u = exp(-300*x)*cos(300*x)", "x = 0": "u = cos(18*t)", "x = 1": "u = 0"}
    solution = probpde.solve(build_problem("u_t = 1e-4*u_xx", conditions, ROD, solver={"engine": "galerkin"}))
    times = np.linspace(0.05, 1, 100)
    fluxes = Functionals.from_term(Term(0, (1, 0)), np.column_stack([0 * times, times]))
    expected = 300 * (sin(18 * times) - cos(18 * times))
    assert solution._branch_solution.field.evaluate_mean(fluxes) == pytest.approx(expected, abs=1)


def sum_series(x, t):
    """Return the response of an insulated rod to a unit impulse of flux at x = 0."""
    wavenumbers = pi * np.arange(1, 200)[:, None]
    return (t > 0) * (1 + 2 * (cos(wavenumbers * x) * exp(-(wavenumbers**2) * np.maximum(t, 0))).sum(axis=0))


@pytest.mark.parametrize(
    ("equation", "conditions", "compute_expected"),
    [
        (
            "u_t = u_xx",
            {"t = 0": "u = 0", "x = 0": "-u_x = delta(t) + 2*delta(t - 0.5)", "x = 1": "u_x = 0"},
            lambda x, t: sum_series(x, t) + 2 * sum_series(x, t - 0.5),
        ),
        (
            "u_t = (1 + t)*(u_xx + where(t > 0, 0, pi^2*sin(pi*x)))",
            {"t = 0": "steady", "boundary": "u = 0"},
            lambda x, t: sin(pi * x) * exp(-(pi**2) * (t + t**2 / 2)),
        ),
        (
            "u_t = u_xx",
            {"t = 0": "u = 300 + x^2", "x = 0": "u_x = exp(60*(t - 0.5))*(u - 300 - 2*t)", "x = 1": "u_x = 2"},
            lambda x, t: 300 + x**2 + 2 * t,
        ),
        (
            "u_t = diff(sqrt(x)*u_x, x)",
            {"t = 0": "u = x^2", "x = 0": "u = 0", "x = 1": "u = 1 + 3*t"},
            lambda x, t: x**2 + 3 * t * sqrt(x),
        ),
    ],
    ids=["impulses", "steady start", "rate over 26 decades", "singular end"],
)
def test_linear_problem_matches_closed_form(equation, conditions, compute_expected):
    solution = probpde.solve(build_problem(equation, conditions, ROD, solver={"engine": "galerkin"}))
    points = draw_random_points({"x": [0, 1], "t": [0.01, 1]})
    points = points[np.abs(points[:, 1] - 0.505) > 0.005]
    assert isinstance(solution._branch_solution.solver.scheme, RadauScheme)
    assert_error_within_sd(solution, points, compute_expected(*points.T), reference_error=1e-6)


def test_reversible_voltammogram_has_the_peak_of_randles_and_sevcik():
    conditions = {"t = 0": ["A = 1", "B = 0"], "x = 0": ["A = B*exp(10 - t)", "A_x + B_x = 0"]}
    conditions["x = 30"] = conditions["t = 0"]
    definition = build_problem(
        ["A_t = A_xx", "B_t = B_xx"],
        conditions,
        {"x": [0, 30], "t": [0, 20]},
        fields=["A", "B"],
        solver={"tolerance": 1e-4},
    )
    solution = probpde.solve(definition)
    times = np.linspace(10, 12, 201)
    currents = solution._branch_solution.field.evaluate_mean(
        Functionals.from_term(Term(0, (1, 0)), np.column_stack([0 * times, times]))
    )
    assert isinstance(solution._branch_solution.solver.scheme, RadauScheme)
    assert currents.max() == pytest.approx(0.4463, abs=3e-4)
    assert np.interp(11.109, times, currents) == pytest.approx(0.4463, abs=3e-4)


@pytest.mark.parametrize(
    ("equation", "amplitude", "wavenumber", "speed"),
    [("u_t + 6*u*u_x + u_xxx = 0", 2, 1, 4), ("u_t + u_x + u*u_x - u_xxt = 0", 9, sqrt(3) / 4, 4)],
    ids=["KdV", "BBM"],
)
def test_solitary_wave_keeps_its_shape(equation, amplitude, wavenumber, speed):
    domain = {"x": {"range": [-18, 22], "periodic": True}, "t": [0, 1]}
    conditions = {"t = 0": f"u = {amplitude}/cosh({wavenumber}*x)^2"}
    solution = probpde.solve(build_problem(equation, conditions, domain, solver={"tolerance": 5e-3}))
    x, t = draw_random_points(domain, 400).T
    expected = amplitude / np.cosh(wavenumber * (x - speed * t)) ** 2
    assert_error_within_sd(solution, np.column_stack([x, t]), expected, 5e-3, reference_error=1e-4)


def test_front_that_fails_on_coarse_nodes_is_solved_on_finer_ones():
    def compute_wave(x, t):
        return (1 + exp((x - 20) / sqrt(6) - 5 * t / 6)) ** -2.0

    conditions = {"t = 0": "u = (1 + exp((x - 20)/sqrt(6)))^-2", "boundary": "u_x = 0"}
    domain = {"x": [-100, 300], "t": [0, 15]}
    settings = {"engine": "local", "tolerance": 1e-2}
    solution = probpde.solve(build_problem("u_t = u_xx + u*(1 - u)", conditions, domain, solver=settings))
    points = draw_random_points({"x": [0, 80], "t": [1, 15]})
    assert_error_within_sd(solution, points, compute_wave(*points.T), 1e-2, reference_error=1e-3)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("u_t = u_xx + u^2", r"blows up at t = 0\.(4999|5000|5\b)"),
        ("u_t = u_xx + 400*u", r"grows without bound.* by t = 0\.57"),
        ("u_t = u_xx + 1/(3 - u)", r"stops at t = 0\.(499|500|5\b).*when u is 3 near x = .*each formula is defined"),
    ],
)
def test_confirmed_failure_says_when_and_why(equation, message):
    definition = build_problem(equation, {"t = 0": "u = 2", "boundary": "u_x = 0"}, ROD, solver={"engine": "local"})
    with pytest.raises(probpde.UnresolvedError, match=message):
        probpde.solve(definition)


class FailingSolver:
    """Its integration blows up at the first of `stop_times`, and each refinement at the next."""

    def __init__(self, stop_times, point_count=10):
        self.stop_times = stop_times
        self.points = np.zeros((point_count, 1))

    def integrate(self):
        if self.stop_times:
            time = self.stop_times[0]
            raise IntegrationError("stopped", None, Symptom(time, time, "u", "x = 3", -1e20, is_unbounded=True))

    def refine(self):
        return FailingSolver(self.stop_times[1:], 3 * len(self.points))


def retry_integration(stop_times):
    return refine_until_integrable(FailingSolver(stop_times), FailingSolver.integrate, FailingSolver.refine)


def test_first_level_that_integrates_is_used():
    assert len(retry_integration([5, 5.05]).points) == 90


@pytest.mark.parametrize(("stop_times", "advice"), [([5, 7, 9, 11], "too thin"), ([8, 4, 2, 1], "right sign")])
def test_levels_that_disagree_on_the_time_report_no_blow_up(stop_times, advice):
    with pytest.raises(SolveError, match=f"with 270 points .* near x = 3.*{advice}") as raised:
        retry_integration(stop_times)
    assert "blow" not in str(raised.value)
