"""Errors that successive refinement levels share, so that comparing the levels does not show them."""

import sys
import threading

import numpy as np
import pytest
from helpers import assert_error_within_sd, build_problem
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special

import probpde
from probpde.solvers.convergence_rate import estimate_remainder, is_diverging
from probpde.solvers.transient.output_filter import suppress_thread_output

X = (np.arange(100) + 0.5) / 100
ZERO_TO_ONE = {"x = 0": "u = 0", "x = 1": "u = 1"}
STEP = {"t = 0": "u = 0", "x = 0": "u = 1", "x = 1": "u = 0"}


def integrate_resistance(conductivity, centre):
    """Return the solution at X of (k u')' = 0 between 0 and 1."""
    offsets = np.geomspace(1e-9, 0.3, 5000)
    grid = np.unique(np.r_[np.linspace(0, 1, 20001), centre - offsets, centre + offsets])
    resistance = integrate.cumulative_trapezoid(1 / conductivity(grid), grid, initial=0)
    return np.interp(X, grid, resistance) / resistance[-1]


def test_thin_barrier_in_a_formula_is_resolved():
    solution = probpde.solve(build_problem("diff(u_x/(2 - x + 3e3*exp(-((x - 0.62)/2e-4)^2)), x) = 0", ZERO_TO_ONE))
    expected = integrate_resistance(lambda x: 1 / (2 - x + 3e3 * np.exp(-(((x - 0.62) / 2e-4) ** 2))), 0.62)
    assert_error_within_sd(solution, X, expected, reference_error=1e-6)


def test_thin_barrier_in_a_table_is_resolved():
    knots = np.linspace(0, 1, 151)
    conductivities = np.where(np.arange(151) == 90, 0.05, 2 - knots)
    table = {"file": {"knot": knots, "conductivity": conductivities}, "argument": "knot", "value": "conductivity"}
    solution = probpde.solve(build_problem("diff(k(x)*u_x, x) = 0", ZERO_TO_ONE, tables={"k": table}))
    expected = integrate_resistance(lambda x: np.interp(x, knots, conductivities), 0.6)
    assert_error_within_sd(solution, X, expected, reference_error=1e-6)


def test_coefficient_that_is_zero_only_to_rounding_is_no_barrier():
    equation = "diff(sin(pi*x)*u_x, x)/pi^2 - u*sin(pi*x) = -3*cos(pi*x)*sin(pi*x)"
    assert_error_within_sd(probpde.solve(build_problem(equation, "u_x = 0")), X, np.cos(np.pi * X))


@pytest.mark.parametrize("exponent", [0.7, 0.9])
def test_error_of_the_smallest_cells_is_counted_at_a_singularity(exponent):
    definition = build_problem(
        f"diff(x^{exponent}*u_x, x) = 0", ZERO_TO_ONE, solver={"engine": "local", "max_points": 300}
    )
    solution = probpde.solve(definition, strict=False)
    assert not solution.verified
    assert np.mean(np.abs(solution.mean(X) - X ** (1 - exponent)) < 3 * solution.sd(X)) > 0.95


@pytest.mark.parametrize(
    ("equation", "conditions", "expected"),
    [
        ("x*u_xx + 0.8*u_x = -3.6*x", {"x = 0": "u = 0", "x = 1": "u = -0.98"}, 0.02 * X**0.2 - X**2),
        ("u_xx + 0.5*u_x/x = -3", {"x = 0": "u = 0", "x = 1": "u = -0.98"}, 0.02 * X**0.5 - X**2),
        ("u_xx = -2 - 2.2e-4*x^-0.9", {"x = 0": "u_x = 0", "x = 1": "u = 0"}, 1.002 - X**2 - 0.002 * X**1.1),
    ],
)
def test_weak_singularity_added_to_a_smooth_solution_is_resolved(equation, conditions, expected):
    assert_error_within_sd(probpde.solve(build_problem(equation, conditions)), X, expected)


def test_regular_solution_at_a_singular_point_stays_on_the_global_engine():
    solution = probpde.solve(build_problem("u_xx + u_x/x - u/x^2 + 4*u = 0", ZERO_TO_ONE))
    assert solution.engine == "global"
    assert_error_within_sd(solution, X, special.j1(2 * X) / special.j1(2))


@given(st.floats(0.01, 0.94), st.floats(-1e3, 1e3), st.floats(0.1, 10) | st.floats(-10, -0.1))
def test_geometric_sequence_is_extrapolated_to_its_limit(ratio, limit, amplitude):
    terms = limit + amplitude * ratio ** np.arange(3.0)[:, None]
    assert terms[2] + estimate_remainder(*terms) == pytest.approx(limit, abs=1e-6)
    assert not is_diverging(*terms).any()
    assert is_diverging(*(amplitude / ratio ** np.arange(3.0)[:, None])).all()


def build_regrowth(reaction, initial, **keys):
    conditions = {"t = 0": f"u = {initial}", "boundary": "u_x = 0"}
    return build_problem(f"u_t = 0.01*u_xx + {reaction}", conditions, {"x": [0, 1], "t": [0, 3]}, **keys)


@pytest.mark.parametrize(
    ("reaction", "initial", "link"),
    [("where(t < 1, -32, 16)*u", 1, np.exp), ("where(t < 1, -32, 16)*u*(1 - u)", 0.5, special.expit)],
)
def test_field_grows_back_after_decaying_below_the_tolerance(reaction, initial, link):
    times = np.linspace(0.05, 3, len(X))
    expected = link(np.where(times < 1, -32 * times, 16 * times - 48))
    solution = probpde.solve(build_regrowth(reaction, initial, solver={"tolerance": 0.01}))
    assert_error_within_sd(solution, np.column_stack([X, times]), expected, tolerance=0.01, reference_error=1e-5)


def test_growth_from_below_the_rounding_of_an_offset_is_unresolved():
    definition = build_regrowth("where(t < 1, -50, 25)*(u - 5)", 6, solver={"max_points": 60})
    with pytest.raises(probpde.UnresolvedError, match="unstable equilibrium"):
        probpde.solve(definition)


def test_exact_equilibrium_before_a_release_is_no_hidden_growth():
    times = np.linspace(2.1, 3, len(X))
    solution = probpde.solve(build_regrowth("4*u + delta(t - 2)", 0))
    assert_error_within_sd(solution, np.column_stack([X, times]), np.exp(4 * (times - 2)), tolerance=3e-3)


@pytest.mark.parametrize("solver", [{}, {"points": 340}], ids=["dense", "krylov"])
def test_flux_is_fitted_over_eight_decades_of_time(solver):
    times = np.geomspace(1e-6, 100, 9)
    modes = np.pi * np.arange(1, 10_000)[:, None]
    fluxes = 0.3 * (1 + 2 * np.exp(-(modes**2) * 0.3 * times).sum(axis=0))
    block = {"file": {"t": times, "q": fluxes}, "at": {"x": 0}, "observe": "-D*u_x", "value": "q", "noise": "0.02*q"}
    keys = {"parameters": {"D": "LogNormal(-1.2, 0.05)"}, "data": [block], "solver": solver}
    definition = build_problem("u_t = D*u_xx", STEP, {"x": [0, 1], "t": [0, 100]}, **keys)
    draws = probpde.infer(definition).draws["D"]
    assert abs(draws.mean() - 0.3) < 0.3 * draws.std() < 0.002


def infer_prediction(equation, conditions, domain, observe, at, **keys):
    """The measured gain does not enter the solution, so the prediction's sd is the solver's."""
    block = {
        "file": {"y": [1.0, 1.1]},
        "at": dict.fromkeys(domain, 0.5),
        "observe": "gain*u",
        "value": "y",
        "noise": 0.1,
    }
    predictions = {"q": {"observe": observe, "at": at}}
    definition = build_problem(
        equation, conditions, domain, parameters={"gain": "Normal(1, 10)"}, data=[block], predict=predictions, **keys
    )
    return probpde.infer(definition, strict=False)


@pytest.mark.parametrize("onset", [0, 0.3])
def test_time_integral_of_the_flux_includes_the_instants_after_a_step(onset):
    conditions = STEP | {"x = 0": f"u = step(t - {onset})"}
    observe = "integral(-0.01*u_x, t, 0, 1)"
    posterior = infer_prediction("u_t = 0.01*u_xx", conditions, {"x": [0, 1], "t": [0, 1]}, observe, {"x": 0})
    assert posterior.verified
    draws = posterior.draws["q"]
    expected = 2 * np.sqrt(0.01 * (1 - onset) / np.pi)
    assert abs(draws.mean() - expected) < min(3 * draws.std(), 1e-3 * expected)


@pytest.mark.parametrize(
    ("equation", "observe", "at"),
    [
        ("diff(x^0.4*u_x, x) = 0", "u_x", {"x": 0}),
        ("u_xx = -1", "1/u", {"x": 0}),
        ("u_xx = -1", "integral(1/u, x, 0, 1)", {}),
        ("u_xx = -1", "integral(u/x^2, x, 0, 1)", {}),
    ],
)
def test_infinite_prediction_is_unresolved(equation, observe, at):
    posterior = infer_prediction(equation, ZERO_TO_ONE, {"x": [0, 1]}, observe, at, solver={"max_points": 100})
    assert not posterior.verified
    assert any("may be infinite" in warning.message for warning in posterior.warnings)


@pytest.mark.parametrize(
    ("observe", "at", "expected"),
    [("u_x^2", {"x": 1}, 0), ("1/u", {"x": 1e-4}, 1 / 1.9999e-4), ("integral(1/sqrt(x), x, 0, 1)", {}, 2)],
)
def test_finite_prediction_near_a_zero_or_a_pole_is_verified(observe, at, expected):
    posterior = infer_prediction("u_xx = -2", ZERO_TO_ONE, {"x": [0, 1]}, observe, at)
    assert posterior.verified
    assert posterior.draws["q"].mean() == pytest.approx(expected, rel=1e-3, abs=1e-8)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_summary_of_an_extreme_prediction_keeps_its_sd(scale):
    summary = infer_prediction("u_xx = 0", ZERO_TO_ONE, {"x": [0, 1]}, f"{scale}*gain", {}).summary()
    assert summary.loc["q", "sd"] / scale == pytest.approx(summary.loc["gain", "sd"])


def test_prediction_whose_solver_variance_overflows_raises_input_error():
    with pytest.raises(probpde.InputError, match="use its logarithm"):
        infer_prediction("u_xx = 0", ZERO_TO_ONE, {"x": [0, 1]}, "exp(800*u)", {"x": 0.5})


def test_integrator_output_is_suppressed_only_in_its_own_thread(capsys):
    original = sys.stdout
    entered = threading.Event()
    released = threading.Event()

    def run_integration():
        with suppress_thread_output():
            print("from the integrator")
            entered.set()
            released.wait(timeout=60)

    thread = threading.Thread(target=run_integration)
    with suppress_thread_output():
        thread.start()
        entered.wait(timeout=60)
    print("from the user")
    released.set()
    thread.join()
    assert sys.stdout is original
    assert capsys.readouterr().out == "from the user\n"


def test_failed_integration_prints_nothing(capsys):
    with pytest.raises(probpde.UnresolvedError, match=r"integration stops at t = 0\.666"):
        probpde.solve(build_regrowth("-1/sqrt(u)", 1))
    assert not capsys.readouterr().out
