"""Solving nonlinear steady problems. Inference on them is in test_branches.py."""

import json

import allen_cahn
import calibration
import numpy as np
import pandas as pd
import pytest
from helpers import SQUARE, assert_error_within_sd, build_problem, compute_rms, draw_random_points, get_warning_codes
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_bvp, solve_ivp
from scipy.optimize import brentq
from scipy.special import ellipj, ellipk
from typer.testing import CliRunner

import probpde
from probpde.cli import app
from probpde.solvers.global_engine.solver import GlobalSolver
from probpde.solvers.solution_search import SolutionSearch

X = np.linspace(0, 1, 201)
FIRST = {"branches": "first"}
ENGINES = pytest.mark.parametrize("engine", ["global", "local"])
BRATU_FILE = """
fields = ["u"]
equations = ["u_xx + lam*exp(u) = 0"]
domain = { x = [0, 1] }
parameters = { lam = "Uniform(0, 9)" }
conditions = { boundary = "u = 0" }
"""


def solve_bratu(lam, x=X):
    """Return the lower and the upper solution of u_xx + lam·exp(u) = 0 with zero ends."""
    roots = [
        brentq(lambda c: c - np.sqrt(2 * lam) * np.cosh(c / 4), *bracket) for bracket in [(0, 4.7987), (4.7987, 99)]
    ]
    return [-2 * np.log(np.cosh((x - 0.5) * c / 2) / np.cosh(c / 4)) for c in roots]


def solve_reference(second_derivative, ends, start):
    """Return SciPy's solution of u_xx = f(x, u, u_x), where `ends` takes (u, u_x) at both ends."""
    guess = np.array([start, np.gradient(start, X)])
    result = solve_bvp(lambda x, y: [y[1], second_derivative(x, *y)], ends, X, guess, tol=1e-7, max_nodes=50_000)
    assert result.success
    return result.sol(X)[0]


def assert_all_found(solution, exact, points=X):
    assert len(solution.branches) == len(exact)
    nearest = [
        np.argmin([compute_rms(branch.mean(points) - expected) for branch in solution.branches]) for expected in exact
    ]
    assert len(set(nearest)) == len(exact)
    for index, expected in zip(nearest, exact, strict=True):
        if np.ptp(expected):
            assert_error_within_sd(solution.branches[index], points, expected, reference_error=1e-6)
        else:
            np.testing.assert_allclose(solution.branches[index].mean(points), expected, atol=1e-8)


@ENGINES
def test_cubic_equation_matches_its_closed_form(engine):
    definition = build_problem("u_xx = 2*u^3", "u = 1/(x + 0.3)", solver={"engine": engine})
    solution = probpde.solve(definition)
    assert solution.engine == engine
    assert_all_found(solution, [1 / (X + 0.3)])
    assert not solution.warnings


@ENGINES
def test_radiation_boundary_condition_matches_its_closed_form(engine):
    conditions = {"x = 0": "u = 1200", "x = 1": "-20*u_x = 5.67e-8*(u^4 - 300^4)"}
    solution = probpde.solve(build_problem("20*u_xx = -3e4*sin(pi*x)", conditions, solver={"engine": engine, **FIRST}))
    tip = brentq(lambda u: 20 * (1200 - u) + 3e4 / np.pi - 5.67e-8 * (u**4 - 300**4), 300, 2000)
    assert_error_within_sd(solution, X, 1200 + (tip - 1200) * X + 1500 / np.pi**2 * np.sin(np.pi * X))


@pytest.mark.parametrize("lam", [1e-3, 1, 3.5138], ids=["tiny", "moderate", "next to the fold"])
def test_bratu_has_two_solutions(lam):
    solution = probpde.solve(build_problem(f"u_xx + {lam}*exp(u) = 0"))
    assert_all_found(solution, solve_bratu(lam))
    assert solution.mean([0.5]) < solution.branches[1].mean([0.5])
    assert get_warning_codes(solution) == {"several-solutions"}


@pytest.mark.parametrize("lam", [3.5139, 5])
def test_bratu_has_no_solution_beyond_the_fold(lam):
    with pytest.raises(probpde.UnresolvedError):
        probpde.solve(build_problem(f"u_xx + {lam}*exp(u) = 0"))


def test_solve_command_writes_every_branch_and_exits_3_without_a_solution(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bratu.toml").write_text(BRATU_FILE)
    (tmp_path / "points.csv").write_text("x\n0.5\n0.1\n")

    def run_solve_command(lam):
        command = f"solve bratu.toml --set lam={lam} --at points.csv --out {lam}"
        return CliRunner().invoke(app, command.split(), catch_exceptions=False)

    assert run_solve_command(2).exit_code == 0
    table = pd.read_csv("2/solution.csv")
    summary = json.loads((tmp_path / "2/summary.json").read_text())
    assert table[["x", "branch"]].to_numpy().tolist() == [[0.5, 0], [0.1, 0], [0.5, 1], [0.1, 1]]
    np.testing.assert_allclose(table["u_mean"], np.concatenate(solve_bratu(2, np.array([0.5, 0.1]))), rtol=1e-3)
    assert [branch["probability"] for branch in summary["branches"]] == [0.5, 0.5]
    assert summary["verified"]
    past_fold = run_solve_command(4)
    assert past_fold.exit_code == 3
    assert "No solution was found" in past_fold.output


@pytest.mark.parametrize(("lam", "count"), [(4.15, 3), (8, 1)])
def test_search_finds_every_solution_of_the_ignition_problem(lam, count):
    def shoot_from_peak(peak):
        def compute_derivatives(x, y):
            return y[1], -lam * np.exp(y[0] / (1 + 0.2 * abs(y[0])))

        return solve_ivp(
            compute_derivatives, (0, 0.5), [peak, 0], "DOP853", rtol=1e-10, atol=1e-10, dense_output=True
        ).sol

    peaks = np.geomspace(0.1, 300, 25)
    crossings = np.flatnonzero(np.diff(np.sign([shoot_from_peak(peak)(0.5)[0] for peak in peaks])))
    exact = [
        shoot_from_peak(brentq(lambda peak: shoot_from_peak(peak)(0.5)[0], *peaks[i : i + 2]))(np.abs(X - 0.5))[0]
        for i in crossings
    ]
    assert len(exact) == count
    assert_all_found(probpde.solve(build_problem(f"u_xx + {lam}*exp(u/(1 + 0.2*u)) = 0")), exact)


def test_search_resolves_a_burgers_layer_and_discards_spurious_solutions(monkeypatch):
    results = []
    is_genuine = SolutionSearch._is_genuine

    def record_result(*arguments):
        results.append(is_genuine(*arguments))
        return results[-1]

    monkeypatch.setattr(SolutionSearch, "_is_genuine", record_result)
    solution = probpde.solve(build_problem("u*u_x = 0.002*u_xx", {"x = 0": "u = 1", "x = 1": "u = 0"}))
    x = 1 - np.geomspace(1e-4, 1, 200)
    assert_all_found(solution, [np.tanh((1 - x) / 0.004)], x)
    assert False in results


def test_michaelis_menten_uptake_does_not_cross_its_pole():
    solution = probpde.solve(build_problem("u_xx = 20*u/(0.02 + u)", {"x = 0": "u = 1", "x = 1": "u_x = 0"}))
    exact = solve_reference(lambda x, u, _: 20 * u / (0.02 + np.abs(u)), lambda a, b: [a[0] - 1, b[1]], np.exp(-8 * X))
    assert_all_found(solution, [exact])


def test_unconfined_aquifer_has_one_solution():
    conditions = {"x = 0": "u = 20", "x = 1000": "u = 12"}
    solution = probpde.solve(build_problem("diff(5*u*u_x, x) = -0.002", conditions, {"x": [0, 1000]}))
    assert_all_found(solution, [np.sqrt(400 - 256 * X + 400 * X * (1 - X))], 1000 * X)


def test_layers_with_nonlinear_conductivity_match_the_kirchhoff_transform():
    definition = build_problem("diff(where(x < 0.4, 1, 10)*(1 + u)*u_x, x) = 0", {"x = 0": "u = 0", "x = 1": "u = 2"})
    kirchhoff = 4 * (np.minimum(X, 0.4) + np.maximum(X - 0.4, 0) / 10) / 0.46
    assert_all_found(probpde.solve(definition), [np.sqrt(1 + 2 * kirchhoff) - 1])


def test_periodic_nonlinear_problem_matches_its_manufactured_solution():
    equation = "diff((2 + sin(u))*u_x, x) - u^3 - u = diff((2 + sin(e))*diff(e, x), x) - e^3 - e"
    domain = {"x": {"range": [0, 1], "periodic": True}}
    define = {"e": "exp(sin(2*pi*x + 1))"}
    assert_all_found(
        probpde.solve(build_problem(equation, {}, domain, define=define)), [np.exp(np.sin(2 * np.pi * X + 1))]
    )


def test_point_source_in_a_semilinear_equation_matches_its_closed_form():
    def evaluate_exact(x):
        return 1 / (np.abs(x - 0.4) + 0.5)

    conditions = {"x = 0": f"u = {evaluate_exact(0)}", "x = 1": f"u = {evaluate_exact(1)}"}
    assert_all_found(probpde.solve(build_problem("-u_xx + 2*u^3 = 8*delta(x - 0.4)", conditions)), [evaluate_exact(X)])


def test_zero_solution_is_found_exactly():
    assert_all_found(probpde.solve(build_problem("u_xx = u + u^3")), [0 * X])


def test_search_finds_all_five_pendulum_solutions():
    exact = [0 * X]
    for half_periods in (1, 2):
        m = brentq(lambda m, half_periods=half_periods: 2 * half_periods * ellipk(m) - np.sqrt(50), 0, 1 - 1e-12)
        oscillation = 2 * np.arcsin(np.sqrt(m) * ellipj(np.sqrt(50) * X, m)[0])
        exact += [oscillation, -oscillation]
    assert_all_found(probpde.solve(build_problem("u_xx + 50*sin(u) = 0")), exact)


@pytest.mark.parametrize(("guess", "expected_index"), [(0, 0), ("4*sin(pi*x)", 1), ("16*x*(1 - x)/lam", 1)])
def test_guess_selects_the_first_solution(guess, expected_index):
    extra_keys = {"parameters": {"lam": "Uniform(0, 3)"}, "guess": {"u": guess}, "solver": FIRST}
    solution = probpde.solve(build_problem("u_xx + lam*exp(u) = 0", **extra_keys), {"lam": 1})
    assert_all_found(solution, [solve_bratu(1)[expected_index]])
    assert not solution.warnings


@pytest.mark.parametrize(
    ("guess", "message"),
    [
        ({"U": "1"}, "guess.U: .*did you mean 'u'"),
        ({"u": "2*u"}, "guess.u: .*only coordinates"),
        ({"u": "sin(z)"}, "guess.u: .*z"),
        ({"u": "[x, 1]"}, "guess.u"),
    ],
)
def test_invalid_guess_raises_input_error(guess, message):
    with pytest.raises(probpde.InputError, match=message):
        build_problem("u_xx + exp(u) = 0", guess=guess)


def test_derivative_of_a_solution_dependent_jump_raises_input_error():
    with pytest.raises(probpde.InputError, match="jumps where the field passes a value"):
        build_problem("diff(where(u > 0.5, 3, 1)*u_x, x) = 0", "u = x")


@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@example(-9, 300, 6, 12)
@example(-8, 0, -4, 10)
@given(st.integers(-9, 9), st.sampled_from([0, 300, -50]), st.integers(-6, 6), st.integers(-12, 12))
def test_solution_search_is_invariant_to_units_and_offsets(size_power, offset, width_power, factor_power):
    size, width = 10.0**size_power, 10.0**width_power
    define = {"s": size, "w": width, "f": 10.0**factor_power, "level": offset * size}
    domain = {"x": [3 * width, 4 * width]}
    definition = build_problem("f*w^2*u_xx/s + 2*f*exp((u - level)/s) = 0", "u = level", domain, define=define)
    assert_all_found(
        probpde.solve(definition), [size * (offset + expected) for expected in solve_bratu(2)], width * (3 + X)
    )


def test_nodes_and_saddle_keep_the_symmetries_of_allen_cahn():
    conditions = {"x = 0 or x = 1": "u = 1", "y = 0 or y = 1": "u = -1"}
    extra_keys = {"guess": {"u": "cos(2*pi*x)/2 - cos(2*pi*y)/2"}, "solver": {"tolerance": 0.03, **FIRST}}
    definition = build_problem("-0.1*laplace(u) + (u^3 - u)/0.1 = 0", conditions, SQUARE, **extra_keys)
    solution = probpde.solve(definition)
    points = 0.05 + 0.9 * draw_random_points(SQUARE, 60)
    global_nodes = GlobalSolver.create_initial_solver(
        definition._inverse_problem.systems[0], {}, definition._inverse_problem.systems[0].initial_guess.bind_values
    ).points
    for image, sign in [(lambda p: p[:, ::-1], -1), (lambda p: np.abs(p - [1, 0]), 1)]:
        for nodes in (solution.points, global_nodes):
            assert {*map(tuple, image(nodes).round(8))} == {*map(tuple, nodes.round(8))}
        np.testing.assert_allclose(sign * solution.mean(image(points)), solution.mean(points), atol=1e-8)
    exact = allen_cahn.solve_reference(0.1, "saddle", cells=40)(points)
    assert_error_within_sd(solution, points, exact, tolerance=0.03, reference_error=1e-3)


def test_narrow_conductivity_peak_is_resolved_or_unverified():
    equation = "diff((1 + 0.2*exp(-((u - 0.437)/1e-4)^2)/1e-4/sqrt(pi))*u_x, x) = 0"
    definition = build_problem(
        equation, {"x = 0": "u = 0", "x = 1": "u = 1"}, solver={"branches": "first", "max_points": 300}
    )
    solution = probpde.solve(definition, strict=False)
    assert not solution.verified or solution.mean([0.2]) == pytest.approx(0.24, abs=0.003)


def test_error_of_a_point_constrained_pressure_is_within_its_sd():
    result = calibration.run_case(503, study="nonlinear")
    assert (result.family, result.verified) == ("kovasznay", True)
    assert 0.3 < result.z < 2
