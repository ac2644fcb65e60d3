"""Linear problems on the Galerkin engine, against closed forms."""

import numpy as np
import pytest
from helpers import LINE, SQUARE, assert_error_within_sd, build_problem, compute_rms, draw_random_points
from numpy import cos, exp, pi, sin, sqrt
from scipy.special import erf, j0

import probpde

CUBE = {**SQUARE, "z": [0, 1]}
STRESSES = {"sxx": "3*u_x + v_y", "syy": "u_x + 3*v_y", "sxy": "u_y + v_x"}
TOLERANCE = 1e-3


def build_galerkin_problem(equation, conditions, domain, tolerance=TOLERANCE, **options):
    return build_problem(equation, conditions, domain, solver={"engine": "galerkin", "tolerance": tolerance}, **options)


# The space contains these solutions, so an inconsistent term of the weak form is the only source of error.
PIECEWISE_POLYNOMIALS = {
    "value, flux and Robin conditions": (
        "-div((1 + x)*grad(u)) + u_y + 2*u = 2*x^2 + 2*x*y - 3*x - y - 2",
        {
            "x = 0": "u = 0",
            "y = 0": "(1 + x)*dn(u) = -x*(1 + x)",
            "y = 1": "u_y = x",
            "x = 1": "dn(u) + 3*u = 5 + 4*y",
        },
        SQUARE,
        lambda x, y: x**2 + x * y,
        {},
    ),
    "anisotropic conductivity": (
        "2*u_xx + u_xy + u_yy = 5",
        {"x = 0": "u = 0", "y = 1": "u_y = x", "boundary": "u = x^2 + x*y"},
        SQUARE,
        lambda x, y: x**2 + x * y,
        {},
    ),
    "three dimensions": (
        "laplace(u) = 2",
        {"x = 0": "u = y*z", "z = 1": "dn(u) + u = x^2 + 2*y", "boundary": "dn(u) = dn(x^2 + y*z)"},
        CUBE,
        lambda x, y, z: x**2 + y * z,
        {},
    ),
    "two materials": (
        "div(where(x < 0.3, 1, 10)*grad(u)) = 0",
        {"x = 0": "u = 0", "x = 1": "10*dn(u) = 1", "boundary": "dn(u) = 0"},
        SQUARE,
        lambda x, y: np.where(x < 0.3, x, 0.3 + (x - 0.3) / 10),
        {},
    ),
    "elasticity with a roller and tractions": (
        ["diff(sxx, x) + diff(sxy, y) = 0", "diff(sxy, x) + diff(syy, y) = 2"],
        {
            "x = 0": ["u = 0", "sxy = 0"],
            "y = 0": ["u = 0", "v = 0"],
            "x = 1": ["sxx = 3*y", "sxy = 1"],
            "y = 1": ["sxy = x", "syy = 1"],
        },
        SQUARE,
        lambda x, y: x * y,
        {"fields": ["u", "v"], "define": STRESSES},
    ),
    "axis of symmetry": (
        "u_rr + u_r/r + u_zz = 0",
        {"r = 0": "u_r = 0", "r = 1": "dn(u) + u = 3 - 2*z^2", "boundary": "u = r^2 - 2*z^2"},
        {"r": [0, 1], "z": [0, 1]},
        lambda r, z: r**2 - 2 * z**2,
        {},
    ),
    "point source on a line": (
        "-u_xx = delta(x - 0.3)",
        "u = 0",
        LINE,
        lambda x: np.minimum(0.7 * x, 0.3 * (1 - x)),
        {},
    ),
    "electrode with a total current": (
        ["laplace(u) = 0", "integral(dn(u), over=electrode) = 2"],
        {"x = 0": "u = 0", "electrode": "u = V", "boundary": "dn(u) = 0"},
        SQUARE,
        lambda x, y: 2 * x,
        {"scalars": ["V"], "define": {"electrode": "x = 1"}},
    ),
    "constant fixed at a point": (
        "laplace(u) = 0",
        {"boundary": "dn(u) = dn(x^2 - y^2)", "x = 0 and y = 0": "u = 5"},
        SQUARE,
        lambda x, y: 5 + x**2 - y**2,
        {},
    ),
}

CLOSED_FORMS = {
    "harmonic function in a cube": (
        "laplace(u) = 0",
        {"x = 0": "u_x = 1.5*exp(0.9*y + 1.2*z)", "boundary": "u = sin(1.5*x)*exp(0.9*y + 1.2*z)"},
        CUBE,
        lambda x, y, z: sin(1.5 * x) * exp(0.9 * y + 1.2 * z),
    ),
    "periodic axis": (
        "laplace(u) = 0",
        "u = sin(2*pi*x + 1)*exp(-2*pi*y)",
        {"x": {"range": [0, 1], "periodic": True}, "y": [0, 1]},
        lambda x, y: sin(2 * pi * x + 1) * exp(-2 * pi * y),
    ),
    "Bessel function": (
        "u_rr + u_r/r + 25*u = 0",
        {"r = 0": "u_r = 0", "r = 1": "u = 1"},
        {"r": [0, 1]},
        lambda r: j0(5 * r) / j0(5),
    ),
    "point source in a plane": (
        "-laplace(u) = delta(x - 0.3, y - 0.4)",
        "u = -log((x - 0.3)^2 + (y - 0.4)^2)/(4*pi)",
        SQUARE,
        lambda x, y: -np.log(np.hypot(x - 0.3, y - 0.4)) / (2 * pi),
    ),
    "outflow layer": (
        "u_x = laplace(u)/100",
        {"x = 0": "u = 1", "x = 1": "u = 0", "boundary": "dn(u) = 0"},
        SQUARE,
        lambda x, y: 1 - exp(100 * (x - 1)),
    ),
    "periodic heating": (
        "u_t = laplace(u)",
        {"t = 0": "u = -exp(-x)*sin(x)", "boundary": "u = exp(-x)*sin(2*t - x)"},
        {**SQUARE, "t": [0, 6]},
        lambda x, y, t: exp(-x) * sin(2 * t - x),
    ),
    "membrane": (
        "u_tt = laplace(u)",
        {"t = 0": ["u = sin(pi*x)*sin(pi*y)", "u_t = 0"], "boundary": "u = 0"},
        {**SQUARE, "t": [0, 2]},
        lambda x, y, t: sin(pi * x) * sin(pi * y) * cos(sqrt(2) * pi * t),
    ),
}


@pytest.mark.parametrize("name", PIECEWISE_POLYNOMIALS)
def test_weak_form_is_exact_for_piecewise_polynomials(name):
    equation, conditions, domain, exact, options = PIECEWISE_POLYNOMIALS[name]
    solution = probpde.solve(build_galerkin_problem(equation, conditions, domain, **options))
    points = draw_random_points(domain)
    assert solution.verified
    np.testing.assert_allclose(solution.mean(points, "u"), exact(*points.T), rtol=0, atol=1e-9)
    for scalar in options.get("scalars", []):
        assert solution.mean(points[:1], scalar) == pytest.approx(2)


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_linear_solution_matches_closed_form(name):
    equation, conditions, domain, exact = CLOSED_FORMS[name]
    solution = probpde.solve(build_galerkin_problem(equation, conditions, domain))
    points = draw_random_points(domain)
    assert_error_within_sd(solution, points, exact(*points.T), TOLERANCE, reference_error=1e-6)


@pytest.mark.parametrize(
    ("equation", "conditions", "domain", "exact"),
    [
        ("laplace(u) = 0", {"boundary": "u = T + sin(x)*exp(y)"}, SQUARE, lambda x, y: sin(x) * exp(y)),
        (
            "u_t = laplace(u)",
            {"t = 0": "u = T + sin(pi*x)*sin(pi*y)", "boundary": "u = T"},
            {**SQUARE, "t": [0, 0.2]},
            lambda x, y, t: sin(pi * x) * sin(pi * y) * exp(-2 * pi**2 * t),
        ),
    ],
)
def test_large_offset_costs_neither_accuracy_nor_nodes(equation, conditions, domain, exact):
    points = draw_random_points(domain)
    node_counts = []
    for offset in (0, 1e6):
        solution = probpde.solve(build_galerkin_problem(equation, conditions, domain, define={"T": offset}))
        assert_error_within_sd(solution, points, offset + exact(*points.T), TOLERANCE, reference_error=1e-6)
        node_counts.append(len(solution.points))
    assert node_counts[1] <= node_counts[0]


@pytest.mark.parametrize(
    ("equation", "conditions"), [("laplace(u) = 0", "u = 2"), ("laplace(u) = u^3 - 8", "dn(u) = 0")]
)
def test_uniform_solution_is_verified(equation, conditions):
    solution = probpde.solve(build_galerkin_problem(equation, conditions, SQUARE))
    assert solution.verified
    np.testing.assert_allclose(solution.mean(draw_random_points(SQUARE)), 2, rtol=1e-9)


def test_solution_at_a_resonance_is_refused():
    with pytest.raises(probpde.UnresolvedError, match="may not be unique"):
        probpde.solve(build_galerkin_problem("laplace(u) + 5*pi^2*u = 1", "u = 0", SQUARE))


def test_solution_is_unique_on_a_mesh_whose_vertices_all_lie_on_the_boundary():
    holes = {"bore": {"ball": {"centre": [0.5, 0.5], "radius": 0.25}}}
    assert probpde.solve(build_galerkin_problem("laplace(u) = 0", "u = x", SQUARE, holes=holes)).verified


@pytest.mark.parametrize(("dimension", "tolerance"), [(2, 1e-6), (3, 1e-3)])
def test_sd_covers_the_error_of_curved_cells_in_a_ball(dimension, tolerance):
    domain = {name: [-1, 1] for name in "xyz"[:dimension]}
    outline = {"ball": {"centre": [0] * dimension, "radius": 1}}
    problem = build_galerkin_problem(f"laplace(u) = -{2 * dimension}", "u = 0", domain, tolerance, outline=outline)
    points = draw_random_points(domain, 400)
    points = points[np.linalg.norm(points, axis=1) < 1]
    assert_error_within_sd(probpde.solve(problem), points, 1 - (points**2).sum(axis=1), tolerance)


def test_tolerance_below_the_error_of_curved_cells_is_reported_with_a_covering_sd():
    domain = {name: [-1, 1] for name in "xyz"}
    outline = {"ball": {"centre": [0, 0, 0], "radius": 1}}
    problem = build_galerkin_problem("laplace(u) = -6", "u = 0", domain, 1e-8, outline=outline)
    solution = probpde.solve(problem, strict=False)
    points = draw_random_points(domain, 400)
    points = points[np.linalg.norm(points, axis=1) < 1]
    assert not solution.verified
    assert compute_rms(solution.mean(points) - (1 - (points**2).sum(axis=1))) < 2 * compute_rms(solution.sd(points))


def test_quench_of_a_cube_resolves_its_boundary_layer_with_few_nodes():
    domain = {**CUBE, "t": [0, 1e-4]}
    conditions = {"t = 0": "u = 1", "z = 0": "u = 0", "boundary": "dn(u) = 0"}
    solution = probpde.solve(build_galerkin_problem("u_t = laplace(u)", conditions, domain, 5e-3))
    points = draw_random_points({**SQUARE, "z": [0, 0.04], "t": [1e-5, 1e-4]})
    z, t = points[:, 2:].T
    assert_error_within_sd(solution, points, erf(z / (2 * sqrt(t))), 5e-3, reference_error=1e-5)
    # Isotropic cells as thin as the layer would need more than 100,000.
    assert len(solution.points) < 5000
