from dataclasses import replace

import numpy as np
import pytest
import skfem
from helpers import LINE, SQUARE, assert_error_within_sd, build_problem, compute_rms, draw_random_points
from hypothesis import given, settings
from hypothesis import strategies as st
from skfem.helpers import dot, grad

import probpde
from probpde.gp.kernels import Matern
from probpde.numerics.functionals import Functionals
from probpde.solvers.global_engine.solver import GlobalSolver

GLOBAL = {"engine": "global"}


def test_global_mean_equals_symmetric_collocation():
    """Fasshauer's Hermite collocation with a Gaussian and a constant, written out for −u'' = g."""
    nodes = np.array([0.1, 0.25, 0.5, 0.6, 0.85])
    ends = np.array([0.0, 1.0])
    length = 0.3
    settings = {**GLOBAL, "layout": nodes, "kernel": "squared-exponential", "length": length}
    solution = probpde.solve(build_problem("-u_xx = exp(x)", "u = 1 + 2*x", solver=settings))

    def evaluate_gaussian(x, y, order):
        s = np.subtract.outer(x, y) / length
        return {0: 1, 2: 1 - s**2, 4: 3 - 6 * s**2 + s**4}[order] * np.exp(-(s**2) / 2) / length**order

    def evaluate_basis(x):
        return np.column_stack([evaluate_gaussian(x, nodes, 2), evaluate_gaussian(x, ends, 0), np.ones(len(x))])

    equations = np.column_stack([evaluate_gaussian(nodes, nodes, 4), evaluate_gaussian(nodes, ends, 2), np.zeros(5)])
    matrix = np.vstack([equations, evaluate_basis(ends), [0] * 5 + [1, 1, 0]])
    coefficients = np.linalg.solve(matrix, [*np.exp(nodes), 1, 3, 0])
    x = np.linspace(0, 1, 21)
    np.testing.assert_allclose(solution.mean(x), evaluate_basis(x) @ coefficients, rtol=1e-9)


@pytest.mark.parametrize("degree", [2, 3])
@pytest.mark.parametrize(("domain", "counts"), [(LINE, (16, 32, 64)), (SQUARE, (8, 16, 32))], ids=["1-D", "2-D"])
def test_global_error_and_variance_converge_at_the_theoretical_rate(degree, domain, counts):
    """The variance falls like h^(2β − 2ρ − d) with β = ν + d/2 and ρ = 2, and the error like its root."""
    exact = "sin(3*x + 1)" if len(domain) == 1 else "sin(3*x + 1)*exp(y)"
    pde_system = build_problem(
        "laplace(u) = laplace(e)", "u = e", domain, define={"e": exact}
    )._inverse_problem.systems[0]
    points = draw_random_points(domain)
    functionals = Functionals.from_points(points)
    expected = np.sin(3 * points[:, 0] + 1) * np.exp(points[:, 1:].sum(axis=1))
    errors, variances = [], []
    for count in counts:
        grid_settings = GlobalSolver.create_initial_solver(pde_system, {}).settings
        grid_settings = replace(
            grid_settings, counts=(count,) * len(domain), kernel=Matern(degree), lengths=(0.7,) * len(domain)
        )
        field = GlobalSolver(pde_system, grid_settings, {}, has_requested_points=False).solve({})
        errors.append(compute_rms(field.evaluate_mean(functionals) - expected))
        variances.append(field.evaluate_variance(functionals).mean() / field.amplitude)
    expected_rate = 2 * (degree + 0.5) - 4
    assert np.all(-np.diff(np.log2(variances)) >= expected_rate)
    assert np.all(-np.diff(np.log2(errors)) >= expected_rate / 2)


CUBE = {**SQUARE, "z": [0, 1]}
KNOWN = {
    "robin": (
        "u_xx = 4*u",
        {"x = 0": "dn(u) + 3*u = 1", "x = 1": "u = exp(2)"},
        LINE,
        lambda x: np.exp(2 * x),
    ),
    "first order": ("u_x = -3*u", {"x = 0": "u = 2"}, LINE, lambda x: 2 * np.exp(-3 * x)),
    "third order": (
        "u_xxx = -27*cos(3*x)",
        {"x = 0": ["u = 0", "u_x = 3"], "x = 1": "u = sin(3)"},
        LINE,
        lambda x: np.sin(3 * x),
    ),
    "cantilever": (
        "u_xxxx = 24",
        {"x = 0": ["u = 0", "u_x = 0"], "x = 1": ["u_xx = 0", "u_xxx = 0"]},
        LINE,
        lambda x: x**4 - 4 * x**3 + 6 * x**2,
    ),
    "thin layer": ("-u_xx/5000 + u_x = 1", "u = 0", LINE, lambda x: x - np.exp(5000 * (x - 1))),
    "axis": ("u_rr + u_r/r = u", {"r = 0": "u_r = 0", "r = 3": "u = 1"}, {"r": [0, 3]}, lambda r: np.i0(r) / np.i0(3)),
    "well": (
        "u_rr + u_r/r = 0",
        {"r = 0.1": "r*u_r = 1", "r = 1e4": "u = 0"},
        {"r": {"range": [0.1, 1e4], "scale": "log"}},
        lambda r: np.log(r / 1e4),
    ),
    "waves": ("laplace(u) + 225*u = 0", "u = sin(9*x + 12*y)", SQUARE, lambda x, y: np.sin(9 * x + 12 * y)),
    "mixed derivative": (
        "u_xx + u_xy + u_yy = 3*exp(x + y)",
        {"x = 0 or y = 0": "u = exp(x + y)", "boundary": "dn(u) = u"},
        SQUARE,
        lambda x, y: np.exp(x + y),
    ),
    "pinned": (
        "laplace(u) = -pi^2*cos(pi*x)",
        {"boundary": "dn(u) = 0", "x = 0 and y = 0": "u = 5"},
        SQUARE,
        lambda x, y: 4 + np.cos(np.pi * x),
    ),
    "long strip": (
        "laplace(u) = 0",
        {"x = 0": "u = sin(pi*y)", "boundary": "u = 0"},
        {"x": [0, 30], "y": [0, 1]},
        lambda x, y: np.exp(-np.pi * x) * np.sin(np.pi * y),
    ),
    "plate": (
        "laplace(laplace(u)) = 4*pi^4*sin(pi*x)*sin(pi*y)",
        ["u = 0", "laplace(u) = 0"],
        SQUARE,
        lambda x, y: np.sin(np.pi * x) * np.sin(np.pi * y),
    ),
    "3-D": (
        "laplace(u) = 0",
        "u = exp(5*x)*sin(3*y + 4*z)",
        CUBE,
        lambda x, y, z: np.exp(5 * x) * np.sin(3 * y + 4 * z),
    ),
    "4-D": (
        "laplace(u) = 0",
        "u = exp(x + y)*cos(z - w)",
        {**CUBE, "w": [0, 1]},
        lambda x, y, z, w: np.exp(x + y) * np.cos(z - w),
    ),
}


@pytest.mark.parametrize("name", KNOWN)
def test_global_engine_matches_closed_forms(name):
    equation, conditions, domain, exact = KNOWN[name]
    points = draw_random_points(domain, 1000)
    assert_error_within_sd(
        probpde.solve(build_problem(equation, conditions, domain, solver=GLOBAL)), points, exact(*points.T)
    )


@pytest.mark.parametrize("speed", [0, 40])
def test_global_engine_matches_finite_elements(speed):
    edges = (1 - np.cos(np.linspace(0, np.pi, 91))) / 2
    basis = skfem.Basis(skfem.MeshQuad.init_tensor(edges, edges), skfem.ElementQuad2())
    form = skfem.BilinearForm(lambda u, v, w: (1 + w.x[1]) * dot(grad(u), grad(v)) + speed * grad(u)[0] * v)
    load = skfem.LinearForm(lambda v, w: v)
    reference = skfem.solve(*skfem.condense(form.assemble(basis), load.assemble(basis), D=basis.get_dofs()))
    solution = probpde.solve(build_problem(f"-div((1 + y)*grad(u)) + {speed}*u_x = 1", domain=SQUARE, solver=GLOBAL))
    points = draw_random_points(SQUARE)
    assert_error_within_sd(solution, points, basis.probes(points.T) @ reference, reference_error=5e-5)


@settings(max_examples=8)
@given(st.integers(-7, 5), st.integers(-7, 5), st.integers(-9, 9), st.sampled_from([0, 1e5]), st.sampled_from([0, 1e3]))
def test_global_solution_is_invariant_to_units_and_offsets(x_power, y_power, u_power, offset, origin):
    def solve_rescaled(a, b, c, offset, origin):
        domain = {"x": [origin * a, (origin + 1) * a], "y": [0, b]}
        equation = f"-u_xx*{a}^2 - u_yy*{b}^2 = {c}*(1 + (x/{a} - {origin}))"
        conditions = {"y = 0": f"u_y*{b} = u - {c * offset}", "boundary": f"u = {c * offset}"}
        solution = probpde.solve(build_problem(equation, conditions, domain, solver={**GLOBAL, "points": 64}))
        points = (draw_random_points(SQUARE, 30) + np.array([origin, 0])) * [a, b]
        return solution.mean(points) / c - offset, solution.sd(points) / c

    mean, sd = solve_rescaled(1.0, 1.0, 1.0, 0, 0)
    other_mean, other_sd = solve_rescaled(10.0**x_power, 10.0**y_power, 10.0**u_power, offset, origin)
    assert compute_rms(other_mean - mean) < 0.02 * compute_rms(sd)
    assert compute_rms(other_sd - sd) < 0.05 * compute_rms(sd)


@pytest.mark.parametrize("kernel", [None, "matern52", "matern72", "matern92", "squared-exponential"])
@pytest.mark.parametrize("layout", ["grid", "halton", "explicit"])
def test_coarse_global_solution_is_accurate_and_its_sd_covers_the_error(kernel, layout):
    layout_settings = (
        {"layout": draw_random_points(SQUARE, 49, seed=5)} if layout == "explicit" else {"layout": layout, "points": 49}
    )
    equation = "-laplace(u) = 5*pi^2*sin(pi*x)*sin(2*pi*y)"
    solution = probpde.solve(
        build_problem(equation, domain=SQUARE, solver={**GLOBAL, **layout_settings, "kernel": kernel})
    )
    points = draw_random_points(SQUARE)
    error = solution.mean(points) - np.sin(np.pi * points[:, 0]) * np.sin(2 * np.pi * points[:, 1])
    assert 42 <= len(solution.points) <= 56
    assert compute_rms(error) < 0.15
    assert 0.1 < compute_rms(error / solution.sd(points)) < 1.5


def test_covariance_and_samples_agree_with_the_sd():
    solution = probpde.solve(build_problem("-u_xx = exp(4*x)", solver={"points": 5}))
    x = np.linspace(0.1, 0.9, 6)
    covariance = solution.cov(x)
    samples = solution.sample(x, 20_000)
    np.testing.assert_allclose(np.sqrt(np.diagonal(covariance)), solution.sd(x))
    np.testing.assert_allclose(np.cov(samples.T), covariance, atol=0.04 * covariance.max())
    assert np.all(np.abs(samples.mean(axis=0) - solution.mean(x)) < 0.03 * solution.sd(x))


def test_solve_meets_a_tight_tolerance():
    equation = "-laplace(u) = 13*sin(2*x)*cos(3*y)"
    solution = probpde.solve(build_problem(equation, "u = sin(2*x)*cos(3*y)", SQUARE, solver={"tolerance": 1e-7}))
    points = draw_random_points(SQUARE)
    assert_error_within_sd(solution, points, np.sin(2 * points[:, 0]) * np.cos(3 * points[:, 1]), 1e-7)


def test_constant_solution_is_verified():
    assert probpde.solve(build_problem("laplace(u) = 0", "u = 300", SQUARE)).mean([0.3, 0.4]) == pytest.approx(
        300, abs=1e-9
    )


@pytest.mark.parametrize(
    ("equation", "conditions", "domain", "message"),
    [
        ("u_xx + 4*pi^2*u = 1", "u = 0", LINE, "unique"),
        ("u_xx + pi^2*u = 1", "u = 0", LINE, "unique"),
        ("u_xx + 25*pi^2*u = 0", "u = 0", LINE, "unique"),
        ("-u_xx = 1 + 1e5*exp(-((x - 0.37)/1e-5)^2)", "u = 0", LINE, "limit"),
        ("-laplace(u) = 1 + 1e7*exp(-((x - 0.37)^2 + (y - 0.6)^2)/1e-4^2)", "u = 0", SQUARE, "verified"),
        (
            "laplace(u) = 0",
            {"y = 0 and x > 0.5": "u = 0", "y = 1": "u = 1", "boundary": "dn(u) = 0"},
            SQUARE,
            "verified",
        ),
        (
            "laplace(u) = 0",
            {"y = 0 and abs(x - 0.4) < 1e-3": "u = 0", "y = 1": "u = 1", "boundary": "dn(u) = 0"},
            SQUARE,
            "verified",
        ),
    ],
    ids=[
        "not unique",
        "no solution",
        "zero at resonance",
        "spike",
        "narrow source",
        "singular",
        "narrow boundary segment",
    ],
)
def test_global_engine_does_not_verify_resonant_or_nonsmooth_problems(equation, conditions, domain, message):
    with pytest.raises(probpde.UnresolvedError, match=message) as caught:
        probpde.solve(build_problem(equation, conditions, domain, solver={**GLOBAL, "max_points": 350}))
    assert not caught.value.result.verified
