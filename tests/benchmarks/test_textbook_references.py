"""The references of the textbook study satisfy the problems that probpde loads, and their error estimates hold."""

import itertools
from functools import partial, reduce

import calibration
import harness
import numpy as np
import pytest
import textbook
from scipy.special import factorial
from textbook_schemes import FiniteVolumes, FourierSeries, integrate_states

import probpde
from probpde.model.formulas.forms import bind_coordinates

# Finite differences of the reference take this step, as a fraction of each axis.
STEP = 2e-4
MAX_RESIDUAL = 0.01
# These have scalars or integrals, whose values the residual lacks.
NONLOCAL_FAMILIES = {"stefan", "age-structure", "crystalliser", "moving-optimum"}
LOCAL_FAMILIES = [name for name in calibration.TEXTBOOK_FAMILIES if name not in NONLOCAL_FAMILIES]


def draw_problem(family):
    return calibration.TEXTBOOK_FAMILIES[family](np.random.default_rng(0))


def compute_equation_residuals(problem):
    """Return each equation's median residual where its terms are largest, as a fraction of those terms."""
    system = probpde.Problem(**problem.arguments)._inverse_problem.systems[0]
    domain = system.domain
    points = textbook.draw_test_points(np.random.default_rng(0), problem.arguments["domain"])
    nodes = np.arange(4) - 1.5
    derivative_weights = np.linalg.inv(np.vander(nodes, increasing=True)) * factorial(np.arange(4))[:, None]
    steps = STEP * domain.widths
    offsets = np.array(list(itertools.product(nodes, repeat=domain.dimension))) * steps
    points = points[((points - 2 * steps > domain.lower) & (points + 2 * steps < domain.upper)).all(axis=1)][:60]
    compute_solution = partial(problem.compute_solution, refinement=2) if problem.order else problem.compute_solution
    values = np.reshape(compute_solution(*np.vstack(points + offsets[:, None]).T), (-1, len(offsets), len(points)))

    def compute_term(term):
        orders = np.pad(term.orders, (0, domain.dimension - len(term.orders)))
        return reduce(np.kron, derivative_weights[orders]) @ values[term.field] / np.prod(steps**orders)

    residuals = []
    for form in system.equations:
        terms = np.array([compute_term(term) for term in form.terms])
        inputs = bind_coordinates(domain.coordinates, points) | dict(zip(form.term_names, terms, strict=True))
        with np.errstate(all="ignore"):
            residual, *weights = form.formula.evaluate_columns(inputs, (len(points),)).T
            is_derivative = [any(term.orders) for term in form.terms]
            magnitudes = np.nan_to_num(np.abs(weights * terms)[is_derivative].sum(axis=0))
        largest = np.argsort(magnitudes)[-5:]
        residuals.append(np.median(np.abs(residual[largest]) / magnitudes[largest]))
    return residuals


@pytest.mark.parametrize("family", LOCAL_FAMILIES)
def test_reference_satisfies_its_equations(family):
    assert max(compute_equation_residuals(draw_problem(family))) < MAX_RESIDUAL


def test_residual_detects_mismatched_constant():
    problem = draw_problem("mound")
    problem.arguments["define"]["D"] += "*1.1"
    assert max(compute_equation_residuals(problem)) > MAX_RESIDUAL


@pytest.mark.parametrize("family", sorted(NONLOCAL_FAMILIES))
def test_nonlocal_reference_matches_probpde(family):
    case = textbook.draw_case(np.random.default_rng(0), calibration.TEXTBOOK_FAMILIES[family])
    solution = probpde.solve(probpde.Problem(**case.problem_arguments | {"solver": {"tolerance": 0.01}}), strict=False)
    assert max(calibration.score_field(solution, case, name)[1] for name in case.exact) < 0.02


def compute_nagumo_wave(x, t):
    return 1 / (1 + np.exp((x - 25) / np.sqrt(2) - 0.3 * t))


def solve_nagumo(x, t, refinement):
    grid = FiniteVolumes(np.linspace(0, 60, 100 * refinement + 1))

    def compute_rate(u, _):
        return grid.compute_accumulation(-grid.compute_gradient(u)) + u * (1 - u) * (u - 0.2)

    states = integrate_states(compute_rate, compute_nagumo_wave(grid.nodes, 0), t, scale=1, refinement=refinement)
    return grid.interpolate_values(states, x)


def compute_soliton(x, t):
    return 0.5 / np.cosh((x - 25 - t / 2) / 2 - t / 4) ** 2


def solve_kdv(x, t, refinement):
    series = FourierSeries([0, 60], 64 * refinement)
    derivative = 1j * series.wavenumbers
    initial = compute_soliton(series.nodes, 0)
    coefficients = series.integrate_coefficients(
        -(derivative**3), -3 * derivative, np.square, initial, t, 50 * refinement
    )
    return series.evaluate_at(coefficients, x).real


@pytest.mark.parametrize(
    ("compute_solution", "order", "compute_exact"),
    [(solve_nagumo, 2, compute_nagumo_wave), (solve_kdv, 4, compute_soliton)],
)
def test_estimate_covers_error_of_extrapolation(compute_solution, order, compute_exact):
    points = textbook.draw_test_points(np.random.default_rng(0), {"x": [0, 60], "t": [0, 10]})
    (values,), errors = textbook.extrapolate_solution(
        textbook.TextbookProblem({}, compute_solution, order), points, 1e-4
    )
    exact = compute_exact(*points.T)
    assert harness.compute_rms(values - exact) / exact.std() < harness.compute_rms(errors) < 1e-4


def test_report_fails_on_blow_up_message(capsys):
    results = [calibration.CaseResult(seed, "colony", 1, verified=True, z=1) for seed in range(100)]
    assert calibration.print_report(results, "textbook")
    results[7] = calibration.CaseResult(7, "colony", 1, reports_blow_up=True)
    assert not calibration.print_report(results, "textbook")
    assert "FAIL: no bounded solution said to blow up (seeds [7])" in capsys.readouterr().out
