import numpy as np
import pytest
import scipy.stats
from helpers import (
    LINE,
    SQUARE,
    assert_error_within_sd,
    assert_moments_match,
    build_fin_grid,
    build_fin_problem,
    build_problem,
    compute_moments,
    compute_rms,
    simulate_fin_measurements,
)

import probpde
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.global_engine.natural_kernel import NaturalSolver

X = np.linspace(0, 1, 101)
POISSON = "-u_xx = sin(2*pi*x)"
WAVE = np.sin(2 * np.pi * X) / (2 * np.pi) ** 2


def build_natural_problem(equation, conditions="u = 0", domain=LINE, extra_keys=None, **settings):
    return build_problem(equation, conditions, domain, solver={"kernel": "natural", **settings}, **(extra_keys or {}))


def evaluate_source_kernel(left, right):
    return np.maximum(1 - 2.5 * np.abs(left[:, None] - right), 0) ** 2


def solve_unverified(definition, nodes):
    return NaturalSolver(definition._inverse_problem.systems[0], len(nodes), nodes).solve({})


def test_second_derivative_of_the_mean_interpolates_the_source():
    nodes = np.array([0.1, 0.25, 0.45, 0.7, 0.8])
    midpoints = np.array([0.03, 0.33, 0.58, 0.93])
    step = 1e-6
    field = solve_unverified(build_natural_problem("-u_xx = exp(2*x)"), nodes)
    x = np.r_[nodes, midpoints]
    forward, backward = (
        field.evaluate_mean(Functionals.from_term(Term(0, (1,)), x[:, None] + shift)) for shift in (step, -step)
    )
    interpolant = evaluate_source_kernel(x, nodes) @ np.linalg.solve(
        evaluate_source_kernel(nodes, nodes), np.exp(2 * nodes)
    )
    np.testing.assert_allclose(-(forward - backward) / (2 * step), interpolant, rtol=1e-4)
    np.testing.assert_allclose(interpolant[:5], np.exp(2 * nodes))


@pytest.mark.parametrize(
    ("equation", "conditions", "green"),
    [
        ("-u_xx = exp(2*x)", "u = 0", lambda x, s: np.minimum(x, s) * (1 - np.maximum(x, s))),
        (
            "-u_xx + 3*u_x = exp(2*x)",
            {"x = 0": "u = 0", "x = 1": "u_x = 0"},
            lambda x, s: np.expm1(3 * np.minimum(x, s)) * np.exp(-3 * s) / 3,
        ),
    ],
    ids=["poisson", "advection"],
)
def test_posterior_equals_the_double_integral_of_the_greens_function(equation, conditions, green):
    nodes = np.array([0.1, 0.25, 0.45, 0.7, 0.8])
    x = np.linspace(0.05, 0.95, 7)
    s = (np.arange(1500) + 0.5) / 1500
    influence = green(x[:, None], s) / len(s)
    gram = evaluate_source_kernel(nodes, nodes)
    source = np.exp(2 * nodes)
    prior = influence @ evaluate_source_kernel(s, s) @ influence.T
    cross = influence @ evaluate_source_kernel(s, nodes)
    amplitude = source @ np.linalg.solve(gram, source) / len(nodes)
    covariance = amplitude * (prior - cross @ np.linalg.solve(gram, cross.T))
    field = solve_unverified(build_natural_problem(equation, conditions), nodes)
    functionals = Functionals.from_points(x[:, None])
    np.testing.assert_allclose(field.evaluate_mean(functionals), cross @ np.linalg.solve(gram, source), rtol=1e-4)
    np.testing.assert_allclose(field.evaluate_covariance(functionals, functionals), covariance, rtol=0.01)
    np.testing.assert_allclose(field.evaluate_variance(functionals), np.diagonal(covariance), rtol=0.01)


def test_boundary_values_are_exact_with_zero_sd():
    solution = probpde.solve(
        build_natural_problem("-u_xx = 30*sin(5*x)", {"x = 0": "u = 2", "x = 1": "u = -1"}, points=3)
    )
    np.testing.assert_allclose(solution.mean([0, 1]), [2, -1], rtol=1e-12)
    assert solution.sd([0, 1]).max() < 1e-7 * solution.sd([0.5])


@pytest.mark.parametrize(
    ("operator", "condition"),
    [
        ("diff({0}, x, x)", "dn({0}) + 2*{0}"),
        ("diff({0}, x, x) + 30*diff({0}, x)", "{0}"),
        ("diff({0}, x, x) - 300*diff({0}, x)", "{0}"),
        ("diff({0}, x, x) + 2*diff({0}, x) + 30*{0}", "dn({0}) + 2*{0}"),
        ("diff({0}, x, x) + 4*diff({0}, x) + 4*{0}", "{0}"),
        ("diff({0}, x, x) + 4*diff({0}, x) + 4.0000001*{0}", "{0}"),
        ("-0.01*diff({0}, x, x) + 4*{0}", "dn({0})"),
        ("diff({0}, x, x) - 80000*{0}", "{0}"),
    ],
    ids=["robin", "advection", "thin layer", "oscillating", "double root", "nearly double", "neumann", "steep"],
)
def test_natural_kernel_matches_manufactured_solutions(operator, condition):
    sides = (" = ".join(text.format(name) for name in "ue") for text in (operator, condition))
    solution = probpde.solve(
        build_natural_problem(*sides, extra_keys={"define": {"e": "cos(3*x) + x"}}, tolerance=3e-3)
    )
    assert_error_within_sd(solution, X, np.cos(3 * X) + X, tolerance=3e-3)


@pytest.mark.parametrize(("offset", "start", "width"), [(0, 0, 1), (300, 0, 1), (-1e4, 5000, 1e-2)])
def test_fin_solution_is_exact_for_any_offset_and_units(offset, start, width):
    conditions = {f"x = {start}": f"u = {offset + 1}", f"x = {start + width}": "u_x = 0"}
    solution = probpde.solve(
        build_natural_problem(f"{width}^2*u_xx = 4*(u - {offset})", conditions, {"x": [start, start + width]})
    )
    exact = offset + np.cosh(2 * (1 - X)) / np.cosh(2)
    assert_error_within_sd(solution, start + width * X, exact, tolerance=1e-7, reference_error=1e-8)


def test_error_and_sd_converge_quadratically():
    solutions = [probpde.solve(build_natural_problem(POISSON, points=count)) for count in (5, 10, 20, 40)]
    errors, sds = np.transpose(
        [(compute_rms(solution.mean(X) - WAVE), compute_rms(solution.sd(X))) for solution in solutions]
    )
    assert [len(solution.points) for solution in solutions] == [5, 10, 20, 40]
    assert np.all(errors[1:] < errors[:-1] / 3)
    assert np.all((errors < sds) & (sds < 4 * errors))


def test_source_between_the_nodes_is_not_verified():
    definition = build_natural_problem("-u_xx = 1 + 1000*exp(-((x - 0.3137)/0.0005)^2)", max_points=64)
    assert not probpde.solve(definition, strict=False).verified


def test_inference_matches_the_exact_posterior_when_the_greens_function_has_a_parameter():
    rate, base, log_prior, predicted = build_fin_grid()
    log_density = log_prior - (((simulate_fin_measurements()["u"] - predicted) / 0.02) ** 2).sum(axis=-1) / 2
    posterior = probpde.infer(build_fin_problem(solver={"kernel": "natural"}))
    assert_moments_match(posterior.draws["rate"], *compute_moments(rate, log_density))
    assert_moments_match(posterior.draws["base"], *compute_moments(base, log_density))


def test_posterior_covers_the_true_value_with_few_nodes_and_is_exact_with_more():
    x = np.array([0.25, 0.75])
    theta = np.linspace(0.8, 1.3, 2001)
    measurements = np.sin(2 * np.pi * x) / (2 * np.pi) ** 2
    exact = (
        scipy.stats.lognorm.logpdf(theta, 1) - (((measurements / theta[:, None] - measurements) / 5e-4) ** 2).sum(1) / 2
    )
    extra_keys = {
        "parameters": {"theta": "LogNormal(0, 1)"},
        "data": [{"file": {"x": x, "u": measurements}, "noise": 5e-4}],
    }
    coarse, refined = (
        probpde.infer(build_natural_problem("-theta*u_xx = sin(2*pi*x)", extra_keys=extra_keys, **settings)).draws[
            "theta"
        ]
        for settings in ({"points": 4}, {})
    )
    assert_moments_match(refined, *compute_moments(theta, exact))
    assert abs(coarse.mean() - 1) < 2 * coarse.std()
    assert coarse.std() > 3 * refined.std()


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (("laplace(u) = 1", "u = 0", SQUARE), {}, "not on a line"),
        (("u_xx = u + x", {}, {"x": {"range": [0, 1], "periodic": True}}), {}, "not on a line"),
        (("u_xx = u^3 + 1",), {}, "not one linear equation"),
        (("u_xxxx = 1", ["u = 0", "u_x = 0"]), {}, "second order"),
        (("(1 + x)*u_xx = 1",), {}, "varying coefficient"),
        (("u_xx = step(x - 0.3)",), {}, "a jump"),
        (("u_xx = delta(x - 0.3)",), {}, "point source"),
        ((POISSON,), {"engine": "local"}, "local engine"),
        ((POISSON,), {"functionals": "weak"}, "weak"),
        ((POISSON,), {"points": 5000}, "limit"),
    ],
)
def test_natural_kernel_rejects_unsupported_problems_and_settings(arguments, settings, message):
    with pytest.raises(probpde.InputError, match=message):
        build_natural_problem(*arguments, **settings)


@pytest.mark.parametrize(
    ("equation", "message"), [("u_xx + pi^2*u = x", "not be unique"), ("u_xx = 4e5*u + x", "too steep")]
)
def test_resonance_or_overflow_raises_unresolved_error(equation, message):
    with pytest.raises(probpde.UnresolvedError, match=message):
        probpde.solve(build_natural_problem(equation))


def test_non_finite_boundary_condition_raises_input_error():
    definition = build_natural_problem(POISSON, "u = log(a)", extra_keys={"parameters": {"a": "Normal(0, 1)"}})
    with pytest.raises(probpde.InputError, match="no finite value at x = 0"):
        probpde.solve(definition, {"a": -1})
